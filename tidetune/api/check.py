"""Preview a search's samples, dry-run its task and estimate its cost, without running it."""

import random
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

from tidetune.api.datasets import get_generated_dataset_uri
from tidetune.core.observer import Observer
from tidetune.core.registry import BUILTIN_TASKS, get_generator_defaults, import_builtin_module
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.space import MAX_GRID, Params, get_params_key
from tidetune.storage.datasets.plain_parquet import open_or_import_dataset
from tidetune.storage.datasets.reader import NO_DATASET, Dataset, MissingManifestError, open_dataset
from tidetune.storage.stores import Store, open_store
from tidetune.training.run_context import RunContext

_PROFILED_SAMPLE_COUNT = 3


def _sample_params(config: SearchConfig, count: int) -> list[Params]:
    """Draw `count` random samples, with repeats only after a finite space is exhausted."""
    space, rng = config.space, random.Random(config.spec.seed)
    if space.combination_count <= min(MAX_GRID, 10 * count):
        grid = list(space.iter_grid())
        rng.shuffle(grid)
        return [grid[index % len(grid)] for index in range(count)]
    samples: list[Params] = []
    seen: set[frozenset] = set()
    while len(samples) < count and (params := space.sample_feasible(rng, seen)):
        samples.append(params)
        seen.add(get_params_key(params))
    return [samples[index % len(samples)] for index in range(count if samples else 0)]


def preview_search(config: SearchConfig, sample_count: int) -> dict[str, Any]:
    is_enumerable = config.space.combination_count <= MAX_GRID
    return {
        "name": config.name,
        "model": config.spec.model,
        "objective": config.spec.objective,
        "trials": config.trials,
        "epochs": config.epochs,
        "searched": config.searched_names,
        "screened": config.spec.screen.candidates if config.spec.screen else 0,
        "points": sum(1 for _ in config.space.iter_grid()) if is_enumerable else None,
        "baseline": config.baseline,
        "samples": _sample_params(config, sample_count),
    }


def check_search(
    config: SearchConfig, store: Store, observer: Observer, estimate: bool
) -> dict[str, Any]:
    """Return whether there was a `dry_run`, and any `estimate`. Write nothing to `store`."""
    samples = _sample_params(config, _PROFILED_SAMPLE_COUNT)
    with TemporaryDirectory() as temp_directory:
        dataset, scale = _open_existing_dataset(config, store, temp_directory), 1.0
        if config.is_function:
            return _check_function(
                RunContext(config, dataset or NO_DATASET, store), samples, observer, estimate
            )
        is_generated = dataset is None
        if dataset is None:
            model, spec = BUILTIN_TASKS[config.spec.model], config.spec
            options = get_generator_defaults(spec.model) | spec.generate
            size = min(options[model.size_option], model.estimate_size)
            scale = options[model.size_option] / size if size > 0 else 1
            if scale > 1 and not estimate:
                return {"dry_run": False}
            observer.stage("Generating a small dataset")
            generate_dataset = import_builtin_module(spec.model, "generate").generate_dataset
            dataset = generate_dataset(temp_directory, **options | {model.size_option: size})
        # A reduced dataset can be unscorable when the search's own dataset is not.
        result: dict[str, Any] = {"dry_run": scale == 1}
        if result["dry_run"]:
            observer.stage("Running one training step and one scoring")
            from tidetune.training.local_runner import dry_run_task

            dry_run_task(config, dataset, samples)
        if estimate:
            observer.stage("Timing a few training steps (--no-estimate skips this)")
            from tidetune.api.estimate import estimate_search_cost

            cost = result["estimate"] = estimate_search_cost(config, dataset, samples, scale)
            if is_generated:
                cost["stored_bytes"] += round(scale * sum(shard.size for shard in dataset.shards))
        return result


def _check_function(
    context: RunContext, samples: list[Params], observer: Observer, estimate: bool
) -> dict[str, Any]:
    from tidetune.api.function_runs import DRY_RUN_TIMEOUT_SECONDS, dry_run_function

    observer.stage(
        f"Running the function to its first report, for up to {DRY_RUN_TIMEOUT_SECONDS} s"
    )
    seconds = dry_run_function(context, samples)
    result: dict[str, Any] = {"dry_run": seconds is not None, "function": True}
    if estimate and seconds is not None:
        from tidetune.api.duration_estimate import estimate_function_cost

        result["estimate"] = estimate_function_cost(context.config, seconds)
    return result


def _open_existing_dataset(
    config: SearchConfig, store: Store, temp_directory: str
) -> Dataset | None:
    """Return None if the search would first generate its dataset, or has none."""
    if config.spec.data:
        return open_or_import_dataset(config.spec.data, open_store(temp_directory))
    if config.is_function:
        return None
    with suppress(MissingManifestError):
        return open_dataset(get_generated_dataset_uri(config.spec, store))
    return None
