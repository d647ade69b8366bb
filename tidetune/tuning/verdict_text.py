"""The sentences that explain a verdict."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tidetune.core.rows import ConfirmationRow
from tidetune.core.utils.tracebacks import strip_traceback
from tidetune.tuning.verdict import Contest, Verdict


@dataclass(frozen=True)
class Reference:
    """The trial that finalists are compared with."""

    number: int
    is_baseline: bool

    def format_trial(self, number: int) -> str:
        return "the baseline" if self.is_baseline and number == self.number else f"trial {number}"

    @property
    def label(self) -> str:
        return self.format_trial(self.number)


SEEDS_ONLY = (
    "this covers seeds only: the reruns were scored on the data that chose the finalists, so a "
    "difference may not hold on new data. `tidetune.add_evaluator` adds held-out groups."
)


def join_sentences(*sentences: str) -> str:
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


def describe_verdict(
    contest: Contest, verdict: Verdict, cost_metric: str, reference: Reference
) -> Iterator[str]:
    format_trial = reference.format_trial
    winner, top_finalist = format_trial(verdict.winner), contest.finalists[0]
    subject = winner if verdict.is_better else "no finalist"
    variance = "seed and group variance" if contest.group_count else "seed variance"
    yield f"{subject} beats {reference.label} by more than {variance}."
    if verdict.winner != verdict.leader:
        advantage = "is faster" if cost_metric == "latency_ms" else "has fewer parameters"
        yield (
            f"{winner} is recommended because it {advantage} than {format_trial(verdict.leader)}, "
            f"and is shown to be within {verdict.margin:.2g} of it (`confirm.margin`)."
        )
    elif not verdict.is_better:
        basis = "estimate on both validation halves" if contest.group_count else "mean on new seeds"
        yield f"{winner} is recommended: it has the best {basis}."
    if verdict.is_better and verdict.leader != top_finalist:
        yield f"trial {top_finalist} has a better estimate, but its interval includes zero."


def describe_sample_size(contest: Contest, required_groups: int) -> str:
    if required_groups <= 2 * contest.group_count:
        return (
            "the scores vary too much between seeds to decide. A search with a higher "
            "`confirm.max_seeds` could."
        )
    return (
        f"the data are too few to decide: a difference of this size needs about "
        f"{required_groups:,} validation groups, and there are about {2 * contest.group_count:,}."
    )


def count_required_groups(contest: Contest, verdict: Verdict) -> int | None:
    """Return the validation groups that would decide an open contest, or None if it is decided."""
    number = contest.finalists[0]
    difference = contest.get_difference(number)
    effect = max(abs(difference.mean), verdict.margin)
    if verdict.is_better or contest.get_interval(number)[1] <= verdict.margin:
        return None
    if not (contest.group_count and effect > 0) or not math.isfinite(difference.group_variance):
        return None
    count = 2 * difference.count_required_groups(effect, contest.tails[number])
    return round(count, 2 - len(str(count)))


def describe_failures(failures: Sequence[ConfirmationRow], reference: Reference) -> Iterator[str]:
    for number in dict.fromkeys(run.trial for run in failures):
        errors = [run.error for run in failures if run.trial == number]
        count = f"{len(errors)} confirmation run{'s' * (len(errors) > 1)}"
        effect = "those seeds are left out" if number == reference.number else "it is excluded"
        cause = strip_traceback(errors[0] or "no error was recorded").rstrip(".")
        yield f"{count} of {reference.format_trial(number)} failed, so {effect} ({cause})."
