"""Computation of the published statistics from raw timings."""

import json
import math

import numpy as np
import pytest

from benchmarks.__main__ import apply_overrides, main
from benchmarks.comparisons import mfgcn_search, streaming
from benchmarks.comparisons.fidelity import compute_correlations, compute_regrets
from benchmarks.comparisons.growth import SIZES, measure_growth
from benchmarks.harness.process_profiler import ProcessProfile, UsageSample, profile_module
from benchmarks.harness.result import Result, format_lines
from benchmarks.harness.search_runner import Epoch, SearchRun
from benchmarks.harness.sleep_task import compute_steady_state_rates
from benchmarks.harness.time_to_score import enlarge_validation, summarize_pairs
from tidetune.core.objectives import Objectives


def make_search_run(ends_and_losses, samples=()):
    epochs = [Epoch(n, at, 1.0, {"loss": loss}) for n, (at, loss) in enumerate(ends_and_losses)]
    return SearchRun(
        ProcessProfile(0, epochs[-1].end_time, list(samples)), epochs, Objectives({"loss": "min"})
    )


@pytest.mark.parametrize(
    ("higher_is_better", "ratio", "spread"), [(True, 4, [2, 8]), (False, 0.25, [0.125, 0.5])]
)
def test_ratio_above_one_favors_tidetune(higher_is_better, ratio, spread):
    document = Result("unit", higher_is_better, [2.0, 8.0, 8.0], [1.0, 2.0, 1.0]).to_dict()
    assert (document["ours"], document["stock"]) == (8, 1)
    assert (document["ratio"], document["spread"]) == (ratio, spread)


def test_unreached_target_gives_zero_ratio_and_valid_json():
    document = Result("seconds", False, [math.inf], [5.0]).to_dict()
    assert json.loads(json.dumps(document, allow_nan=False))["ours"] is None
    assert (document["ratio"], document["spread"]) == (0, None)
    assert "ours: -" in list(format_lines(document))


def test_time_to_target_uses_first_matching_epoch():
    run = make_search_run([(10, 0.9), (20, 0.5), (30, 0.7), (40, 0.5)])
    assert run.get_time_to_target(run.get_signed_objective(run.get_best_epoch())) == 20
    assert run.get_time_to_target(-0.4) == math.inf


def test_median_ratio_counts_unreached_targets_as_losses():
    stock = make_search_run([(10, 0.9), (80, 0.5), (100, 0.6)])
    unreached = make_search_run([(5, 0.51)])
    runs = [make_search_run([(10, 0.5)]), make_search_run([(40, 0.4)]), unreached]
    document = summarize_pairs([(run, stock) for run in runs], ["loss"], {}).to_dict()
    assert (document["ratio"], document["spread"]) == (2, [0, 8])
    assert document["scores"]["ours"] == [{"loss": 0.5}, {"loss": 0.4}, {"loss": 0.51}]
    assert document["details"]["targets_reached"] == "2 of 3"
    pairs = [(run, stock) for run in [*runs, unreached, unreached]]
    assert summarize_pairs(pairs, ["loss"], {}).to_dict()["ratio"] == 0


def test_enlarged_validation_absorbs_test_split(blobs, tmp_path):
    dataset = enlarge_validation(blobs, 0.25, tmp_path)
    row_counts = [dataset.count_rows(split) for split in ("train", "validation", "test")]
    assert row_counts == [120, 320, 24]


def test_text_override_needs_no_json_quotes():
    size = apply_overrides(streaming.SIZES["tiny"], ["logs=seine/*.gz", "timezone=Europe/Paris"])
    assert (size.logs, size.timezone) == ("seine/*.gz", "Europe/Paris")


@pytest.mark.parametrize("assignment", ["seeds=3", "seeds=[]", "search=false"])
def test_search_override_rejects_wrong_type(assignment):
    with pytest.raises(ValueError, match="cannot set"):
        apply_overrides(mfgcn_search.SIZES["tiny"], [assignment])


def test_steady_state_rates_ignore_startup_and_slot_phase():
    end_times = [30 + 2 * batch + slot / 100 for batch in range(14) for slot in range(4)]
    assert compute_steady_state_rates([1, 9, *end_times], slots=4, window_count=3) == pytest.approx(
        [2, 2, 2]
    )
    with pytest.raises(ValueError, match="Minimum: 32"):
        compute_steady_state_rates(end_times[:31], slots=4, window_count=3)


def test_growth_compares_early_and_final_driver_usage():
    ends = np.cumsum([0.01] * 50 + [0.03] * 50)
    samples = [UsageSample(at, 100 + index, at / 2) for index, at in enumerate(ends)]
    stats = measure_growth(make_search_run([(at, 1.0) for at in ends], samples), early=10)
    assert (stats["megabytes_added"], stats["cost_factor"]) == pytest.approx((90, 3))
    assert stats["driver"][1]["driver_cpu_ms_per_trial"] == pytest.approx(15)


def test_fidelity_distinguishes_correct_and_inverted_rankings():
    end_to_end = np.array([[1.0, 2.0, 3.0], [1.2, 2.2, 3.2]])
    assert compute_correlations(end_to_end[:1] + 5, end_to_end) == ([1, 1], 1)
    assert compute_correlations(-end_to_end[:1], end_to_end) == ([-1, -1], 1)
    assert compute_regrets(end_to_end + 5, end_to_end)["same_winner_within_noise"]
    inverted = compute_regrets(-end_to_end[:1], end_to_end)
    assert inverted["winner_regret"] == pytest.approx([2])
    assert not inverted["same_winner_within_noise"]


def test_workload_override_rejects_unknown_key(capsys):
    assert apply_overrides(SIZES["tiny"], ["early=20"]).early == 20
    with pytest.raises(SystemExit, match="2"):
        main(["growth", "--set", "soon=20"])
    assert "one of: early, trials, stock" in capsys.readouterr().err


def test_profiling_raises_on_nonzero_exit_code():
    with pytest.raises(RuntimeError, match="exited with 2"):
        profile_module("tidetune", "no-such-command")
