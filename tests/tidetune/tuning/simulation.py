"""Simulated searches that use the real leaderboard and confirmation, without training or I/O."""

import math
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import numpy as np

from tidetune.cluster.scheduling.confirmation_phase import Confirmation
from tidetune.core import messages
from tidetune.core.metrics import iter_bootstrap_indices
from tidetune.core.objectives import Objectives
from tidetune.core.observer import Observer
from tidetune.core.rows import TrialRow
from tidetune.search_spaces.schema import SearchFile
from tidetune.tuning.leaderboard import Leaderboard


@cache
def get_bootstrap_indices(group_count):
    return np.array([rows for rows, _ in iter_bootstrap_indices(np.arange(group_count))])


@dataclass
class SimulatedSearch:
    """With the default `stds`, a score on 40 groups has a standard deviation of 1."""

    rng: np.random.Generator
    group_count: int = 40
    """In each validation half."""
    stds: tuple = (0.5**0.5, 0.5**0.5, 0)
    """The noise from the seed, the groups and their interaction, on 40 groups."""
    confirm: dict = field(default_factory=dict)
    failures: frozenset = frozenset()
    """The (trial, repeat) pairs that raise."""

    def __post_init__(self):
        self.spec = SearchFile(model="m", space={}, objective={"f": "max"}, confirm=self.confirm)
        self.leaderboard = Leaderboard(self.spec)
        self.rows, self.true_scores, self.group_effects, self.runs = [], [], [], []

    def add_trials(self, true_scores, costs=None):
        for index, true_score in enumerate(true_scores):
            number = len(self.rows)
            self.true_scores.append(true_score)
            self.group_effects.append(self.rng.normal(size=(2, self.group_count)))
            score = self.score_groups(number, half=0).mean()
            metrics = {"f": score, "loss": 0, "parameters": costs[index] if costs else number + 1}
            self.rows.append(TrialRow(number, {}, 0, "completed", score, metrics, merit=score))
            self.leaderboard.add_trial(self.rows[-1])
        return self

    def score_groups(self, number, half):
        seed_std, group_std, interaction_std = self.stds
        noise = group_std * self.group_effects[number][half]
        noise = noise + interaction_std * self.rng.normal(size=self.group_count)
        return self.true_scores[number] + seed_std * self.rng.normal() + math.sqrt(40) * noise

    def execute_run(self, run):
        if (run.number, run.repeat) in self.failures:
            return messages.Failure("raised", "RuntimeError: singular matrix")
        scores = self.score_groups(run.number, half=1)
        resampled = scores[get_bootstrap_indices(self.group_count)].mean(axis=1)
        return messages.ConfirmationResult(scores.mean(), resampled, 0)

    def confirm_winner(self):
        config = SimpleNamespace(
            spec=self.spec,
            objectives=Objectives(self.spec.objective),
            origin={},
            scores_held_out_groups=True,
        )
        record = SimpleNamespace(
            write=self.runs.append,
            get_confirmations=lambda: sorted(self.runs, key=lambda run: (run.trial, run.repeat)),
        )
        confirmation = Confirmation(
            config, record, self.leaderboard, self.rows[0], self.group_count
        )
        phases = confirmation.iter_phases(Observer())
        try:
            while phase := next(phases):
                while run := phase.get_next_run():
                    phase.on_result(run, self.execute_run(run))
        except StopIteration as stop:
            outcome = {"best": self.leaderboard.best_trial} | stop.value
        self.leaderboard.incumbents = [self.rows[outcome["best"]]]
        return outcome
