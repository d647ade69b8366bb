"""Screens candidates in cohorts, beside the first trials. The scores only select nominees."""

import random
from collections import deque
from typing import Any

from tidetune.cluster.scheduling.trial_phase import TrialPhase, derive_seed
from tidetune.core import messages
from tidetune.core.observer import Observer
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.distributions import Distribution
from tidetune.search_spaces.space import Params, get_params_key
from tidetune.search_spaces.values import Value
from tidetune.storage.record.writer import RecordWriter

_MAX_DRAWS_PER_MEMBER = 50


def plan_cohorts(config: SearchConfig, head_names: set[str]) -> list[list[Params]]:
    """Sample cohorts whose members differ only in the hyperparameters in `head_names`.

    The first cohort uses the baseline's other values, where they are within the search space.
    """
    screen, space = config.spec.screen, config.space
    assert screen is not None
    rng, seen = random.Random(f"{config.spec.seed}/screen"), {get_params_key(config.get_baseline())}
    cohorts: list[list[Params]] = []
    for first in range(0, screen.candidates, screen.cohort):
        size, shared = (
            min(screen.cohort, screen.candidates - first),
            space.sample_feasible(rng, seen),
        )
        if shared is None:
            break
        if not cohorts:
            shared |= {
                name: config.get_baseline()[name]
                for name, distribution in space.distributions.items()
                if config.get_baseline()[name] in distribution
            }

        def sample_value(name: str, distribution: Distribution, shared: Params = shared) -> Value:
            is_shared = name not in head_names and shared[name] in distribution
            return shared[name] if is_shared else distribution.sample_value(rng)

        members: list[Params] = []
        for _ in range(_MAX_DRAWS_PER_MEMBER * size):
            params = space.build_params(sample_value)
            # Reject a candidate if a condition changed one of the shared hyperparameters.
            compatible = not members or all(
                params[n] == members[0][n] for n in params.keys() - head_names
            )
            if (
                compatible
                and get_params_key(params) not in seen
                and not space.find_violated_rule(params)
            ):
                members.append(params)
                seen.add(get_params_key(params))
            if len(members) == size:
                break
        cohorts += [members] if members else []
    return cohorts


class ScreeningPhase:
    """Starts the cohorts that are not yet recorded, and runs `trials` on the other workers."""

    def __init__(
        self, config: SearchConfig, record: RecordWriter, trials: TrialPhase, observer: Observer
    ) -> None:
        assert config.spec.screen is not None
        self._screen, self._record, self._trials = config.spec.screen, record, trials
        self._config, self._objectives, self._observer = config, config.objectives, observer
        self._screened: list[dict[str, Any]] = record.get_search().screened
        recorded, epochs = {entry["cohort"] for entry in self._screened}, self._screen.epochs
        assert epochs is not None
        cohorts = plan_cohorts(config, set(config.task.load_class().head_settings))
        self._pending = deque(
            messages.CohortSpec(
                index, tuple(members), derive_seed(config.spec.seed, "cohort", index), epochs
            )
            for index, members in enumerate(cohorts)
            if index not in recorded
        )
        self._unfinished_count = len(self._pending)
        if self._pending:
            observer.say(f"Screening {self._screen.candidates} candidates on shared encoders.")
            trials.reserved_count = min(self._screen.nominate, config.trials - 1)
        else:
            self._enqueue_nominees()

    def get_next_run(self) -> messages.RunSpec | None:
        return self._pending.popleft() if self._pending else self._trials.get_next_run()

    def report_durable_results(self) -> None:
        self._trials.report_durable_results()

    def on_result(self, run: messages.RunSpec, result: messages.Result) -> bool:
        if not isinstance(run, messages.CohortSpec):
            return self._trials.on_result(run, result)
        if isinstance(result, messages.ScreeningResult) and result.epoch < run.epochs:
            return True
        error = result.message if isinstance(result, messages.Failure) else None
        member_metrics = (
            result.metrics
            if isinstance(result, messages.ScreeningResult)
            else [None] * len(run.members)
        )
        self._screened += [
            {"cohort": run.cohort, "params": member, "screened_metrics": metrics, "error": error}
            for member, metrics in zip(run.members, member_metrics, strict=True)
        ]
        self._screened.sort(key=self._get_sort_key)
        for index, entry in enumerate(self._screened):
            entry["nominated"] = index < self._screen.nominate and bool(entry["screened_metrics"])
        self._record.write(screened=self._screened)
        self._unfinished_count -= 1
        if not self._unfinished_count:
            self._enqueue_nominees()
        return False

    def _enqueue_nominees(self) -> None:
        restore_params = self._config.space.restore_params
        nominees = [
            restore_params(entry["params"]) for entry in self._screened if entry["nominated"]
        ]
        self._trials.enqueue_reserved(nominees)
        if not nominees:
            self._observer.say(
                "Screening nominated nothing. `tidetune trials --screened` says why."
            )

    def _get_sort_key(self, entry: dict[str, Any]) -> tuple[float, ...]:
        metrics = entry["screened_metrics"]
        rank_key = self._objectives.get_rank_key(metrics) if metrics else (-float("inf"),) * 2
        return -rank_key[0], -rank_key[1], entry["cohort"]
