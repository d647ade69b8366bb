"""Node discovery and storage access checks on the connected Ray cluster."""

import uuid
from collections.abc import Iterable, Sequence

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tidetune.cluster.runtime.ray_internals import get_node_group_configs
from tidetune.cluster.runtime.resources import Node
from tidetune.core.errors import InputError, StorageError
from tidetune.storage.stores import SHARED_STORE_HINT, Store, check_writable, open_store

_CHECK_TIMEOUT_SECONDS = 120


def get_live_nodes() -> dict[str, Node]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def get_autoscaler_nodes() -> list[Node]:
    """Return the resources of each node type that the autoscaler may add."""
    groups = get_node_group_configs()
    # A cluster without an autoscaler lists each of its nodes as a group, named after the node.
    fixed = {f"node_{node['NodeID']}" for node in ray.nodes()}
    return [
        dict(group.resources) for group in groups if group.max_count and group.name not in fixed
    ]


def create_node_affinity(node_id: str) -> NodeAffinitySchedulingStrategy:
    """Soft affinity: schedule on `node_id` while it is alive, otherwise on any node."""
    return NodeAffinitySchedulingStrategy(node_id, soft=True)


def check_shared_store(store: Store, node_ids: Iterable[str]) -> None:
    """Check that workers on `node_ids` can read what the driver writes, and can write too."""
    if remote_ids := set(node_ids) - {ray.get_runtime_context().get_node_id()}:
        probe = f".probe-{uuid.uuid4().hex}"
        store.put(probe, b"probe")
        try:
            _check_nodes(remote_ids, [(store.uri, probe)], needs_write=True)
        finally:
            store.delete(probe)


def check_storage_access(blobs: Sequence[tuple[str, str]]) -> None:
    """Check that every node can access each `(store, key)` with its own mounts and credentials."""
    _check_nodes(get_live_nodes(), blobs, needs_write=False)


def _check_nodes(
    node_ids: Iterable[str], blobs: Sequence[tuple[str, str]], needs_write: bool
) -> None:
    check = ray.remote(num_cpus=0)(_find_access_error)
    futures = [
        check.options(scheduling_strategy=create_node_affinity(node)).remote(blobs, needs_write)
        for node in node_ids
    ]
    for message in filter(None, ray.get(futures, timeout=_CHECK_TIMEOUT_SECONDS)):
        raise InputError(message)


def _find_access_error(blobs: Sequence[tuple[str, str]], needs_write: bool) -> str | None:
    node = f"The cluster's node {ray.util.get_node_ip_address()}"
    for location, key in blobs:
        try:
            store = open_store(location)
            if not store.exists(key):
                return f"{node} cannot access {location}. {SHARED_STORE_HINT}"
            if needs_write:
                check_writable(store)
        except (InputError, StorageError) as error:
            return f"{node} has no access. {error} Credentials are not uploaded: set them per node."
    return None
