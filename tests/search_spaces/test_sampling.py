"""Property tests of random search spaces against an independent reference implementation."""

import itertools
import random

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tidetune.core.rows import TrialRow
from tidetune.search_spaces.config import resolve_config
from tidetune.search_spaces.document import Document
from tidetune.search_spaces.errors import SearchFileError
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec
from tidetune.tuning.sampler import Sampler

DEFAULTS = {"a": 4, "b": 2, "c": 0.5, "d": "x"}
RULE = "a % b == 0"
TASK_SPEC = TaskSpec(
    {n: HyperparameterSpec(value) for n, value in DEFAULTS.items()}, [RULE], {"f": "max"}, 1
)


def build_bounds_strategy(numbers):
    return st.lists(numbers, min_size=2, max_size=2).map(sorted)


INTEGERS = st.integers(1, 9)
CHOICES = st.lists(INTEGERS, min_size=1, max_size=4, unique=True).map(
    lambda values: {"choice": values}
)
INTS = CHOICES | st.fixed_dictionaries(
    {"int": build_bounds_strategy(INTEGERS)}, optional={"step": st.integers(1, 3)}
)
FLOATS = st.one_of(
    st.fixed_dictionaries({"log": build_bounds_strategy(st.floats(1e-6, 10))}),
    st.fixed_dictionaries(
        {"float": build_bounds_strategy(st.integers(-20, 20).map(lambda n: n / 10))},
        optional={"step": st.sampled_from([0.1, 0.25, 1])},
    ),
)


def add_conditions(entries, *conditions):
    when = st.fixed_dictionaries({}, optional={"when": st.sampled_from(conditions)})
    return st.builds(dict.__or__, entries, when)


def build_spec_strategy(**extra):
    space = {
        "a": add_conditions(
            INTS | st.fixed_dictionaries({"log": build_bounds_strategy(INTEGERS)}),
            "d == 'y'",
            "b > 1",
        ),
        "b": add_conditions(INTS, "d in ['x', 'z']"),
        "d": st.just({"choice": ["x", "y", "z"]}),
    }
    rules = st.sampled_from(["a + b < 12", "a >= b or d == 'x'", "not c > 1.5", "max(a, b) != 3"])
    return st.fixed_dictionaries(
        {
            "model": st.just("m"),
            "space": st.fixed_dictionaries(space | extra),
            "constraints": st.lists(rules, max_size=2),
            "seed": st.integers(0, 99),
        }
    )


def parse_config(content):
    try:
        return resolve_config(Document("test", content), TASK_SPEC, source=None, origin={})
    except SearchFileError as error:
        assert "unsatisfiable" in str(error)
        return None


def is_feasible(content, params):
    for name, entry in content["space"].items():
        value = params[name]
        if "when" in entry and not eval(entry["when"], {}, dict(params)):
            in_range = value == DEFAULTS[name]
        elif "choice" in entry:
            in_range = value in entry["choice"]
        else:
            low, high = entry.get("int") or entry.get("float") or entry["log"]
            steps = (value - low) / entry["step"] if "step" in entry else 0
            in_range = low <= value <= high and abs(steps - round(steps)) < 1e-9
        if not in_range or type(value) is not type(DEFAULTS[name]):
            return False
    return all(eval(rule, {}, dict(params)) for rule in [RULE, *content["constraints"]])


def sample_trials(config, count):
    trial_sampler, rng, rows = Sampler(config), random.Random(0), []
    while len(rows) < count and (params := trial_sampler.sample_params(len(rows))):
        rows.append(TrialRow(len(rows), params, 0, "completed", metrics={"f": rng.random()}))
        trial_sampler.on_trial_complete(rows[-1])
    return rows


@settings(max_examples=40)
@given(
    build_spec_strategy(c=add_conditions(FLOATS, "a > 2")), st.sampled_from(["gp", "tpe", "random"])
)
def test_samples_are_unique_and_feasible(content, sampler):
    config = parse_config(content | {"sampler": sampler})
    assume(config)
    samples = [row.params for row in sample_trials(config, 14)]
    assert samples[0] == DEFAULTS
    assert all(is_feasible(content, params) for params in samples[1:])
    assert len({tuple(params.values()) for params in samples}) == len(samples)


@settings(max_examples=25)
@given(build_spec_strategy(), st.sampled_from(["gp", "tpe", "random", "grid"]))
def test_finite_space_is_exhausted_without_duplicates(content, sampler):
    all_values = itertools.product(range(1, 10), range(1, 10), [0.5], "xyz")
    expected = {v for v in all_values if is_feasible(content, dict(zip(DEFAULTS, v, strict=True)))}
    assume(sampler in ("random", "grid") or len(expected) < 15)
    config = parse_config(content | {"sampler": sampler})
    assert (config is None) == (not expected)
    if config:
        actual = [tuple(row.params.values()) for row in sample_trials(config, 999)]
        assert sorted(actual) == sorted(expected | {tuple(DEFAULTS.values())})
        assert sampler != "grid" or config.trials == len(actual)


@settings(max_examples=10)
@given(build_spec_strategy(c=FLOATS), st.integers(1, 13))
def test_restored_sampler_continues_sequence(content, resume_index):
    config = parse_config(content)
    assume(config)
    rows = sample_trials(config, 14)
    assume(len(rows) > resume_index)
    reloaded = parse_config(config.spec.model_dump(mode="json"))
    assert (
        Sampler(reloaded, rows[:resume_index]).sample_params(resume_index)
        == rows[resume_index].params
    )


def test_initial_params_run_first_with_missing_values_filled():
    space = {"a": [2, 4, 8], "c": {"float": [1, 2]}}
    config = parse_config({"model": "m", "space": space, "start_from": [{"a": 8}, {"c": 1.5}]})
    first, second = (row.params for row in sample_trials(config, 3)[1:])
    assert (first["a"], second["a"], second["c"]) == (8, 4, 1.5)
    assert 1 <= first["c"] <= 2


def test_truncated_study_retains_best_trial(monkeypatch):
    for name, value in {"_COMPACT_INTERVAL": 5, "_LATEST_RETAINED": 6, "_BEST_RETAINED": 2}.items():
        monkeypatch.setattr(f"tidetune.tuning.sampler.{name}", value)
    config = parse_config({"model": "m", "space": {"c": {"float": [0, 1]}}, "sampler": "tpe"})
    rows = sample_trials(config, 41)
    rebuilt = Sampler(config, rows[:40])
    assert rebuilt.sample_params(40) == rows[40].params
    assert len(rebuilt.study.trials) <= 10
    assert rebuilt.study.best_value == max(row.metrics["f"] for row in rows[:40])
