"""A training function's data splits, its evaluator, and the error rate of its verdict."""

import math
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import tidetune
from tests.tidetune.functions.helpers import resume_function, search_function
from tidetune.cluster.scheduling.confirmation_phase import Confirmation
from tidetune.core import messages
from tidetune.core.metrics import iter_bootstrap_indices
from tidetune.core.objectives import Objectives
from tidetune.core.observer import Observer
from tidetune.core.rows import TrialRow
from tidetune.search_spaces.schema import SearchFile
from tidetune.tuning.leaderboard import Leaderboard

CONFIRM = {"finalists": 1, "seeds": 2}


def save_x(params, trial):
    trial.report({"error": params["x"]}, lambda path: (path / "x").write_text(str(params["x"])))


def test_evaluator_scores_groups_that_no_trial_saw(tmp_path):
    rows = np.arange(600)
    pairs = np.stack([rows, -rows], axis=1) / 1.0
    table = pa.table({"group": rows // 3, "row": rows, "pair": list(pairs)})
    seen = {}

    def evaluate(params, directory, split):
        rows = split.to_numpy("row")["row"]
        seen[split.name] = set(rows)
        errors = float((directory / "x").read_text()) * (1 + rows % 7)
        return {"error": errors, "worst": lambda indices: errors[indices].max()}

    @tidetune.add_evaluator(evaluate)
    def train(params, trial):
        for name in ("train", "validation"):
            split = trial.get_split(name)
            arrays, (pair, row) = split.to_numpy(), split.to_torch("pair", "row")[1]
            assert arrays["pair"].shape == (split.row_count, 2) == (len(split.to_arrow()), 2)
            assert (pair.tolist(), str(pair.dtype)) == ([row, -row], "torch.float32")
            seen[name] = set(arrays["row"])
            arrays["row"][:] = 0  # must not affect the next trial
        save_x(params, trial)

    results = search_function(train, tmp_path, data=table, baseline={"x": 9}, confirm=CONFIRM)
    assert sorted(row for split in seen.values() for row in split) == list(rows)
    best = results.best()
    assert (best["verdict"], best["confirmation"]["groups"]) == ("better", len(seen["confirm"]) / 3)
    assert "seed and group variance" in best["confirmation"]["reason"]
    assert best["test"]["worst"] == pytest.approx(7 * best["params"]["x"])
    (pair,) = results.compare([best["number"], 0])["paired"]
    assert (pair["low"] < pair["high"] < 0, pair["better"]) == (True, "first")


def test_evaluator_with_its_own_rows(tmp_path):
    def evaluate(params, directory, split):
        errors = params["x"] * np.arange(1, 41)
        return {"error": errors, "group": np.arange(40) // 2} if split.name == "confirm" else None

    train = tidetune.add_evaluator(evaluate)(save_x)
    best = search_function(train, tmp_path, confirm=CONFIRM).best()
    assert (best["verdict"], best["confirmation"]["groups"], best["test"]) == ("better", 20, {})
    assert resume_function(train, tmp_path).best()["confirmation"] == best["confirmation"]


@pytest.mark.parametrize(
    ("result", "expected"),
    [({"error": [1, 2]}, 'must map "group"'), ({"error": 1, "group": [0, 1]}, "one total cannot")],
)
def test_invalid_evaluation_is_not_a_verdict(tmp_path, result, expected):
    train = tidetune.add_evaluator(lambda _, __, split: None if split.name == "test" else result)
    best = search_function(train(save_x), tmp_path, confirm=CONFIRM).best()
    assert (best["verdict"], expected in best["confirmation"]["reason"]) == ("unconfirmed", True)


GROUP_INDICES = np.array([rows for rows, _ in iter_bootstrap_indices(np.arange(30))])


def simulate_verdict(rng, has_baseline, has_groups, step=0.0, spread=0.0):
    """Search 20 trials whose true scores differ by `spread`. `step` makes the metric coarse."""
    spec = SearchFile(model="m", space={}, objective={"f": "max"})
    spec.baseline = {} if has_baseline else None
    true_scores, group_effects = spread * rng.normal(size=20), rng.normal(size=(20, 30))
    leaderboard, runs = Leaderboard(spec), []

    def draw_score(number):
        score = true_scores[number] + rng.normal()
        return round(score / step) * step if step else score

    rows = [
        TrialRow(n, {}, 0, "completed", s, {"f": s}, merit=s)
        for n in range(20)
        for s in [draw_score(n)]
    ]
    for row in rows:
        leaderboard.add_trial(row)
    config = SimpleNamespace(
        spec=spec,
        objectives=Objectives(spec.objective),
        origin={},
        scores_held_out_groups=has_groups,
    )
    record = SimpleNamespace(
        write=lambda *rows, **columns: runs.extend(rows),
        get_search=lambda: config,
        get_confirmations=lambda: sorted(runs, key=lambda run: (run.trial, run.repeat)),
    )
    baseline, group_count = rows[0] if has_baseline else None, None if has_groups else 0
    phases = Confirmation(config, record, leaderboard, baseline, group_count).iter_phases(
        Observer()
    )
    try:
        while phase := next(phases):
            while run := phase.get_next_run():
                result = messages.ConfirmationResult(draw_score(run.number), [], 0)
                if has_groups:
                    scores = result.score + math.sqrt(30) * group_effects[run.number]
                    resampled = scores[GROUP_INDICES].mean(axis=1)
                    result = messages.ConfirmationResult(scores.mean(), resampled, 0, 30)
                phase.on_result(run, result)
    except StopIteration as stop:
        return stop.value["verdict"] == "better"


def measure_rate(count, **options):
    rng = np.random.default_rng(0)
    return np.mean([simulate_verdict(rng, **options) for _ in range(count)])


@pytest.mark.parametrize("count", [300, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("has_baseline", "has_groups", "step"),
    [(True, False, 0), (False, False, 0), (False, False, 2), (False, True, 0)],
)
def test_false_better_rate_is_at_most_five_percent(count, has_baseline, has_groups, step):
    rate = measure_rate(count, has_baseline=has_baseline, has_groups=has_groups, step=step)
    assert rate <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / count)


def test_real_difference_is_usually_better():
    assert measure_rate(100, has_baseline=False, has_groups=False, spread=2) > 0.85
