"""Adds epochs to a recorded search.

The learning-rate schedule depends on a trial's length, so a finished trial cannot be continued, and
its score is not comparable with those of longer trials. It keeps its checkpoint, but cannot win.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tidetune.core.objectives import get_leaderboard_key
from tidetune.core.rows import BASELINE_TRIAL, ChildRow, ConfirmationRow, SearchRow, TrialRow
from tidetune.storage.record import tables
from tidetune.storage.record.writer import RecordWriter, upsert_rows

_PENDING_KEY = "pending_epoch_extension"


def request_epoch_extension(row: SearchRow) -> None:
    """Mark `row` before its `budget.epochs` is raised. The next driver applies the extension."""
    row.origin.setdefault(_PENDING_KEY, row.spec["budget"]["epochs"])


def has_pending_extension(row: SearchRow) -> bool:
    return _PENDING_KEY in row.origin


@dataclass(frozen=True)
class ExtensionPlan:
    restarted: list[TrialRow]
    """Return to epoch 0: the unfinished trials, and the baseline, to train as long as a winner."""
    shorter: list[TrialRow]
    """Keep their results and checkpoints."""
    repeated: dict[int, TrialRow]
    """The top trials, by the number of the new trial that repeats each at the new length."""
    old_baseline: TrialRow | None
    """The baseline's results under a new number, so that its checkpoint is kept too."""
    trial_count: int

    def describe(self, budget: int) -> str:
        numbers = [row.number for row in self.repeated.values()]
        text = (
            f"Adding epochs: new trials repeat {numbers}, for a total of {budget} trials. Shorter "
            "trials keep their scores and checkpoints, but cannot win, so confirmation is repeated."
        )
        if self.old_baseline:
            text += f" The baseline is retrained. Trial {self.old_baseline.number} is the old one."
        return text


def plan_extension(search: SearchRow, trials: Sequence[TrialRow]) -> ExtensionPlan:
    baseline_number = search.baseline_number
    restarted = [row for row in trials if row.number == baseline_number or not row.is_finished]
    shorter = [row for row in trials if row.is_finished and row.number != baseline_number]
    shorter = [row for row in shorter if row.score is not None]
    ranked = sorted((row for row in shorter if row.merit is not None), key=get_leaderboard_key)
    top = [row for row in ranked if row.checkpoint]
    if not any(row.checkpoint for row in trials):  # a training function that saves none
        top = ranked[: search.spec["keep"]]
    count = len(trials) + len(top)
    old_baseline = next((replace(row, number=count) for row in restarted if row.checkpoint), None)
    repeated = dict(enumerate(top, start=len(trials)))
    return ExtensionPlan(restarted, shorter, repeated, old_baseline, count + bool(old_baseline))


def apply_epoch_extension(record: RecordWriter, plan: ExtensionPlan) -> dict[str, Any]:
    """Rewrite the record in one transaction, and return the search's new `origin`."""
    search = record.get_search()
    origin = search.origin
    if _PENDING_KEY not in origin:  # a retry after a commit that was not acknowledged
        return origin
    restarted = {row.number: row for row in plan.restarted}
    shorter = [*plan.shorter, *filter(None, [plan.old_baseline])]
    reference = origin.get("reference", search.baseline_number)
    extension = {
        "epochs": origin.pop(_PENDING_KEY),
        "trials": [row.number for row in shorter],
        "repeats": [{"trial": number, "of": row.number} for number, row in plan.repeated.items()],
        "finalists": _group_tested_finalists(record.get_confirmations(), reference),
    }
    origin["epoch_extensions"] = [*origin.get("epoch_extensions", ()), extension]
    rows: list[ChildRow] = [replace(row, merit=None, pareto=False) for row in shorter]
    rows += [
        TrialRow(number, row.params, row.seed, state="interrupted")
        for number, row in (restarted | plan.repeated).items()
    ]
    if plan.old_baseline:
        curve = record.get_epochs([BASELINE_TRIAL])
        rows += [replace(epoch, trial=plan.old_baseline.number) for epoch in curve]
    searches, epochs, confirmations = tables.searches, tables.epochs, tables.confirmations
    record.write()  # raises if another driver has taken over
    with record.database.begin_transaction() as connection:
        is_restarted = (epochs.c.search == record.name) & epochs.c.trial.in_(list(restarted))
        connection.execute(epochs.delete().where(is_restarted))
        connection.execute(confirmations.delete().where(confirmations.c.search == record.name))
        upsert_rows(connection, record.name, rows)
        update = searches.update().where(searches.c.name == record.name)
        connection.execute(update.values(origin=origin, best=None))
    return origin


def _group_tested_finalists(
    runs: Sequence[ConfirmationRow], reference: int | None
) -> list[list[int]]:
    """Group the finalists by the verdict that first tested them, for later verdicts to count."""
    first_counts: dict[int, int] = {}
    for run in sorted(runs, key=lambda run: run.trial_count or 0):
        if run.trial != reference:
            first_counts.setdefault(run.trial, run.trial_count or 0)
    return [list(batch) for _, batch in groupby(first_counts, first_counts.__getitem__)]
