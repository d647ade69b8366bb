"""Ablation phases: train each variant on each seed, then measure latency and memory."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product

from tidetune.cluster.scheduling.controller import Phase, QueuedPhase
from tidetune.cluster.scheduling.trial_phase import derive_seed
from tidetune.core import messages
from tidetune.core.ablation import OVERALL, AblationPlan
from tidetune.core.observer import Observer
from tidetune.core.rows import AblationRow, AblationRunRow
from tidetune.storage.record.reader import Record
from tidetune.storage.record.writer import RecordWriter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ablation:
    """The requested ablation. The remaining runs are derived from the record."""

    plan: AblationPlan
    trial: int
    epochs: int
    variants: Collection[str]
    seeds: int
    search_seed: int

    def get_missing_runs(self, record: Record) -> list[messages.VariantSpec]:
        """Include failed runs for retry. Skip diverged runs, which would diverge again."""
        finished = {
            (run.variant, run.repeat) for run in self._get_runs(record) if run.state != "failed"
        }
        plan = self.plan
        missing = [
            messages.VariantSpec(
                name,
                repeat,
                plan.get_params(name),
                derive_seed(self.search_seed, "ablation", repeat),
                plan.params if variant.reuses_winner_view else plan.get_params(name),
                variant,
                plan.assessor,
            )
            for (name, variant), repeat in product(plan.variants.items(), range(self.seeds))
            if name in self.variants and (name, repeat) not in finished
        ]
        return sorted(missing, key=lambda run: not run.variant.is_slow)

    def get_missing_cost_run(self, record: Record) -> messages.CostSpec | None:
        """Remeasure all variants if any lacks costs: costs are comparable only on one device."""
        trained = {run.variant for run in self._get_runs(record) if run.state == "completed"}
        models = {
            line.variant: self.plan.get_params(line.variant) | self.plan.deployment_overrides
            for table in self.plan.tables
            for line in table.lines
            if table.costs and line.variant in trained
        }
        return (
            messages.CostSpec(models) if models.keys() - self.get_row(record).costs.keys() else None
        )

    def get_row(self, record: Record) -> AblationRow:
        recorded = (row for row in record.get_ablations() if self._matches_row(row))
        row = next(recorded, AblationRow(self.trial, self.epochs, {}))
        row.layout = self.plan.build_layout()
        return row

    def iter_phases(self, record: RecordWriter, observer: Observer) -> Iterator[Phase]:
        record.write(self.get_row(record))
        variants = _VariantPhase(self, record, observer)
        observer.stage(
            f"Ablating trial {self.trial}: {variants.total} runs of {self.epochs} epochs",
            lambda: (variants.done, variants.total),
        )
        yield variants
        if cost_spec := self.get_missing_cost_run(record):
            observer.stage("Measuring latency and memory, with exclusive use of the device")
            yield _CostPhase(cost_spec, self.get_row(record), record, observer)

    def _get_runs(self, record: Record) -> list[AblationRunRow]:
        return list(filter(self._matches_row, record.get_ablation_runs()))

    def _matches_row(self, row: AblationRow | AblationRunRow) -> bool:
        return (row.trial, row.epochs) == (self.trial, self.epochs)


class _VariantPhase(QueuedPhase):
    def __init__(self, ablation: Ablation, record: RecordWriter, observer: Observer) -> None:
        self._ablation, self._record, self._observer = ablation, record, observer
        super().__init__(ablation.get_missing_runs(record))

    def on_result(self, run: messages.RunSpec, result: messages.Result) -> bool:
        assert isinstance(run, messages.VariantSpec)
        if isinstance(result, messages.EpochResult):
            return True
        self.done += 1
        label = f"Run {self.done} of {self.total}, {run.name} on seed {run.repeat + 1}"
        key = self._ablation.trial, self._ablation.epochs, run.name, run.repeat
        if isinstance(result, messages.Failure):
            log.info("%s: %s\n%s", label, result.message, result.trace)
            state = "diverged" if result.cause == "diverged" else "failed"
            self._record.write(AblationRunRow(*key, state, error=result.message))
            self._record.publish()
            self._observer.say(f"{label}, {state}: {result.message}")
            return False
        assert isinstance(result, messages.VariantResult)
        self._record.write(AblationRunRow(*key, "completed", **vars(result)))
        self._record.publish()
        metric, score = next(iter(result.scores[OVERALL].items()))
        outcome = "undefined" if score is None else f"{score:.4g}"
        self._observer.step(f"{label}: test {metric} {outcome} in {result.seconds:.0f} s")
        return False


class _CostPhase(QueuedPhase):
    def __init__(
        self, run: messages.CostSpec, row: AblationRow, record: RecordWriter, observer: Observer
    ) -> None:
        super().__init__([run])
        self._row = row
        self._record, self._observer = record, observer

    def on_result(self, run: messages.RunSpec, result: messages.Result) -> bool:
        if isinstance(result, messages.Failure):
            log.info("Cost measurement failed: %s\n%s", result.message, result.trace)
            self._observer.say(f"Latency and memory could not be measured. {result.message}")
            return False
        assert isinstance(result, messages.CostResult)
        self._row.costs, self._row.device = result.by_variant, result.device
        self._record.write(self._row)
        return False
