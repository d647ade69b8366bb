"""Runs a training function's search in this process, without Ray."""

from tests.runners import run_recorded_config
from tidetune.api.config_loader import load_config, load_recorded_config
from tidetune.api.datasets import prepare_dataset
from tidetune.core.observer import Observer
from tidetune.storage.record.repository import RecordRepository


def build_function_config(function, **overrides):
    base = {"name": "toy", "model": function, "objective": {"error": "min"}, "sampler": "random"}
    options = {"space": {"x": {"float": [0, 4]}}, "budget": {"trials": 4}, "confirm": False}
    return base | options | overrides


def search_source(source, store, db=None, overrides=(), **options):
    records = RecordRepository(store, db)
    config = load_config(source, records, overrides=overrides)
    records.create(config.to_row(records.store.uri))
    return _run_config(config, records, **options)


def search_function(function, store, intercept=lambda _, result: result, **overrides):
    return search_source(build_function_config(function, **overrides), store, intercept=intercept)


def resume_function(function, store, trials=None, name="toy"):
    records = RecordRepository(store)
    config = load_recorded_config(records.open(name).get_search(), trials, model=function)
    return _run_config(config, records)


def _run_config(config, records, **options):
    dataset = prepare_dataset(config.spec, records.store, Observer())
    return run_recorded_config(config, dataset, records, **options)
