"""Retrains the finalists and the baseline on fresh seeds, in rounds, and computes the verdict."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from tidetune.cluster.scheduling.controller import Phase, QueuedPhase
from tidetune.cluster.scheduling.trial_phase import derive_seed
from tidetune.core import messages
from tidetune.core.errors import SearchFailedError
from tidetune.core.metrics import RESAMPLES
from tidetune.core.objectives import COST_METRICS
from tidetune.core.observer import Observer
from tidetune.core.rows import ConfirmationRow, TrialRow
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.record.writer import RecordWriter
from tidetune.tuning import verdict_text
from tidetune.tuning.leaderboard import Leaderboard
from tidetune.tuning.significance import FALSE_POSITIVE_RATE, ConfirmationScores, allocate_tails
from tidetune.tuning.verdict import Contender, Contest
from tidetune.tuning.verdict_text import Reference


class _ConfirmationRound(QueuedPhase):
    def __init__(
        self,
        runs: Sequence[messages.RunSpec],
        record: RecordWriter,
        trial_count: int,
        resample_count: int,
        on_group_count: Callable[[int], None],
    ) -> None:
        super().__init__(runs)
        self._record, self._trial_count = record, trial_count
        self._resample_count, self._on_group_count = resample_count, on_group_count

    def on_result(self, run: messages.RunSpec, result: messages.Result) -> bool:
        assert isinstance(run, messages.ConfirmationSpec)
        if isinstance(result, messages.EpochResult):
            return True
        row = ConfirmationRow(run.number, run.repeat, None, [None] * self._resample_count, 0.0)
        if isinstance(result, messages.Failure):
            if result.cause == "lost":
                raise SearchFailedError(f"A confirmation run was lost: {result.message}")
            row.error = result.message
        else:
            assert isinstance(result, messages.ConfirmationResult)
            row.score, row.resampled = result.score, list(result.resampled)
            row.seconds = result.seconds
            if result.group_count:
                self._on_group_count(result.group_count)
            if not math.isfinite(result.score):
                row.error = f"the objective was {result.score} on the confirmation groups"
        row.trial_count = self._trial_count
        self._record.write(row)
        self.done += 1
        return False


class Confirmation:
    """A resumed search repeats the same rounds, and skips the runs that are already recorded."""

    def __init__(
        self,
        config: SearchConfig,
        record: RecordWriter,
        leaderboard: Leaderboard,
        baseline: TrialRow | None,
        group_count: int | None,
    ) -> None:
        """`group_count` is None if the runs report it."""
        self._config, self._record, self._ranked = config, record, leaderboard.ranked
        self._group_count = config.origin.get("group_count") if group_count is None else group_count
        # Replacing an earlier verdict's reference would test the same finalists again.
        recorded = (row for row in self._ranked if row.number == config.origin.get("reference"))
        reference = baseline or next(recorded, None) or leaderboard.select_reference()
        self._reference = Reference(reference.number if reference else -1, baseline is not None)
        finalists = leaderboard.get_finalists()
        self._rows = {row.number: row for row in (reference, *finalists) if row}
        # Only these have a checkpoint, and can be recommended.
        self._eligible = {row.number for row in (baseline, *finalists) if row}
        has_latency = "latency_ms" in config.spec.objective
        self._cost_metric = "latency_ms" if has_latency else "parameters"

    def iter_phases(self, observer: Observer) -> Generator[Phase, None, Mapping[str, Any]]:
        """Return the `verdict` and `confirmation` columns, and `best` unless unconfirmed."""
        if reason := self._find_obstacle():
            return {"verdict": "unconfirmed", "confirmation": {"reason": reason}}
        confirm = self._config.spec.confirm
        assert confirm is not None
        # Verdicts from before epochs were added used the same groups, so their tests count too.
        extensions = self._config.origin.get("epoch_extensions", ())
        batches = [batch for entry in extensions for batch in entry["finalists"]]
        batches += self._group_finalists()
        reference = self._reference.number
        if not self._reference.is_baseline:
            self._write_origin(reference=reference)
        seed_counts = dict.fromkeys(self._rows, confirm.seeds)
        numbers = ", ".join(str(number) for number in self._rows if number != reference)
        other = "the baseline" if self._reference.is_baseline else reference
        stage = f"Confirming: retraining trials {numbers} and {other} on fresh seeds"
        while True:
            yield self._start_round(seed_counts, stage, observer)
            runs = [
                run
                for run in self._record.get_confirmations()
                if run.repeat < seed_counts.get(run.trial, 0)
            ]
            contenders = self._build_contenders(runs)
            group_count = self._group_count or 0
            tails = allocate_tails(batches, group_count)
            contest = Contest(contenders, tails, group_count, confirm.seed_counts, reference)
            if reference not in contenders or not (number := contest.select_open_finalist()):
                return self._build_outcome(contest, runs, len(batches), confirm.margin)
            count = next(count for count in confirm.seed_counts if count > seed_counts[number])
            seed_counts |= {number: count, reference: max(count, seed_counts[reference])}
            stage = f"Confirming: trial {number} is undecided, so its seeds are raised to {count}"

    def _write_origin(self, **values: int) -> None:
        """Record what a resumed search needs, and cannot derive from the recorded runs."""
        self._record.write(origin=self._record.get_search().origin | values)

    def _set_group_count(self, count: int) -> None:
        if self._group_count is None:
            self._group_count = count
            self._write_origin(group_count=count)

    def _find_obstacle(self) -> str | None:
        baseline = self._rows.get(self._reference.number)
        if self._config.spec.confirm is None:
            return "Confirmation is off (`confirm: false`), so the improvement may be noise."
        if self._config.objectives.primary in COST_METRICS:
            return "The objective is a cost, which retraining does not change."
        if self._config.scores_held_out_groups and self._group_count in (0, 1):
            return (
                "There are too few validation groups to hold any out for confirmation: it needs "
                "at least 4, and about 40 to detect a moderate difference."
            )
        if baseline is None:
            return "Only one trial completed, so there is nothing to compare it with."
        if baseline.state != "completed":
            return f"The baseline {baseline.state}, so there is nothing to compare with."
        return None if len(self._rows) > 1 else "No trial other than the baseline completed."

    def _group_finalists(self) -> list[list[int]]:
        """Return all finalists so far, grouped by the extension that first tested them."""
        first_counts = dict.fromkeys(self._rows, len(self._ranked))
        for run in self._record.get_confirmations():
            count = run.trial_count or 0
            first_counts[run.trial] = min(count, first_counts.get(run.trial, count))
        del first_counts[self._reference.number]
        numbers = [row.number for row in self._ranked if row.number in first_counts]
        numbers.sort(key=first_counts.__getitem__)
        return [list(batch) for _, batch in groupby(numbers, first_counts.__getitem__)]

    def _start_round(self, seed_counts: Mapping[int, int], stage: str, observer: Observer) -> Phase:
        recorded = {(run.trial, run.repeat) for run in self._record.get_confirmations()}
        seed = self._config.spec.seed
        runs = [
            messages.ConfirmationSpec(
                number, row.params, derive_seed(seed, "confirm", index), index
            )
            for number, row in self._rows.items()
            for index in range(seed_counts[number])
            if (number, index) not in recorded
        ]
        resample_count = RESAMPLES if self._config.scores_held_out_groups else 0
        phase = _ConfirmationRound(
            runs, self._record, len(self._ranked), resample_count, self._set_group_count
        )
        if runs:
            observer.stage(stage, lambda: (phase.done, phase.total))
        return phase

    def _build_contenders(self, runs: Sequence[ConfirmationRow]) -> dict[int, Contender]:
        """Exclude a finalist with any failed run, and a baseline with no successful one."""
        sign, contenders = self._config.objectives.sign, {}
        for number, row in self._rows.items():
            scores = np.array([run.score for run in runs if run.trial == number], float)
            resampled = np.array([run.resampled for run in runs if run.trial == number], float)
            if (any if number == self._reference.number else all)(np.isfinite(scores)):
                assert row.score is not None
                is_eligible = row.merit is not None and number in self._eligible
                cost = row.metrics.get(self._cost_metric) or 0  # a function need not report it
                # Without a second half, the score that ranked a trial adds only its selection bias.
                is_halved = self._config.scores_held_out_groups
                rank_score = row.score if is_halved else np.nanmean(scores)
                signed_runs = ConfirmationScores(sign * scores, sign * resampled)
                contenders[number] = Contender(
                    sign * float(rank_score), signed_runs, cost if is_eligible else None
                )
        return contenders

    def _build_outcome(
        self,
        contest: Contest,
        runs: Sequence[ConfirmationRow],
        batch_count: int,
        margin: float | None,
    ) -> dict[str, Any]:
        failures = [run for run in runs if run.score is None]
        notes = list(verdict_text.describe_failures(failures, self._reference))
        confirmation: dict[str, Any] = {
            "runs": len(runs),
            "failures": [
                {"number": r.trial, "repeat": r.repeat, "error": r.error} for r in failures
            ],
        }
        baseline = contest.contenders.get(self._reference.number)
        if not baseline or np.isfinite(baseline.runs.scores).sum() < 2 or not contest.finalists:
            reason = verdict_text.join_sentences("too many runs failed on fresh seeds.", *notes)
            # The top-ranked trial may be one that failed, so prefer a finalist that did not.
            best = {"best": contest.finalists[0]} if contest.finalists else {}
            return best | {
                "verdict": "unconfirmed",
                "confirmation": confirmation | {"reason": reason},
            }
        verdict, sign = contest.compute_verdict(margin), self._config.objectives.sign
        sentences = list(
            verdict_text.describe_verdict(contest, verdict, self._cost_metric, self._reference)
        )
        if not self._reference.is_baseline:
            confirmation["reference"] = self._reference.number
            sentences.append(self._describe_reference())
        if not contest.group_count:
            sentences.append(verdict_text.SEEDS_ONLY)
        if required_groups := verdict_text.count_required_groups(contest, verdict):
            sentences.append(verdict_text.describe_sample_size(contest, required_groups))
        if batch_count > 1:
            sentences.append(
                "the search was extended, so new finalists face a stricter test, and the test "
                "split may have scored earlier winners."
            )
        confirmation |= {
            "reason": verdict_text.join_sentences(*sentences, *notes),
            "level": 1 - 2 * FALSE_POSITIVE_RATE,
            "seeds": len(baseline.runs.scores),
            "groups": contest.group_count,
            "required_groups": required_groups,
            "margin": verdict.margin,
            "baseline_mean": sign * baseline.mean,
            "baseline_estimate": sign * baseline.estimate,
            "finalists": [_summarize_finalist(contest, n, sign) for n in contest.finalists],
        }
        label = "better" if verdict.is_better else "no_clear_winner"
        return {"best": verdict.winner, "verdict": label, "confirmation": confirmation}

    def _describe_reference(self) -> str:
        number = self._reference.number
        rank = 1 + [row.number for row in self._ranked].index(number)
        return (
            f"there is no baseline, so the comparison is with trial {number}, which ranks {rank} "
            f"of {len(self._ranked)} completed trials. The finalists are not tested against each "
            "other."
        )


def _summarize_finalist(contest: Contest, number: int, sign: int) -> dict[str, Any]:
    finalist = contest.contenders[number]
    low, high = sorted(sign * bound for bound in contest.get_interval(number))
    return {
        "number": number,
        "seeds": len(finalist.runs.scores),
        "mean": sign * finalist.mean,
        "estimate": sign * finalist.estimate,
        "difference": sign * contest.get_difference(number).mean,
        "low": low,
        "high": high,
    }
