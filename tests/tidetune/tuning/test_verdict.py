import math

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from tests.tidetune.tuning.simulation import SimulatedSearch
from tidetune.core.metrics import iter_bootstrap_indices
from tidetune.tuning.significance import Difference, allocate_tails

SEARCH_COUNTS = pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
MIXED, SEEDS_ONLY, GROUPS_ONLY, INTERACTION = (
    (0.5**0.5, 0.5**0.5, 0),
    (1, 0.1, 0),
    (0, 1, 0),
    (0, 0, 1),
)


def create_search(seed=0, **options):
    return SimulatedSearch(np.random.default_rng(seed), **options)


@SEARCH_COUNTS
@pytest.mark.parametrize(
    ("groups", "stds"),
    [
        *((groups, MIXED) for groups in (2, 4, 10, 40)),
        (40, SEEDS_ONLY),
        (4, GROUPS_ONLY),
        (40, GROUPS_ONLY),
        (40, INTERACTION),
    ],
)
def test_false_positive_rate_holds_over_three_extensions(groups, stds, count):
    is_better = []
    for seed in range(count):
        search = create_search(seed, group_count=groups, stds=stds)
        verdicts = [search.add_trials([0] * n).confirm_winner()["verdict"] for n in (8, 8, 16, 32)]
        is_better.append(np.equal(verdicts, "better"))
    first_rate, any_rate = np.mean(is_better, axis=0)[0], np.any(is_better, axis=1).mean()
    print(f"{groups} groups, {stds}: {first_rate:.1%} at first, {any_rate:.1%} with extensions")
    assert any_rate <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / count)


@SEARCH_COUNTS
@pytest.mark.parametrize("groups", [2, 4, 10, 40])
def test_recommendation_is_no_worse_than_top_ranked_trial(groups, count):
    gains = []
    for seed in range(count):
        search = create_search(seed, group_count=groups)
        search.add_trials([-3, *2 * search.rng.normal(size=15)])  # the baseline is the cheapest
        winner, top = search.confirm_winner()["best"], search.leaderboard.best_trial
        gains.append(search.true_scores[winner] - search.true_scores[top])
    print(f"{groups} groups: the recommendation gains {np.mean(gains):.2f}")
    assert np.mean(gains) >= -2 * np.std(gains) / math.sqrt(count)


def test_tie_on_few_groups_recommends_best_estimate_and_reports_required_groups():
    search = create_search(group_count=2, stds=(0, 0.1, 0)).add_trials([0, 2, 2, 2])
    outcome = search.confirm_winner()
    confirmation = outcome["confirmation"]
    assert outcome["verdict"] == "no_clear_winner"
    assert outcome["best"] == max(confirmation["finalists"], key=lambda f: f["estimate"])["number"]
    assert f"needs about {confirmation['required_groups']} validation" in confirmation["reason"]


@pytest.mark.parametrize("group_std", [3, 10])
def test_required_groups_give_the_stated_power(group_std):
    count = Difference(1, 3, 10, 0, group_std**2 / 10).count_required_groups(1, tail=0.025)
    samples = np.random.default_rng(0).normal(1, group_std, (1000, count))
    power = (ttest_1samp(samples, 0, axis=1, alternative="greater").pvalue < 0.025).mean()
    assert 0.77 < power < 0.88


@pytest.mark.parametrize(
    ("noise", "margin", "expected"), [(0.01, None, 2), (0.01, 0.05, 1), (0.3, None, 1), (0.3, 5, 2)]
)
def test_cheaper_trial_wins_only_if_shown_equivalent(noise, margin, expected):
    cheap_score = 99.9 if noise < 0.1 else 99
    search = create_search(stds=(noise, noise, 0), confirm={"margin": margin})
    outcome = search.add_trials([50, 100, cheap_score], costs=[1, 9, 5]).confirm_winner()
    assert (outcome["verdict"], outcome["best"]) == ("better", expected)
    assert ("is shown to be within" in outcome["confirmation"]["reason"]) == (expected == 2)


def test_baseline_wins_after_one_round_when_all_finalists_are_worse():
    outcome = create_search().add_trials([0, -20, -20]).confirm_winner()
    assert (outcome["verdict"], outcome["best"]) == ("no_clear_winner", 0)
    assert (outcome["confirmation"]["runs"], outcome["confirmation"]["required_groups"]) == (
        9,
        None,
    )


def test_only_close_contests_get_more_seeds():
    seed_counts = []
    for seed in range(20):
        outcome = create_search(seed, stds=(1, 0, 0)).add_trials([0, 2.5, -20]).confirm_winner()
        finalists = outcome["confirmation"]["finalists"]
        assert outcome["confirmation"]["seeds"] == finalists[0]["seeds"]
        seed_counts.append([finalist["seeds"] for finalist in finalists])
    close, loser = map(set, zip(*seed_counts, strict=True))
    assert (close, loser) == ({3, 6, 9}, {3})


@pytest.mark.parametrize(
    ("failures", "verdict", "best"),
    [
        ({(0, 0), (0, 1)}, "better", 1),
        ({(1, 2)}, "better", 2),
        ({(0, 0), (0, 1), (0, 2), (1, 0)}, "unconfirmed", 2),
        ({(1, 0), (2, 1)}, "unconfirmed", 1),
    ],
)
def test_failed_runs_are_reported(failures, verdict, best):
    outcome = create_search(failures=failures).add_trials([0, 90, 60]).confirm_winner()
    confirmation = outcome["confirmation"]
    assert (outcome["verdict"], outcome["best"]) == (verdict, best)
    assert {(run["number"], run["repeat"]) for run in confirmation["failures"]} == failures
    assert "failed" in confirmation["reason"] and "singular matrix" in confirmation["reason"]


def test_repeating_confirmation_adds_no_runs_and_keeps_the_verdict():
    search = create_search(stds=(1, 0.2, 0)).add_trials([0, 1.5, 1.5, 1.5, 0])
    outcome, run_count = search.confirm_winner(), len(search.runs)
    assert (search.confirm_winner(), len(search.runs)) == (outcome, run_count)


def test_identical_differences_on_few_groups_are_not_significant():
    verdicts = [
        create_search(group_count=groups, stds=(0, 0, 0)).add_trials([0, 1]).confirm_winner()
        for groups in (2, 10)
    ]
    assert [outcome["verdict"] for outcome in verdicts] == ["no_clear_winner", "better"]


def test_extensions_keep_earlier_levels_and_get_smaller_ones():
    first, extended = allocate_tails([[5, 2]], 40), allocate_tails([[5, 2], [9], [11]], 40)
    assert first.items() <= extended.items()
    assert extended[5] > extended[2] > extended[9] > extended[11] > 0
    assert allocate_tails([[1]], 40)[1] == pytest.approx(0.045)


def test_bootstrap_preserves_groups_and_row_order():
    groups = np.array([7, 3, 7, 5, 3, 7])
    members = [np.flatnonzero(groups == group).tolist() for group in (3, 5, 7)]
    for rows, draws in iter_bootstrap_indices(groups):
        assert all(rows[draws == draw].tolist() in members for draw in range(3))
