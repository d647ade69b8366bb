"""End-to-end searches on synthetic objectives with known optima. Only training is faked."""

import math
import zlib
from typing import ClassVar

import numpy as np
import pytest

from tests.runners import search_in_process
from tests.toys import Blobs
from tidetune.core import messages
from tidetune.core.metrics import iter_bootstrap_indices
from tidetune.core.rows import EpochRow

SEARCH_COUNT = 200
GROUPS = 40  # in each half of the `blobs` dataset's validation split
WEIGHTS = np.array(
    [np.bincount(rows, minlength=GROUPS) for rows, _ in iter_bootstrap_indices(np.arange(GROUPS))]
)


class SyntheticTask(Blobs):
    settings: ClassVar = dict.fromkeys("abcd", 0.0)


class SyntheticWorker:
    """Scores a run as `objective` plus per-seed and per-group noise, scaled by `noise_std`."""

    def __init__(self, context, objective, noise_std, noise_seed):
        self.checkpoints = context.checkpoints
        self.epochs, self.objective, self.noise_std, self.noise_seed = (
            context.config.epochs,
            objective,
            noise_std,
            noise_seed,
        )

    def score_groups(self, run, part, epoch):
        params_hash = zlib.crc32(repr(run.params).encode())
        group_noise = np.random.default_rng([self.noise_seed, params_hash, part]).normal(
            size=GROUPS
        )
        seed_noise = np.random.default_rng([self.noise_seed, params_hash, 2, run.seed]).normal()
        noise = (seed_noise + math.sqrt(GROUPS) * group_noise) / math.sqrt(2)
        return self.objective(run.params, epoch) + self.noise_std * noise

    def execute_run(self, run):
        if isinstance(run, messages.HoldoutSpec):
            yield messages.HoldoutResult({number: {} for number in run.numbers})
        elif isinstance(run, messages.ConfirmationSpec):
            scores = self.score_groups(run, 1, self.epochs)
            yield messages.ConfirmationResult(scores.mean(), WEIGHTS @ scores / GROUPS, 0)
        else:
            for epoch in range(1, self.epochs + 1):
                score = float(self.score_groups(run, 0, epoch).mean())
                metrics = {"accuracy": score, "loss": -score, "parameters": 1}
                row = EpochRow(run.number, epoch, score, metrics, 0, 0, 0, 0, "", "")
                progress = messages.EpochResult(row, epoch, metrics)
                if epoch < self.epochs:
                    yield progress
            yield messages.TrialResult(
                progress, {}, {}, self.checkpoints.upload_blobs(run.number, [])
            )

    def close(self):
        pass


def run_search(blobs, store, seed, objective, noise_std, **overrides):
    space = {name: {"float": [-1, 1]} for name in SyntheticTask.settings}
    content = {
        "name": f"s{seed}",
        "model": SyntheticTask,
        "data": blobs.uri,
        "seed": seed,
        "space": space,
    }
    return search_in_process(
        content | overrides,
        blobs,
        store,
        worker=lambda context: SyntheticWorker(context, objective, noise_std, seed),
    )


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0, 3])
def test_verdict_false_positive_rate_and_power(blobs, tmp_path, gap):
    """Scores have a standard deviation of 1, and a quarter of the space is better by `gap`."""

    def compute_score(params, _):
        return gap * (params["a"] > 0.5)

    budget = {"trials": 16, "epochs": 1}
    searches = [
        run_search(blobs, tmp_path, seed, compute_score, 1, budget=budget).best()
        for seed in range(SEARCH_COUNT)
    ]
    better_rate = np.mean([best["verdict"] == "better" for best in searches])
    run_count = np.mean([best["confirmation"]["runs"] for best in searches])
    print(f"Gap {gap}: `better` in {better_rate:.1%}, after {run_count:.1f} confirmation runs.")
    assert run_count <= 20  # 5 seeds for each of 3 finalists and the baseline
    max_false_rate = 0.05 + 2 * math.sqrt(0.05 * 0.95 / SEARCH_COUNT)
    assert better_rate >= 0.85 if gap else better_rate <= max_false_rate


@pytest.mark.slow
def test_default_search_beats_random_search_at_equal_epochs(blobs, tmp_path):
    def compute_regret(params):
        return sum(
            (params[name] - best) ** 2
            for name, best in zip("abcd", (0.6, -0.5, 0.4, 0.7), strict=True)
        )

    def compute_score(params, epoch):
        return (8 - compute_regret(params)) * (1 - 0.6**epoch)

    default_regret, random_regret = [], []
    for seed in range(20):
        overrides = {"budget": {"trials": 48, "epochs": 18}, "confirm": False}
        default = run_search(blobs, tmp_path / "default", seed, compute_score, 0.02, **overrides)
        total_epochs = sum(trial["epochs"] for trial in default.trials())
        overrides |= {"sampler": "random", "stopping": False}
        overrides["budget"] = {"trials": math.ceil(total_epochs / 18), "epochs": 18}
        default_regret.append(compute_regret(default.best()["params"]))
        random_regret.append(
            compute_regret(
                run_search(blobs, tmp_path, seed, compute_score, 0.02, **overrides).best()["params"]
            )
        )
    wins = sum(np.less(default_regret, random_regret))
    print(f"Regret {np.mean(default_regret):.3f} vs {np.mean(random_regret):.3f}; {wins}/20 wins.")
    assert wins >= 15  # a sign test at 2%
