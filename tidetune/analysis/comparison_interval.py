"""The paired bootstrap interval for the difference of two trials' test scores. No I/O."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tidetune.core.rows import SearchRow, TrialRow
from tidetune.tuning.significance import Difference

LEVEL = 0.95
_MIN_DEFINED_SHARE = 0.5
"""The share of resamples on which both scores must be defined."""


def deduplicate_searches(searches: Sequence[SearchRow]) -> list[SearchRow]:
    """Searches from different stores may share a name, so the start time is part of the key."""
    return list({(search.name, search.created_at): search for search in searches}.values())


def explain_data_mismatch(searches: Sequence[SearchRow]) -> str | None:
    """Return why `searches` are not known to have the same dataset, or None if they are."""
    if len(deduplicate_searches(searches)) == 1:
        return None
    if unknown := [search.name for search in searches if not search.fingerprint]:
        return f"The data may differ: no dataset is recorded for {', '.join(unknown)}."
    if len({search.fingerprint for search in searches}) == 1:
        return None
    fingerprints = (f"{search.name} has {search.fingerprint:.12}" for search in searches)
    return f"The data differ, by fingerprint: {'; '.join(fingerprints)}."


def compare_test_scores(
    first: tuple[SearchRow, TrialRow | None], second: tuple[SearchRow, TrialRow | None]
) -> dict[str, Any]:
    """Return the test score of `first` minus that of `second`, and its interval at `level`.

    The interval covers the sampling of test groups for these two checkpoints, not training seeds.
    `better` is "first" or "second" if it excludes zero. `reason` explains any missing value.
    """
    search, other_search = first[0], second[0]
    result: dict[str, Any] = {"metric": search.metric, "level": LEVEL}
    result |= dict.fromkeys(("difference", "low", "high", "groups", "better", "reason"))
    if reason := explain_data_mismatch([search, other_search]):
        return result | {"reason": reason}
    if (search.metric, search.direction) != (other_search.metric, other_search.direction):
        return result | {"reason": "The objectives differ."}
    tests = []
    for owner, trial in (first, second):
        if trial is None:
            return result | {"reason": f"{owner.name} has no completed trial."}
        if not trial.test or trial.test["metrics"].get(search.metric) is None:
            return result | {"reason": f"{owner.name}:{trial.number} has no test score."}
        tests.append(trial.test)
    result["difference"] = tests[0]["metrics"][search.metric] - tests[1]["metrics"][search.metric]
    for owner, test in zip((search, other_search), tests, strict=True):
        if search.metric not in test.get("resampled", {}):
            reason = f"{owner.name} was recorded without its scores on resampled test groups."
            return result | {"reason": reason}
    result |= _estimate_interval(tests, search.metric, result["difference"])
    if result["low"] is not None and (result["low"] > 0 or result["high"] < 0):
        is_first_better = (result["low"] > 0) == (search.direction == "max")
        result["better"] = "first" if is_first_better else "second"
    return result


def describe_test_difference(pair: dict[str, Any], first_label: str, second_label: str) -> str:
    """Return a result of `compare_test_scores` as sentences."""
    subject = f"Test {pair['metric']} of {first_label} minus {second_label}"
    if pair["difference"] is None:
        return f"No paired test difference for {first_label} and {second_label}. {pair['reason']}"
    if pair["low"] is None:
        return f"{subject}: {pair['difference']:+.4g}, with no interval. {pair['reason']}"
    better_label = {"first": first_label, "second": second_label}.get(pair["better"])
    conclusion = f"{better_label or 'Neither'} is clearly better on this test split."
    return (
        f"{subject}: {pair['difference']:+.4g} ({pair['level']:.0%} interval {pair['low']:+.4g} "
        f"to {pair['high']:+.4g}, paired on {pair['groups']:,} test groups). {conclusion}"
    )


def _estimate_interval(tests: list[dict[str, Any]], metric: str, mean: float) -> dict[str, Any]:
    first, second = (np.array(test["resampled"][metric], dtype=float) for test in tests)
    if tests[0]["groups"] != tests[1]["groups"] or len(first) != len(second):
        return {"reason": "The two were scored on different resamples of the test groups."}
    group_count, differences = tests[0]["groups"]["count"], first - second
    differences, half_width = differences[np.isfinite(differences)], math.inf
    if group_count > 1 and len(differences) > _MIN_DEFINED_SHARE * len(first):
        variance = differences.var(ddof=1) * group_count / (group_count - 1)
        # Both checkpoints are fixed, so seeds add no variance, and their count has no effect.
        difference = Difference(mean, 2, group_count, seed_variance=0.0, group_variance=variance)
        half_width = difference.get_half_width((1 - LEVEL) / 2)
    if math.isinf(half_width):
        return {"groups": group_count, "reason": f"There are too few test groups ({group_count})."}
    return {"groups": group_count, "low": mean - half_width, "high": mean + half_width}
