"""Lists, mappings and equal values as choices, branches, priors and spaces given in Python."""

import json
import pickle
import random
import re

import jsonschema
import numpy as np
import pytest
from optuna import distributions
from ray import tune

from tests.search_spaces.test_sampling import sample_trials
from tidetune.api.config_loader import _load_document
from tidetune.search_spaces.config import resolve_config
from tidetune.search_spaces.distributions import Choice, Range
from tidetune.search_spaces.document import Document
from tidetune.search_spaces.errors import SearchFileError
from tidetune.search_spaces.hyperparameters import HyperparameterSpec, TaskSpec
from tidetune.search_spaces.json_schema import build_json_schema
from tidetune.search_spaces.widening import find_narrowed_names
from tidetune.tuning.sampler import Sampler

TASK_SPEC = TaskSpec(
    {
        "x": HyperparameterSpec(None),
        "hidden": HyperparameterSpec((8,), min=1),
        "count": HyperparameterSpec("all", choices=["all", 1, 1.0]),
        "depth": HyperparameterSpec(3, nullable=True),
        "lr": HyperparameterSpec(1.0),
        "optimizer": HyperparameterSpec("adam"),
    },
    [],
    {"f": "max"},
    1,
)
BRANCHED = {
    "optimizer": ["adam", "sgd", "lion"],
    "lr": [
        {"log": [1e-5, 1e-3], "when": "optimizer == 'adam'", "prior": 3e-4},
        {"choice": [0.1, 0.5], "when": "optimizer != 'lion'"},
        {"float": [2, 3]},
    ],
}
VALUES = [1, 1.0, True, "1", None, [1], [1.0], [], {"size": 1, "a": [True]}]


def parse_config(space, **keys):
    document = _load_document({"model": "m", "space": space, **keys})
    return resolve_config(document, TASK_SPEC, source=None, origin={})


def list_values(name, space, **keys):
    return [json.dumps(params[name]) for params in parse_config(space, **keys).space.iter_grid()]


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_each_choice_is_sampled_once_with_its_type(sampler):
    config = parse_config({"x": VALUES}, sampler=sampler, baseline={"x": 1}, start_from={"x": 1.0})
    actual = [json.dumps(row.params["x"]) for row in sample_trials(config, 99)]
    assert actual[:2] == ["1", "1.0"]
    assert sorted(actual) == sorted(map(json.dumps, VALUES))
    assert sampler != "grid" or config.trials == len(VALUES)


def test_choice_is_hashable_and_type_exact():
    choice = Choice(tuple(VALUES))
    assert [choice.get_index(value) for value in VALUES] == list(range(len(VALUES)))
    assert len({choice, Choice(tuple(VALUES)), Choice((1,)), Choice((True,))}) == 3


def test_params_are_copies_in_declared_key_order():
    space = parse_config({"x": {"value": {"size": [1], "a": 2}}}).space
    for params in (space.sample_feasible(random.Random(0)), next(space.iter_grid())):
        params["x"]["size"].append(2)
        params["hidden"].append(2)
    restored = space.restore_params({"x": {"a": 2, "size": [1]}})
    assert json.dumps([restored["x"], restored["hidden"]]) == '[{"size": [1], "a": 2}, [8]]'


@pytest.mark.parametrize(
    ("name", "entry", "constraint", "expected"),
    [
        ("count", ["ALL", 1.0, 1], "true", ['"all"', "1.0", "1"]),
        ("x", [1, 1.0, True], "x is not 1.0", ["1", "true"]),
        ("depth", [None, 2, 9], "depth is null or depth > 2", ["null", "9"]),
        ("hidden", [[4], [4, 2], [4, 3]], "hidden[1] > 2", ["[4, 3]"]),
        ("hidden", [[4], [4, 2], [4, 3]], "len(hidden) > 1 and sum(hidden) < 7", ["[4, 2]"]),
        ("x", [{"k": "a"}, {"k": "b"}], "x['k'] == 'b' or x == {'k': 'c'}", ['{"k": "b"}']),
        ("x", {"int": [1, 3], "log": True}, "true", ["1", "2", "3"]),
        ("x", {"int": [8, 40], "log": True, "step": 2}, "true", ["8", "16", "32"]),
    ],
)
def test_grid_values(name, entry, constraint, expected):
    assert list_values(name, {name: entry}, constraints=constraint) == expected


def test_log_integers_are_log_uniform():
    space, rng = parse_config({"x": {"int": [1, 1024], "log": True}}).space, random.Random(0)
    values = [space.sample_unconstrained(rng)["x"] for _ in range(1000)]
    assert set(map(type, values)) == {int}
    assert 15 < np.median(values) < 35


def test_integer_range_does_not_repeat_float_baseline():
    rows = sample_trials(parse_config({"lr": {"int": [1, 3]}}, start_from={"lr": 2}), 9)
    assert [row.params["lr"] for row in rows] == [1, 2, 3]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_each_branch_samples_its_own_range(sampler):
    start_from = {"lr": 0.5}
    config = parse_config(BRANCHED, sampler=sampler, start_from=start_from)
    rows = sample_trials(config, 20)
    bounds = {"adam": (1e-5, 1e-3), "sgd": (0.1, 0.5), "lion": (2, 3)}
    assert {row.params["optimizer"] for row in rows[1:]} == bounds.keys()
    space = pickle.loads(pickle.dumps(config.space))
    for params in (row.params for row in rows[1:]):
        low, high = bounds[params["optimizer"]]
        assert low <= params["lr"] <= high
        active = [d for _, d, c in space.iter_distributions() if c and c.is_satisfied(params)]
        assert active == [space.find_active("lr", params)]
    assert Sampler(config, rows[:15]).sample_params(15) == rows[15].params
    assert space.get_sampled_params(rows[1].params | {"optimizer": "adam"}) is None


def test_priors_and_warm_start_are_parsed_and_in_schema():
    space = BRANCHED | {"x": {"choice": [1, 1.0], "prior": 1.0}, "hidden": [[1], [2, 3]]}
    space["depth"] = {"int": [2, 64], "log": True, "prior": 8}
    config = parse_config(space, warm_start="earlier")
    priors = [(name, entry.prior) for name, entry, _ in config.space.iter_distributions()]
    assert [entry for entry in priors if entry[1]] == [("depth", 8), ("x", 1), ("lr", 3e-4)]
    assert config.spec.warm_start == ["earlier"]
    content = {"model": "m", "space": space, "warm_start": "earlier"}
    jsonschema.validate(content, build_json_schema({"m": TASK_SPEC}))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (distributions.FloatDistribution(1e-4, 1, log=True), Range(1e-4, 1.0, None, True)),
        (distributions.FloatDistribution(0, 1, step=0.25), Range(0.0, 1.0, 0.25)),
        (distributions.IntDistribution(2, 64, log=True), Range(2, 64, 1, True)),
        (distributions.IntDistribution(2, 8, step=3), Range(2, 8, 3)),
        (distributions.CategoricalDistribution([None, "a", 1.0]), Choice((None, "a", 1.0))),
        (tune.uniform(0, 1), Range(0.0, 1.0, None)),
        (tune.quniform(0, 1, 0.5), Range(0.0, 1.0, 0.5)),
        (tune.loguniform(1e-4, 1), Range(1e-4, 1.0, None, True)),
        (tune.lograndint(1, 9), Range(1, 8, 1, True)),
        (tune.choice([(1, 2), np.array([3]), np.float32(0.5)]), Choice(([1, 2], [3], 0.5))),
        (np.arange(2), Choice((0, 1))),
    ],
)
def test_python_objects_are_converted_to_json(entry, expected):
    recorded = json.loads(json.dumps(parse_config({"x": entry}).spec.space))
    content = {"model": "m", "space": recorded}
    config = resolve_config(Document("record", content), TASK_SPEC, source=None, origin={})
    assert repr(config.space.find_active("x", {})) == repr(expected)


@pytest.mark.parametrize(
    "domain", [tune.randint(1, 4), tune.qrandint(1, 4, 1), tune.qrandint(1, 9, 3)]
)
def test_converted_integers_are_those_that_ray_samples(domain):
    expected = sorted(set(map(int, domain.sample(size=200, random_state=0))))
    assert list_values("x", {"x": domain}) == list(map(str, expected))


def test_grid_search_is_converted_for_a_grid():
    assert list_values("x", {"x": tune.grid_search([1, 2])}, sampler="grid") == ["1", "2"]


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        ({"x": [[1], [1]]}, {}, "listed twice"),
        ({"x": [[[[[[1]]]]]]}, {}, "at most 4 levels"),
        ({"x": [[0] * 257]}, {}, "at most 256 items"),
        ({"x": [[float("nan")]]}, {}, "x[0][0]: cannot take nan"),
        ({"x": [{0: 1}]}, {}, "the key 0 is invalid"),
        ({"x": ["\0"]}, {}, "NUL"),
        ({"x": [dict]}, {}, "<class 'dict'> cannot be recorded"),
        ({"x": (0, 1)}, {}, "a tuple is ambiguous"),
        ({"x": {"size": 1}}, {}, "{value: {...}}"),
        ({"hidden": [8, 4]}, {}, "{value: [128, 64]}"),
        ({"hidden": [[8, 0]]}, {}, "at least 1"),
        ({"lr": [None, 1]}, {}, "cannot take None"),
        ({"x": [1, 1.0]}, {"constraints": "x == 1"}, "`x is 1.0`"),
        ({"x": [1, None]}, {"constraints": "x > 0"}, "`x is null` first"),
        ({"x": [1, 2]}, {"start_from": {"x": True}}, "x = True is outside"),
        (BRANCHED, {"start_from": {"optimizer": "adam", "lr": 0.5}}, "lr = 0.5 is outside"),
        ({"lr": BRANCHED["lr"][::-1]}, {}, "lr[0]: only the last branch"),
        ({"lr": [{"value": 1, "when": "lr > 1"}, 2]}, {}, "lr[0].when: the conditions are circ"),
        ({"x": {"int": [1, 4], "prior": 5}}, {}, "x.prior: 5 is outside the range"),
        ({"x": {"choice": [1, 4], "prior": True}}, {}, "not among the values"),
        ({}, {"warm_start": list(range(21))}, "at most 20"),
        ({}, {"warm_start": "../a"}, "letters, digits"),
        ({}, {"warm_start": "a", "name": "a"}, "is this search"),
        ({"x": tune.randn()}, {}, "space.x: tune.randn cannot"),
        ({"x": tune.qloguniform(1, 9, 1)}, {}, "tune.qloguniform cannot"),
        ({"x": tune.sample_from(lambda: 1)}, {}, "tune.sample_from cannot"),
        ({"x": tune.grid_search([1])}, {}, "needs `sampler: grid`"),
        ({"x": {"a": tune.uniform(0, 1)}}, {}, "space.x.a: a distribution must be a whole"),
    ],
)
def test_invalid_space_names_cause(space, keys, message):
    with pytest.raises(SearchFileError, match=re.escape(message)):
        parse_config(space, **keys)


@pytest.mark.parametrize(
    ("old", "new", "is_widened"),
    [
        ({"x": [1, 2]}, {"x": [2, 1, [3]]}, True),
        ({"x": [1, 2]}, {"x": [1.0, 2]}, False),
        ({"x": [1, 2]}, {"x": {"int": [0, 5]}}, True),
        ({"x": {"int": [2, 8], "step": 2}}, {"x": {"int": [0, 10], "step": 2}}, True),
        ({"x": {"int": [2, 8], "step": 2}}, {"x": {"int": [2, 14], "step": 3}}, False),
        ({"x": {"float": [1, 2]}}, {"x": {"log": [1, 9], "prior": 2}}, True),
        ({"x": {"float": [1, 2]}}, {"x": {"float": [1.5, 9]}}, False),
        ({"x": {"float": [1, 2]}}, {"x": {"float": [0, 9], "step": 1}}, False),
        ({}, {"depth": [3, 4]}, True),
        ({}, {"depth": [4, 5]}, False),
        ({"depth": [3, 4]}, {}, False),
        ({"x": [1, 2]}, {"x": {"choice": [1, 2], "when": "lr > 0"}}, False),
        ({}, {"optimizer": ["adam", "b"], "x": {"value": 1, "when": "optimizer == 'b'"}}, True),
        ({}, {"x": {"value": 1, "when": "optimizer == 'adam'"}}, False),
    ],
)
def test_only_supersets_widen(old, new, is_widened):
    old, new = parse_config(old).space, parse_config(new).space
    recorded = [old.sample_feasible(random.Random(0))]
    assert (not find_narrowed_names(old, new, recorded)) == is_widened
