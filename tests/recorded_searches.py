"""Recorded searches with the values that tables and exports find hardest."""

from tests.dashboards.factories import INJECTION_TEXT, make_search
from tidetune.core.rows import TrialRow

PRUNING = {"epoch": 3, "score": 0.61, "cutoff": 0.7, "trial_count": 9, "reason": "it ranked low"}
STRUCTURED_VALUES = ([128, 64], {"kind": "=1+1"}, None)


def make_annotated_search(name, trial_count=8, **options):
    """`hidden` takes `STRUCTURED_VALUES`, and the last trial is pruned with `PRUNING`."""
    search, rows = make_search(name, trial_count, 3, extra_text=INJECTION_TEXT, **options)
    search.tags, search.note = [INJECTION_TEXT], f"![x](y)\n\n{INJECTION_TEXT}"
    search.searched.append("hidden")
    trials = [row for row in rows if isinstance(row, TrialRow)]
    for trial in trials:
        trial.params = trial.params | {"hidden": STRUCTURED_VALUES[trial.number % 3]}
    trials[-1].state, trials[-1].pruning = "pruned", PRUNING
    return search, rows
