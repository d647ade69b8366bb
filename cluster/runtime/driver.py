"""The driver: loads the dataset onto a Ray cluster and runs a search or an ablation."""

import logging
import os
import platform
import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidetune.cluster.runtime.resources import Capacity, Node
from tidetune.cluster.runtime.session import open_fork_server, open_ray_session
from tidetune.cluster.scheduling.controller import Controller
from tidetune.cluster.scheduling.lease import Lease
from tidetune.cluster.scheduling.search_controller import SearchController
from tidetune.core.errors import SearchFailedError
from tidetune.core.observer import Observer
from tidetune.core.version import VERSION
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.datasets.reader import NO_DATASET, Dataset
from tidetune.storage.stores import Store
from tidetune.training.input_checks import (
    check_function,
    check_shard_stats,
    create_validated_task,
    wrap_task_errors,
)
from tidetune.training.run_context import RunContext
from tidetune.training.shard_cache import View, get_view

if TYPE_CHECKING:
    from tidetune.cluster.runtime.shard_actors import ShardPool
    from tidetune.cluster.scheduling.ablation_phases import Ablation

_RECORDED_PACKAGES = (
    "torch",
    "torchvision",
    "torch-geometric",
    "ray",
    "optuna",
    "numpy",
    "pyarrow",
)

_PROFILED_SAMPLE_COUNT = 3
_FORK_SAFE_MODULES = (
    "tidetune.storage.s3",
    "torch",
    "torch._dynamo",
    "torchvision",
    "torch_geometric",
    "sklearn",
    "lightning.pytorch",
)
"""Slow imports. The fork server preloads those that the driver needed for the task or the store."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterContext:
    """A Ray cluster whose shard actors have decoded the dataset."""

    config: SearchConfig
    dataset: Dataset
    pool: ShardPool
    capacity: Capacity
    nodes: dict[str, Node]
    """The nodes that fit a trial, by ID."""
    observer: Observer
    log_path: Path

    def check_store(self, store: Store) -> None:
        """Raise InputError unless the workers, which write their checkpoints, share `store`."""
        from tidetune.cluster.runtime.nodes import check_shared_store

        check_shared_store(store, self.nodes)

    def run_search(self, lease: Lease, store: Store) -> None:
        from tidetune.cluster.runtime.tune_backend import run_on_tune

        recorded, rng = lease.record.get_search(), random.Random(self.config.spec.seed)
        samples = (self.config.space.sample_feasible(rng) for _ in range(_PROFILED_SAMPLE_COUNT))
        context, capacity = self._plan_resources(
            lease, store, list(filter(None, (self.config.baseline, *samples)))
        )
        lease.record.write(
            data=self.dataset.uri if self.dataset.shards else None,
            fingerprint=context.fingerprint,
            memory_limit=context.memory_limit,
            versions=recorded.versions or _get_versions(),
            origin=recorded.origin | {"log": str(self.log_path)},
        )
        with (
            lease.defer_signals(),
            closing(SearchController(context, lease.record, self.observer)) as controller,
        ):
            run_on_tune(
                controller, context, self.pool, capacity, self.observer, lease.raise_if_stopped
            )

    def run_ablation(self, ablation: Ablation, lease: Lease, store: Store) -> None:
        from tidetune.cluster.runtime.tune_backend import run_on_tune

        context, capacity = self._plan_resources(lease, store, [ablation.plan.params])
        context = context.to_ablation_context(ablation.epochs)
        with lease.defer_signals():
            controller = Controller(
                ablation.iter_phases(lease.record, self.observer), self.observer
            )
            run_on_tune(
                controller, context, self.pool, capacity, self.observer, lease.raise_if_stopped
            )

    def _plan_resources(
        self, lease: Lease, store: Store, sample_params: Sequence[dict[str, Any]]
    ) -> tuple[RunContext, Capacity]:
        """Return the context and capacity, profiled with the hyperparameters in `sample_params`."""
        context = RunContext(self.config, self.dataset, store, uses_gpu=self.capacity.gpus > 0)
        capacity = self._pack_gpus(context, sample_params)
        # Reuse the recorded limit: it determines how streamed data is shuffled.
        limit = lease.record.get_search().memory_limit or capacity.get_trial_memory_limit(
            list(self.nodes.values())
        )
        return replace(context, memory_limit=limit), capacity

    def _pack_gpus(self, context: RunContext, sample_params: Sequence[dict[str, Any]]) -> Capacity:
        """Return the capacity with the GPU fraction chosen by profiling throughput."""
        from ray.exceptions import RayError

        from tidetune.cluster.runtime.gpu_packing import profile_trials_per_gpu

        max_count = self.capacity.get_max_trials_per_gpu(list(self.nodes.values()))
        if max_count == 1 or self.config.is_function:  # a function's steps cannot be profiled
            return self.capacity
        self.observer.stage("Measuring how many trials should share a GPU")
        try:
            count = profile_trials_per_gpu(context, self.pool, sample_params, max_count)
        except RayError:  # the trials will hit and report the same error
            log.info("GPU profiling failed", exc_info=True)
            count = 1
        self.observer.say(f"Trials per GPU: {count}. Set `resources.gpus` to override.")
        return replace(self.capacity, gpus=1 / count)


@contextmanager
def prepare_cluster(
    config: SearchConfig,
    dataset: Dataset,
    observer: Observer,
    initial_params: dict[str, Any] | None = None,
) -> Iterator[ClusterContext]:
    """Start Ray and decode every shard. Invalid input raises before anything is stored.

    Also computes the view for `initial_params`, which defaults to the baseline.
    """
    with ExitStack() as stack:
        if fork_server := stack.enter_context(open_fork_server()):
            fork_server.preload_modules(_list_worker_modules(config))
        observer.stage("Checking the model and the data")
        if config.is_function:
            check_function(config, dataset)
        else:
            task = create_validated_task(config, dataset)
            view = get_view(task, initial_params or config.get_baseline())
        observer.stage("Starting Ray")
        ray_log = stack.enter_context(open_ray_session(fork_server))
        from tidetune.cluster.runtime.nodes import get_autoscaler_nodes, get_live_nodes
        from tidetune.cluster.runtime.shard_actors import ShardPool

        capacity = Capacity.from_nodes(
            config.spec.resources, [*get_live_nodes().values(), *get_autoscaler_nodes()]
        )
        if config.spec.resources.gpus is None and not capacity.gpus:
            _report_undetected_gpu(observer)
        nodes = _wait_for_workers(capacity, observer)
        # A function decodes its own rows, so its pool has no actors.
        pool_dataset = NO_DATASET if config.is_function else dataset
        with closing(
            ShardPool(config.task, pool_dataset, capacity, nodes, config.spec.stall_timeout)
        ) as pool:
            if not config.is_function:
                limit = capacity.get_trial_memory_limit(list(nodes.values()))
                _decode_dataset(config, view, dataset, pool, limit, observer)
            yield ClusterContext(config, dataset, pool, capacity, nodes, observer, ray_log)


def _list_worker_modules(config: SearchConfig) -> list[str]:
    used_modules = [name for name in _FORK_SAFE_MODULES if name in sys.modules]
    return used_modules if config.is_function else ["tidetune.training.task_backend", *used_modules]


def _report_undetected_gpu(observer: Observer) -> None:
    """Ray detects no GPU if NVIDIA's management library fails, as after a driver upgrade."""
    if os.path.exists("/dev/nvidia0") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        observer.say(
            "This machine has an NVIDIA GPU, but Ray detects none, so trials use CPUs. "
            "Check `nvidia-smi`, or set `resources.gpus: 0`."
        )


def _wait_for_workers(capacity: Capacity, observer: Observer) -> dict[str, Node]:
    """Return the nodes that fit a trial, waiting for the autoscaler if there are none."""
    from ray.util import placement_group, remove_placement_group

    from tidetune.cluster.runtime.nodes import get_live_nodes
    from tidetune.cluster.runtime.tune_backend import WORKER_TIMEOUT_SECONDS

    def get_usable_nodes() -> dict[str, Node]:
        return {
            name: node for name, node in get_live_nodes().items() if capacity.count_node_slots(node)
        }

    if not get_usable_nodes():
        minutes = WORKER_TIMEOUT_SECONDS // 60
        observer.stage(f"Waiting up to {minutes} minutes for the autoscaler to add a node")
        demand = placement_group([capacity.get_resource_request()])
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        try:
            while not get_usable_nodes():
                if time.monotonic() > deadline:
                    raise SearchFailedError(f"No node after {minutes} minutes. See `ray status`.")
                time.sleep(1)
        finally:
            remove_placement_group(demand)
    return get_usable_nodes()


def _decode_dataset(
    config: SearchConfig,
    view: View,
    dataset: Dataset,
    pool: ShardPool,
    limit: float,
    observer: Observer,
) -> None:
    done: list[None] = []
    observer.stage(
        "Decoding the dataset, once for all trials", lambda: (len(done), len(dataset.shards))
    )
    with wrap_task_errors(config, dataset):
        stats = pool.get_stats(dataset.shards, view, lambda: done.append(None))
    check_shard_stats(dataset, stats, limit)
    if warning := next((entry.spill_error for entry in stats if entry.spill_error), None):
        observer.say(warning)


def _get_versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in _RECORDED_PACKAGES}
    return {"tidetune": VERSION, "python": platform.python_version(), **packages}
