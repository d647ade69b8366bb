"""Hyperparameter sampling with Optuna. The study is derived from the record, never the reverse."""

import math
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from tidetune.core.rows import BASELINE_TRIAL, EpochRow, TrialRow
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.space import Params, get_params_key
from tidetune.tuning.surrogate.encoding import Encoding
from tidetune.tuning.surrogate.optuna_sampler import MultiFidelitySampler
from tidetune.tuning.surrogate.priors import Priors

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)

# By sampler, the candidates to try before a random one. Only TPE ignores the constraints.
_MAX_CANDIDATES = {"tpe": 8, "gp": 1}

# TPE's time is linear in the study size. Every `_COMPACT_INTERVAL` trials, the study is reduced
# to the latest trials (TPE's bad set) and the best per objective (its good set).
_COMPACT_INTERVAL, _LATEST_RETAINED, _BEST_RETAINED = 100, 350, 50


def to_optuna_directions(objectives: Mapping[str, str]) -> list[StudyDirection]:
    by_name = {"max": StudyDirection.MAXIMIZE, "min": StudyDirection.MINIMIZE}
    return [by_name[direction] for direction in objectives.values()]


class Sampler:
    """Samples unique hyperparameters that satisfy the constraints.

    A sample depends only on the seed, the trial number and the earlier trials, so a sampler rebuilt
    from the record continues identically.
    """

    def __init__(
        self,
        config: SearchConfig,
        recorded: Sequence[TrialRow] = (),
        epochs: Iterable[EpochRow] = (),
    ) -> None:
        """`epochs` include the first epoch of each trial in `recorded`."""
        self._config, self._space, self._method = config, config.space, config.spec.sampler
        self._encoding = Encoding(config.space)
        if not self._encoding.dimensions and self._method != "grid":
            self._method = "random"  # there is nothing to model
        self._seen: set[frozenset] = set()
        self._running: dict[int, tuple[optuna.Trial, Params]] = {}
        self._enqueued: Iterator[Params] = self._iter_enqueued_params()
        self.study = optuna.create_study(
            directions=to_optuna_directions(config.spec.objective), sampler=self._create_sampler()
        )
        first_scores = {epoch.trial: epoch.score for epoch in epochs if epoch.epoch == 1}
        compacted_count = (len(recorded) - 1) // _COMPACT_INTERVAL * _COMPACT_INTERVAL
        split = max(0, compacted_count) if self._method == "tpe" else 0
        self._restore_trials(recorded[:split], first_scores)
        self._compact_study(split)
        self._restore_trials(recorded[split:], first_scores)

    def sample_params(self, number: int) -> Params | None:
        """Return None when the search space is exhausted."""
        self._compact_study(number)
        is_baseline = number == BASELINE_TRIAL and self._config.baseline is not None
        params = self._config.baseline if is_baseline else self._select_params(number)
        if params is not None:
            self._register_trial(number, params)
        return params

    def enqueue_params(self, candidates: Iterable[Params]) -> None:
        """Try `candidates` after those already enqueued, unless a trial has had them."""
        self._enqueued = chain(self._enqueued, candidates)

    def on_epoch(self, row: TrialRow) -> None:
        if self._method == "gp":
            self._report_score(row.number, row.score, row.epochs)

    def on_trial_complete(self, row: TrialRow) -> None:
        if row.number not in self._running:
            return
        if row.state == "completed":
            values = [row.metrics[name] for name in self._config.spec.objective]
            self.study.tell(self._running.pop(row.number)[0], values)
            return
        if row.state == "pruned" and self._method == "tpe":
            self._report_score(row.number, row.score, row.epochs)
        elif row.state != "pruned" and self._method == "gp":
            self._report_score(row.number, math.nan, row.epochs + 1)
        # Samplers ignore FAIL trials, and would resample hyperparameters that diverge or raise.
        # They rank a PRUNED trial without a value last.
        self.study.tell(self._running.pop(row.number)[0], state=TrialState.PRUNED)

    def _create_sampler(self) -> optuna.samplers.BaseSampler:
        config = self._config
        if self._method != "gp":
            return optuna.samplers.RandomSampler()  # TPE is created for each candidate
        sources = config.origin.get("warm_start", {})
        return MultiFidelitySampler(
            self._encoding,
            Priors(self._encoding, config.baseline, [sources[n] for n in config.spec.warm_start]),
            max_epochs=config.epochs,
            trial_budget=config.trials,
            seed=config.spec.seed,
            is_allowed=self._is_allowed,
        )

    def _restore_trials(self, rows: Sequence[TrialRow], first_scores: Mapping[int, float]) -> None:
        for row in rows:
            self._register_trial(row.number, row.params)
            if self._method == "gp" and row.epochs > 1:
                self._report_score(row.number, first_scores.get(row.number), 1)
            self.on_epoch(row)
        for row in sorted(rows, key=lambda row: row.finished_at or 0):
            if row.is_finished:
                self.on_trial_complete(row)

    def _report_score(self, number: int, score: float | None, epoch: int) -> None:
        """Optuna takes intermediate values for one objective only."""
        if number in self._running and score is not None and len(self.study.directions) == 1:
            self._running[number][0].report(score, epoch)

    def _is_allowed(self, params: Params) -> bool:
        is_new = get_params_key(params) not in self._seen
        return is_new and not self._space.find_violated_rule(params)

    def _compact_study(self, number: int) -> None:
        is_small = number <= _LATEST_RETAINED + _BEST_RETAINED
        if self._method != "tpe" or number % _COMPACT_INTERVAL or is_small:
            return
        finished = self.study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))
        retained = {trial.number for trial in finished[-_LATEST_RETAINED:]}
        complete = [trial for trial in finished if trial.state == TrialState.COMPLETE]
        for index, direction in enumerate(self.study.directions):
            maximize = direction == StudyDirection.MAXIMIZE
            ranked = sorted(complete, key=lambda trial: trial.values[index], reverse=maximize)
            retained |= {trial.number for trial in ranked[:_BEST_RETAINED]}
        self.study = optuna.create_study(directions=self.study.directions)
        self.study.add_trials(trial for trial in finished if trial.number in retained)
        for trial_number, (_, params) in list(self._running.items()):
            self._running[trial_number] = self._create_trial(params), params

    def _iter_enqueued_params(self) -> Iterator[Params]:
        yield from self._config.initial_params
        if self._config.spec.sampler == "grid":
            yield from self._space.iter_grid()

    def _select_params(self, number: int) -> Params | None:
        spec = self._config.spec
        enqueued = next(
            (params for params in self._enqueued if get_params_key(params) not in self._seen), None
        )
        if enqueued or spec.sampler == "grid":
            return enqueued
        rng = random.Random(f"{spec.seed}/{number}")
        for _ in range(_MAX_CANDIDATES.get(self._method, 0)):
            if self._is_allowed(params := self._sample_candidate(rng.getrandbits(32))):
                return params
        return self._space.sample_feasible(rng, self._seen)

    def _sample_candidate(self, seed: int) -> Params:
        if self._method == "tpe":
            self.study.sampler = optuna.samplers.TPESampler(
                seed=seed,
                n_startup_trials=min(10, max(4, self._config.trials // 4)),
                multivariate=True,
                group=True,
                constant_liar=True,
            )
        candidate = self.study.ask()
        params = self._suggest_params(candidate)
        self.study.tell(candidate, state=TrialState.FAIL)
        return params

    def _suggest_params(self, trial: optuna.Trial) -> Params:
        return self._space.build_params(
            lambda name, branch: self._encoding.get_dimension(name, branch).suggest_value(trial)
        )

    def _register_trial(self, number: int, params: Params) -> None:
        self._seen.add(get_params_key(params))
        # The study cannot represent a baseline outside the search space.
        if self._method in _MAX_CANDIDATES and self._space.get_sampled_params(params) is not None:
            self._running[number] = self._create_trial(params), params

    def _create_trial(self, params: Params) -> optuna.Trial:
        self.study.enqueue_trial(self._encoding.to_optuna_params(params))
        trial = self.study.ask()
        self._suggest_params(trial)
        return trial
