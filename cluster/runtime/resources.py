"""Trial concurrency and memory limits, computed from node resources without I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tidetune.core.errors import InputError
from tidetune.search_spaces.schema import Resources

Node = Mapping[str, float]
"""A node's resources, keyed by Ray's names: CPU, GPU, memory and object_store_memory."""

_MAX_SHARD_ACTORS_PER_NODE = 8
_MAX_TRIALS_PER_GPU = 8
_DATA_MEMORY_FRACTION = 0.5
_DATA_OBJECT_STORE_FRACTION = 0.6


@dataclass(frozen=True)
class Capacity:
    resources: Resources
    gpus: float
    """GPUs per trial: a fraction of one, or an integer."""

    @classmethod
    def from_nodes(cls, resources: Resources, nodes: Sequence[Node]) -> Capacity:
        """Raise InputError unless a trial fits one of `nodes`, which include autoscalable ones."""
        has_gpus = any(node.get("GPU") for node in nodes)
        default_gpus = float(has_gpus * resources.processes)
        capacity = cls(resources, default_gpus if resources.gpus is None else resources.gpus)
        if any(map(capacity.count_node_slots, nodes)):
            return capacity
        if capacity.gpus and not has_gpus:
            raise InputError(
                f"Each trial requests {capacity.gpus:g} GPU, but the cluster has no GPU and "
                "cannot add one. Add a GPU node, or omit `resources.gpus`."
            )
        if capacity.gpus > (max_gpus := max((node.get("GPU", 0) for node in nodes), default=0)):
            raise InputError(
                f"Each trial requests {capacity.gpus:g} GPUs on one node, but no node has more "
                f"than {max_gpus:g}. Lower `resources.gpus` and `resources.processes`."
            )
        usable_nodes = [node for node in nodes if node.get("GPU", 0) >= capacity.gpus]
        max_cpus = max((node.get("CPU", 0) for node in usable_nodes), default=0)
        raise InputError(
            f"Each trial requests {resources.cpus} CPUs, but no usable node has more than "
            f"{max_cpus:g}. Lower `resources.cpus`, or add a larger node."
        )

    def get_resource_request(
        self, nodes: Sequence[Node] = (), exclusive: bool = False
    ) -> dict[str, float]:
        """Resources per trial. `exclusive` reserves a full GPU, or a full node if `gpus` is 0."""
        cpus: float = self.resources.cpus
        if exclusive and not self.gpus:
            cpus = max([cpus, *(node.get("CPU", 0) for node in nodes)])
        return {"CPU": cpus, "GPU": math.ceil(self.gpus) if exclusive else self.gpus}

    def count_node_slots(self, node: Node) -> int:
        slots = node.get("CPU", 0) // self.resources.cpus
        if self.gpus > 1:
            slots = min(slots, node.get("GPU", 0) // self.gpus)
        elif self.gpus:
            slots = min(slots, node.get("GPU", 0) * int(1 / self.gpus + 1e-9))
        return int(slots)

    def get_max_trials_per_gpu(self, nodes: Sequence[Node]) -> int:
        """The CPU-bound limit on trials per GPU, or 1 if `resources.gpus` is set."""
        if self.resources.gpus is not None or not self.gpus:
            return 1
        cores = min(node["CPU"] / node["GPU"] for node in nodes if self.count_node_slots(node))
        requested = (self.resources.concurrent or math.inf) / sum(map(self.count_node_slots, nodes))
        return max(1, int(min(_MAX_TRIALS_PER_GPU, requested, cores // self.resources.cpus)))

    def count_slots(
        self, nodes: Sequence[Node], can_autoscale: bool = False, trial_bytes: float = 0
    ) -> int:
        """Return the target concurrency, oversubscribed if `can_autoscale` to trigger scale-up.

        `trial_bytes` is the peak host memory observed for any trial.
        """
        slots = sum(
            min(self.count_node_slots(node), max(1, int(node.get("memory", 0) / trial_bytes)))
            if trial_bytes
            else self.count_node_slots(node)
            for node in nodes
        )
        slots += max(1, slots // 2) if can_autoscale else 0
        return max(1, min(slots, self.resources.concurrent or slots))

    def count_shard_actors(self, node: Node) -> int:
        return (
            int(min(node.get("CPU", 0), _MAX_SHARD_ACTORS_PER_NODE))
            if self.count_node_slots(node)
            else 0
        )

    def get_memory_limits(self, node: Node) -> tuple[float, float]:
        """Return the limits on decoded bytes per shard actor and per trial on `node`."""
        object_store = node.get("object_store_memory", 0)
        total = self.resources.memory or _DATA_MEMORY_FRACTION * (
            node.get("memory", 0) + object_store
        )
        shard_bytes = min(total / 2, _DATA_OBJECT_STORE_FRACTION * object_store)
        trial_count = max(
            1, min(self.count_node_slots(node), self.resources.concurrent or math.inf)
        )
        return shard_bytes / max(1, self.count_shard_actors(node)), (
            total - shard_bytes
        ) / trial_count

    def get_trial_memory_limit(self, nodes: Sequence[Node]) -> float:
        """Use the minimum over `nodes`, so that a result does not depend on trial placement."""
        return min(self.get_memory_limits(node)[1] for node in nodes)
