"""Synthetic searches that cover every state that the dashboards and the report render."""

import math
import random
import time

import numpy as np

from tidetune.core.rows import ConfirmationRow, EpochRow, SearchRow, TrialRow
from tidetune.training.bootstrap_summary import summarize_bootstrap

INJECTION_TEXT = (
    """it's "x" <script>window.hacked=1</script><b>$search ${metric} $__timeFrom() %{x} \\ &amp;"""
)
CLASSES = ("cargo", "ferry", "fishing", "tug")
DEFAULT_PARAMS = {
    "lr": 1e-3,
    "layers": 2,
    "dropout": 0.1,
    "pooling": "mean",
    "bias": True,
    "batch": 32,
}
SEARCHED_PARAMS = ["lr", "layers", "dropout", "pooling", "bias"]


def make_search(
    name,
    trial_count=12,
    epochs=6,
    *,
    metric="f1",
    direction="max",
    cost_metric=None,
    running_count=0,
    extra_text=None,
):
    """Return a search that ends at the current time, and its rows.

    `extra_text` is used as an extra hyperparameter name, value, class, node and error message.
    """
    rng, sign = random.Random(name), 1 if direction == "max" else -1
    defaults = DEFAULT_PARAMS | ({extra_text: extra_text} if extra_text else {})
    spacing = min(20.0, 20 * 3600 / max(trial_count, 1))
    start = time.time() - spacing * (trial_count + 4)
    trials, rows = [], []
    for number in range(trial_count):
        params = _sample_params(rng, extra_text) if number else defaults
        state = _sample_state(rng, number, trial_count - running_count)
        trial = TrialRow(number, params, number, state, started_at=start + spacing * number)
        trial.node, trial.device = extra_text or f"node-{number % 4}", f"cuda:{number // 4 % 2}"
        epoch_count = {"failed": 0, "completed": epochs}.get(state, max(1, epochs // 2))
        history = _simulate_training(
            rng, trial, epoch_count if trial_count < 1000 else epochs, metric, sign, 3 * spacing
        )
        if state == "completed":
            trial.merit, trial.details = sign * trial.score, _make_details(rng, extra_text)
            trial.metrics["latency_ms"] = params["layers"] + rng.random()
        if state == "failed":
            trial.error = extra_text or "ValueError: invalid hyperparameter value\nat line 3"
        trial.finished_at = None if state == "running" else trial.started_at + 3 * spacing
        trials.append(trial)
        rows += history

    search = SearchRow(
        name=name,
        model=extra_text or "synthetic",
        spec={"space": {param: {} for param in defaults} | {"lr": {"log": [1e-5, 0.03]}}},
        origin={"defaults": defaults},
        store="s3://lab/runs",
        metric=metric,
        direction=direction,
        objectives={metric: direction} | ({cost_metric: "min"} if cost_metric else {}),
        searched=SEARCHED_PARAMS + ([extra_text] if extra_text else []),
        budget=trial_count + 4 if running_count or not trial_count else trial_count,
        state="running" if running_count else "pending",
        driver="elsewhere:1:1.0",
        created_at=start,
        # A heartbeat 3600 s in the future keeps a running search from going stale during tests.
        heartbeat_at=time.time() + (3600 if running_count else 0),
    )
    ranked = sorted((t for t in trials if t.merit is not None), key=lambda t: -t.merit)
    for trial in ranked[:3]:
        trial.checkpoint = f"s3://lab/runs/searches/{name}/trial-{trial.number}"
    if cost_metric:
        min_cost = math.inf
        for trial in ranked:
            trial.pareto = trial.metrics[cost_metric] < min_cost
            min_cost = min(min_cost, trial.metrics[cost_metric])
    if ranked:
        search.best = ranked[0].number
    if ranked and not running_count:
        rows += _finish_search(
            search, trials[0], [t for t in ranked if t.number][:3], sign, extra_text
        )
    return search, [*trials, *rows]


def _sample_params(rng, extra_text):
    return {
        "lr": 10 ** rng.uniform(-5, -1.5),
        "layers": rng.randint(1, 8),
        "dropout": rng.uniform(0, 0.5),
        "pooling": rng.choice(["mean", "max", "attention"]),
        "bias": rng.random() < 0.5,
        "batch": 32,
    } | ({extra_text: rng.choice([extra_text, "1.10", None])} if extra_text else {})


def _sample_state(rng, number, finished_count):
    if number >= finished_count:
        return "running"
    if number % 50 in (5, 7):
        return "failed" if number % 50 == 5 else "diverged"
    return "completed" if number < 4 or rng.random() < 0.5 else "pruned"


def _simulate_training(rng, trial, epochs, metric, sign, seconds):
    layers, lr = trial.params["layers"], trial.params["lr"]
    max_quality = 0.7 + 0.03 * layers - 0.02 * (math.log10(lr) + 3) ** 2 - 0.1 * (trial.number == 0)
    history = []
    for epoch in range(1, epochs + 1):
        quality = max_quality * (1 - 0.6**epoch) + rng.gauss(0, 0.01)
        score = quality if sign > 0 else 1 - quality
        metrics = {"loss": 1.2 - quality, "accuracy": quality + 0.02 * rng.random()}
        metrics |= {metric: score, "ece": 0.1 * rng.random(), "parameters": 50_000 * layers}
        speed, memory = rng.uniform(900, 1100), 1e9 + 1e8 * layers
        timing = seconds / epochs, 0.1 * rng.random() * seconds / epochs, speed, memory
        timestamp = trial.started_at + seconds * epoch / epochs
        history.append(
            EpochRow(
                trial.number, epoch, score, metrics, *timing, trial.node, trial.device, timestamp
            )
        )
    if history:
        best = max(history, key=lambda row: sign * row.score)
        trial.score, trial.metrics, trial.best_epoch = best.score, dict(best.metrics), best.epoch
        trial.epochs, trial.seconds = epochs, seconds
    return history


def _make_details(rng, extra_text):
    classes = [*CLASSES, extra_text] if extra_text else list(CLASSES)
    recall = [step / 100 for step in range(101)]
    exponents = {name: rng.uniform(3, 12) for name in classes}
    return {
        "per_class": {name: {"precision": rng.random(), "f1": rng.random()} for name in classes},
        "confusion": {
            "classes": classes,
            "counts": [[rng.randint(0, 6) + 40 * (a == b) for a in classes] for b in classes],
        },
        "precision_recall": {
            name: {"recall": recall, "precision": [1 - 0.7 * value**exponent for value in recall]}
            for name, exponent in exponents.items()
        },
    }


def _finish_search(search, baseline, finalists, sign, extra_text):
    """The second finalist wins, as when it ties with the top trial and has fewer parameters."""
    winner = finalists[1]
    search.state, search.finished_at = "succeeded", search.heartbeat_at
    search.best, search.verdict = winner.number, "better"
    weights = range(len(search.searched), 0, -1)
    search.importances = {
        name: n / sum(weights) for name, n in zip(search.searched, weights, strict=True)
    }
    differences = {trial.number: trial.score - baseline.score for trial in finalists}
    search.confirmation = {
        "reason": extra_text or f"Trial {winner.number} ties for first and has fewer parameters.",
        "level": 0.9,
        "seeds": 2,
        "groups": 40,
        "baseline_mean": baseline.score,
        "finalists": [
            {"number": number, "mean": baseline.score + difference, "difference": difference}
            | {"low": difference - 0.02, "high": difference + 0.02}
            for number, difference in differences.items()
        ],
    }
    for trial in (winner, baseline):
        score = trial.score - sign * 0.01
        trial.test = {
            "metrics": {search.metric: score, "ece": None},
            "intervals": {search.metric: [score - 0.03, score + 0.03]},
            "details": trial.details,
        }
    return [
        ConfirmationRow(trial.number, repeat, trial.score, [trial.score, None], 5.0)
        for trial in (baseline, *finalists)
        for repeat in range(2)
    ]


def make_all_searches():
    """Return (search, rows) by search name."""
    abandoned = make_search("abandoned", running_count=2)
    abandoned[0].heartbeat_at = time.time() - 35
    failed, _ = make_search("failed", 0)
    rows = [
        TrialRow(0, DEFAULT_PARAMS, 0, "failed", error="Out of memory", finished_at=time.time())
    ]
    failed.state, failed.error = "failed", "No trial succeeded."
    searches = [
        make_search("finished", 24),
        make_search("running", running_count=3),
        make_search("empty", 0),
        make_search("two-objectives", 20, cost_metric="latency_ms"),
        make_search("1.10", metric="error", direction="min"),
        make_search(INJECTION_TEXT, metric=f"m {INJECTION_TEXT}", extra_text=INJECTION_TEXT),
        abandoned,
        (failed, rows),
    ]
    return {search.name: (search, rows) for search, rows in searches}


def make_annotated_search(name, trial_count=24, *, fingerprint="a" * 64, test_score=0.8, **options):
    """Return a search with tags, a note, effects, pruning reasons and resampled test scores."""
    search, rows = make_search(name, trial_count, **options)
    search.data, search.fingerprint, search.versions = "s3://lab/data", fingerprint, {"ray": "2.61"}
    search.tags, search.note = ["harbour", "frozen encoders"], "Repeat of last week's search."
    search.effects = {"reason": None, "hyperparameters": _make_effects()}
    rng, trials = random.Random(name), [row for row in rows if isinstance(row, TrialRow)]
    for trial in trials:
        if trial.state == "pruned":
            trial.pruning = {"epoch": trial.epochs, "score": trial.score}
            trial.pruning |= {"cutoff": trial.score + 0.05, "trial_count": trial.number}
            trial.pruning["reason"] = "its curve was too low"
        if trial.test:
            score, recall = (test_score, 0.54) if trial.number else (0.6, 0.7)
            metrics = {"recall": recall, search.metric: score}
            resampled = {
                metric: [rng.gauss(value, 0.01) for _ in range(200)]
                for metric, value in metrics.items()
            }
            trial.test |= summarize_bootstrap(resampled, np.arange(40))
            trial.test |= {"metrics": metrics | {"ece": None}, "details": _make_details(rng, None)}
    return search, rows


def _make_effects():
    def make_effect(name, importance, values, **fields):
        scores = [0.7 + importance * index / len(values) / 3 for index in range(len(values))]
        marginal = {"value": values, "score": scores}
        marginal |= {"low": [s - 0.02 for s in scores], "high": [s + 0.02 for s in scores]}
        return {
            "name": name,
            "importance": importance,
            "marginal": marginal,
            "low": 0.5 * importance,
            "high": 1.25 * importance,
            "log": False,
            "condition": None,
            "edge": None,
            **fields,
        }

    rates = [10 ** (step / 4 - 5) for step in range(15)]
    edge = {"side": "high", "suggested": [4, 16]}
    return [
        make_effect("lr", 0.24, rates, log=True, condition="pooling == 'mean'"),
        make_effect("layers", 0.48, list(range(1, 9)), edge=edge),
        make_effect("lr", 0.16, rates[4:], log=True, condition="pooling != 'mean'"),
        make_effect("pooling", 0.08, ["mean", "max", "attention"]),
        make_effect("bias", 0.04, [False, True]),
    ]


def make_function_search(name):
    """Return a search with no dataset, loss or test result, one epoch per trial, and values that
    are lists, mappings, null or absent."""
    search, _ = make_search(name, 0, metric="error", direction="min")
    choices = {"hidden": [[64], [128, 64]], "schedule": [{"kind": "cosine"}, None]}
    trials = []
    for number in range(8):
        params = {key: values[number % 2] for key, values in choices.items()} | {"x": number / 2}
        params |= {"momentum": 0.9} if number < 4 else {}
        score = (params["x"] - 1.5) ** 2
        trials.append(
            TrialRow(number, params, 0, "completed", score, {"error": score}, 1, 1, -score)
        )
    search.searched, search.spec = list(trials[0].params), {"baseline": None}
    search.origin = {"defaults": dict.fromkeys(search.searched)}
    search.state, search.best, search.budget = "succeeded", 3, len(trials)
    search.effects = {"reason": "There are too few trials for importances: 8 of 20."}
    epochs = [EpochRow(t.number, 1, t.score, t.metrics, 1, 0, 0, 0, "node", "cpu") for t in trials]
    return search, [*trials, *epochs]
