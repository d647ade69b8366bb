"""Generate a MAFT dataset, synthetic or from real ship images, recordings and AIS logs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from joblib import Parallel, cpu_count, delayed, parallel_config

from tidetune.core.errors import InputError
from tidetune.maritime.maft.data.classes import CLASSES, SHIP_TYPES
from tidetune.maritime.maft.data.images import check_image_size
from tidetune.maritime.maft.data.splits import SPLITS
from tidetune.maritime.maft.generator.composition import compose_groups
from tidetune.maritime.maft.generator.plans import GroupPlan, plan_groups
from tidetune.maritime.maft.generator.sources import read_sources
from tidetune.maritime.maft.generator.tracks import AIS_FEATURES, has_history
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.datasets.writer import write_dataset

GENERATOR_VERSION = 3
"""Increment when the same arguments would produce different rows: it is part of the cache key."""

MIN_GROUPS = len(SPLITS) * len(SHIP_TYPES)
GROUPS_PER_JOB = 4
JOBS_PER_WORKER = 16
MIN_GROUPS_PER_WORKER = 64
IDLE_WORKER_TIMEOUT_SECONDS = 10


def generate_dataset(
    out: str | Path,
    *,
    groups: int = 4000,
    image_size: int = 224,
    seed: int = 0,
    ships: str | Path | None = None,
    audio: str | Path | None = None,
    ais: Sequence[str | Path] = (),
    timezone: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
    workers: int | None = None,
) -> Dataset:
    """Write `groups` scenes of four rows each to `out`, a directory or an s3:// URI.

    `ships` is a Pascal VOC directory, `audio` has one subdirectory of recordings per ship type, and
    `ais` lists log files. Omitted sources are synthesized. `on_progress` receives the completed and
    total group counts. The output is independent of `workers`, which defaults to the CPU count.
    """
    _validate_arguments(groups, image_size, seed)
    split_seed, plan_seed = np.random.SeedSequence(seed).spawn(2)
    sources = read_sources(
        Path(ships) if ships else None,
        Path(audio) if audio else None,
        [Path(log) for log in ais],
        {"timezone": timezone, "columns": columns, "date_order": date_order},
        np.random.default_rng(split_seed),
    )
    info: dict[str, Any] = {
        "classes": list(CLASSES),
        "ais_features": list(AIS_FEATURES),
        "image_size": image_size,
        "complete": True,
        "generator": {"version": GENERATOR_VERSION, "groups": groups, "seed": seed},
        "notes": sources.notes,
    }
    plans = _count_short_tracks(plan_groups(groups, sources, plan_seed), sources.notes)
    workers = workers or min(cpu_count(), math.ceil(groups / MIN_GROUPS_PER_WORKER))

    def iter_tables() -> Iterator[tuple[str, pa.Table]]:
        for completed_count, group in enumerate(
            _compose_in_parallel(plans, image_size, workers), start=1
        ):
            yield group
            if on_progress:
                on_progress(completed_count, groups)

    return write_dataset(out, "maft", iter_tables(), info, overwrite=overwrite)


def _validate_arguments(groups: int, image_size: int, seed: int) -> None:
    if groups < MIN_GROUPS:
        raise InputError(
            f"{groups} groups are too few to put every ship type in every split. "
            f"Set groups to at least {MIN_GROUPS}."
        )
    check_image_size(image_size)
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")


def _count_short_tracks(plans: Iterable[GroupPlan], notes: list[str]) -> Iterator[GroupPlan]:
    short_count = 0
    for plan in plans:
        short_count += plan.track is not None and not has_history(plan.track)
        yield plan
    if short_count:
        notes.append(
            f"In {short_count:,} groups the vessel had too few recent reports for a track, "
            "so its last report is real and its history is simulated."
        )


def _compose_in_parallel(
    plans: Iterable[GroupPlan], image_size: int, workers: int
) -> Iterator[tuple[str, pa.Table]]:
    # Submit jobs in batches for backpressure: joblib would buffer all results for a slow store.
    job_batches = batched(
        batched(plans, GROUPS_PER_JOB, strict=False), workers * JOBS_PER_WORKER, strict=False
    )
    with parallel_config("loky", idle_worker_timeout=IDLE_WORKER_TIMEOUT_SECONDS):
        parallel = Parallel(workers, batch_size=1, max_nbytes=None)
    with parallel:
        for jobs in job_batches:
            for job_result in parallel(delayed(compose_groups)(job, image_size) for job in jobs):
                yield from job_result
