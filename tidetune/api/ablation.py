"""Run the papers' ablation studies on the best trial of a search."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tidetune.analysis.ablation_results import aggregate_ablations
from tidetune.api.config_loader import load_recorded_config
from tidetune.api.datasets import open_recorded_dataset
from tidetune.api.search import store_report
from tidetune.cluster.runtime.driver import prepare_cluster
from tidetune.cluster.scheduling.ablation_phases import Ablation
from tidetune.cluster.scheduling.lease import acquire_ablation_lease
from tidetune.core.ablation import WINNER
from tidetune.core.errors import InputError, SearchFailedError
from tidetune.core.observer import Observer
from tidetune.core.registry import BUILTIN_TASKS, import_builtin_module
from tidetune.core.rows import SearchRow
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.errors import format_suggestion
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.record.reader import Record
from tidetune.storage.record.repository import RecordRepository


def ablate(
    name: str,
    *,
    seeds: int = 3,
    only: str | Sequence[str] = (),
    epochs: int | None = None,
    data: str | Path | None = None,
    store: str | Path | None = None,
    db: str | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Run the variants missing from the record and return all ablation tables for `epochs`.

    `only` selects groups or variants. `epochs` defaults to that of the search. `data` is the new
    location of a relocated dataset.
    """
    observer = observer or Observer()
    repository = RecordRepository(store, db).with_search_store(name)
    repository.wait_until_released(name, observer.say)
    record = repository.open(name)
    row = record.get_search()
    _validate_ablation(row, seeds, epochs)
    config = load_recorded_config(row, data=data)
    dataset = open_recorded_dataset(row, config.spec, repository.store, observer)
    ablation = build_ablation(record, config, dataset, seeds, only, epochs)
    if ablation.get_missing_runs(record) or ablation.get_missing_cost_run(record):
        with (
            acquire_ablation_lease(repository, name) as lease,
            prepare_cluster(config, dataset, observer, ablation.plan.params) as context,
        ):
            context.run_ablation(ablation, lease, repository.store)
    store_report(repository, name, observer)
    entries = aggregate_ablations(repository.open(name), ablation.trial)
    (result,) = (entry for entry in entries if entry["epochs"] == ablation.epochs)
    if all(run["error"] for run in result["runs"]):
        raise SearchFailedError(f"No run succeeded. First error: {result['runs'][0]['error']}")
    return result


def build_ablation(
    record: Record,
    config: SearchConfig,
    dataset: Dataset,
    seeds: int,
    only: str | Sequence[str] = (),
    epochs: int | None = None,
) -> Ablation:
    number = record.get_search().best
    winner = None if number is None else record.get_trial(number)
    assert winner is not None
    params = config.space.defaults | winner.params
    plan = import_builtin_module(config.spec.model, "ablations").build_plan(params, dataset.info)
    selections, variants = plan.get_selections(), {WINNER}
    for selection in [only] if isinstance(only, str) else only or selections:
        if selection not in selections:
            hint = format_suggestion(selection, selections)
            raise InputError(f"{config.name} has no group or variant named {selection!r}. {hint}")
        variants |= selections[selection]
    return Ablation(plan, winner.number, epochs or config.epochs, variants, seeds, config.spec.seed)


def _validate_ablation(row: SearchRow, seeds: int, epochs: int | None) -> None:
    for option, count in (("seeds", seeds), ("epochs", epochs)):
        if count is not None and not 1 <= count <= 100_000:
            raise InputError(f"--{option} cannot be {count}. Pass an integer from 1 to 100,000.")
    if row.model not in BUILTIN_TASKS:
        raise InputError(
            f"`ablate` supports only {' and '.join(BUILTIN_TASKS)}, and {row.name} searched "
            f"{row.model}. To sweep a custom task's hyperparameters, search with `sampler: grid`."
        )
    if row.state != "succeeded":
        raise InputError(
            f"The search {row.name} has no winner to ablate, since its state is {row.state}. "
            f"Finish it with `tidetune resume {row.name}`."
        )
