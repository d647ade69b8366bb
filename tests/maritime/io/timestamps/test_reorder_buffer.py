import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.timestamps import reorder_buffer as module
from tidetune.maritime.io.timestamps.reorder_buffer import CLOCK_SKEW_REASON, ReorderBuffer

START, YEAR = 1_700_000_000, 31_536_000


def run_buffer(times, allowed_lateness=2, poll_interval=1):
    """Return (input count, watermark, report indices) per batch, diagnostics and the buffer."""
    diagnostics, batches = Diagnostics(), []
    buffer = ReorderBuffer(10, allowed_lateness, diagnostics)
    for index, time in enumerate(times):
        ready = list(buffer.add_report(START + time, index))
        ready += buffer.poll_batches() if index % poll_interval == 0 else []
        batches += [(index + 1, batch.watermark - START, batch.reports) for batch in ready]
    batches.append((len(times), math.inf, buffer.flush_pending().reports))
    return batches, diagnostics, buffer


def get_on_time_indices(times, batches):
    """Return the indices of reports that were emitted before their step closed."""
    indices, previous_watermark = set(), -math.inf
    for _, watermark, reports in batches:
        indices |= {index for index in reports if times[index] > previous_watermark}
        previous_watermark = watermark if watermark < math.inf else -math.inf
    return indices


def test_step_closes_after_allowed_lateness():
    batches, _, _ = run_buffer(range(40))
    assert [batch[:2] for batch in batches[1:4]] == [(14, 10), (24, 20), (34, 30)]
    assert batches[2][2] == list(range(11, 21))


@given(st.lists(st.sampled_from([0, 1, 7, 29, 45, 119, 400, YEAR]), max_size=200))
def test_ordered_feed_drops_nothing_across_gaps(gaps):
    times = np.cumsum(gaps).tolist()
    batches, diagnostics, _ = run_buffer(times)
    assert get_on_time_indices(times, batches) == set(range(len(times)))
    assert not diagnostics.dropped


def test_event_time_advances_five_reports_after_gap():
    batches, _, _ = run_buffer([*range(100), *range(9000, 9100, 10)])
    assert next(count for count, watermark, _ in batches if watermark > 9000) == 105


@pytest.mark.parametrize("skew", [YEAR, -YEAR, 3600, -3600])
@pytest.mark.parametrize("fraction", [0.01, 0.3])
def test_skewed_minority_does_not_affect_other_reports(skew, fraction):
    is_skewed = np.random.default_rng(0).random(3000) < fraction
    is_skewed[:10] = is_skewed[-1] = False
    times = (np.arange(3000) + skew * is_skewed).tolist()
    batches, diagnostics, _ = run_buffer(times)
    assert get_on_time_indices(times, batches) == set(np.flatnonzero(~is_skewed))
    assert diagnostics.dropped == {CLOCK_SKEW_REASON: is_skewed.sum()}
    assert len(batches) > 290


@pytest.mark.parametrize("first_index", [0, 500])
@pytest.mark.parametrize("skew", [YEAR, -YEAR])
def test_recovers_from_burst_of_skewed_timestamps(first_index, skew):
    times = np.arange(2000)
    times[first_index : first_index + 100] += skew
    batches, _, _ = run_buffer(times.tolist())
    assert get_on_time_indices(times, batches) >= set(range(first_index + 100, 2000))
    assert batches[-2][1] == 1990


def test_fast_receiver_clock_does_not_keep_other_reports_late():
    times = np.arange(3000) + 60 * (np.random.default_rng(0).random(3000) < 0.3)
    times[100:110] = np.arange(160, 170)
    batches, _, _ = run_buffer(times.tolist())
    assert len(get_on_time_indices(times, batches) & set(range(300, 3000))) > 0.97 * 2700


def test_late_report_is_deferred_unless_within_allowed_lateness():
    times = [*range(60), 35, *range(60, 200)]
    batches, _, buffer = run_buffer(times, poll_interval=1000)
    assert [(watermark, 60 in reports) for _, watermark, reports in batches] == [
        (50, False),
        (math.inf, True),
    ]
    assert (buffer.late_count, run_buffer(times, allowed_lateness=30)[2].late_count) == (1, 0)


def test_stalled_clock_bounds_buffer_size(monkeypatch):
    monkeypatch.setattr(module, "_MAX_STALLED_REPORTS", 100)
    batches, diagnostics, _ = run_buffer([0] * 1000 + list(range(1, 100)))
    assert diagnostics.dropped.total() == pytest.approx(900, abs=6)
    assert batches[-2][1] == 90


@given(st.integers(0, 999), st.integers(2, 90))
def test_reports_are_emitted_once_or_dropped_for_any_poll_interval(seed, poll_interval):
    rng = np.random.default_rng(seed)
    skews = np.repeat(rng.choice([0, 0, 0, -15, 50, -100, 500, -YEAR], 300), rng.zipf(1.8, 300))
    times = (np.arange(len(skews[:400])) * 2 + skews[:400]).tolist()
    frequent_batches, diagnostics, _ = run_buffer(times)
    sparse_batches, sparse_diagnostics, _ = run_buffer(times, poll_interval=poll_interval)
    emitted = [index for _, _, reports in frequent_batches for index in reports]
    assert len(set(emitted)) == len(emitted) == len(times) - diagnostics.dropped.total()
    assert (get_on_time_indices(times, frequent_batches), diagnostics) == (
        get_on_time_indices(times, sparse_batches),
        sparse_diagnostics,
    )
