"""Skips absent nodes by merging pairs of graphs, a small with a large one, into denser graphs."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Node-wise work falls with packing and edge-wise work can rise. This is the break-even size of a
# pair, as a multiple of one graph's node slots.
_MAX_PAIR_SIZE = 1.6


@dataclass(frozen=True)
class PackedGraphs:
    indices: Tensor
    """[pair, node] indices into the flattened batch. The latest step's present nodes are last."""
    batch_shape: torch.Size
    """[graph, step, sensor]"""

    @property
    def readout_count(self) -> int:
        """The number of trailing nodes that cover the latest step of both graphs."""
        return 2 * self.batch_shape[2]

    def pack_nodes(self, values: Tensor) -> Tensor:
        """Map [graph, step, sensor, ...] to [pair, node, ...]."""
        selected = values.flatten(0, 2).index_select(0, self.indices.flatten())
        return selected.unflatten(0, self.indices.shape)

    def pack_edges(self, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Map the shared [node, node] `edges` to each pair. Also return the same-graph mask."""
        graph, slot = self.indices // len(edges), self.indices % len(edges)
        columns = slot[:, None].expand(-1, slot.shape[1], -1)
        return edges[slot].gather(2, columns), graph[:, :, None] == graph[:, None]

    def unpack_latest(self, outputs: Tensor) -> Tensor:
        """Map [pair, `readout_count`, width] to [graph, sensor, width], undefined if absent."""
        sources = self.indices[:, -self.readout_count :].flatten()
        rows = sources.new_zeros(self.batch_shape.numel())
        rows[sources] = torch.arange(len(sources))
        latest_rows = rows.view(self.batch_shape)[:, -1]
        selected = outputs.flatten(0, 1).index_select(0, latest_rows.flatten())
        return selected.unflatten(0, latest_rows.shape)


def pack_graphs(present: Tensor) -> PackedGraphs | None:
    """Pair the graphs of `present` [graph, step, sensor]. Return None if that saves no work.

    The result's shape depends on the values of `present`, so this is only for a CPU.
    """
    graph_count, step_count, sensor_count = present.shape
    if graph_count % 2:
        return None
    slot_count, pair_count = step_count * sensor_count, graph_count // 2
    node_counts, order = present.sum((1, 2)).sort(stable=True)
    size = max(int((node_counts + node_counts.flip(0)).max()), 2 * sensor_count)
    if size > _MAX_PAIR_SIZE * slot_count:
        return None
    pairs = torch.stack([order, order.flip(0)], 1)[:pair_count, None]
    # Interleave the two graphs' slots in step order, then move the absent ones to the front.
    indices = (pairs * slot_count + torch.arange(slot_count)[:, None]).flatten(1)
    absent_first = present.flatten()[indices].argsort(dim=1, stable=True)
    return PackedGraphs(indices.gather(1, absent_first[:, -size:]), present.shape)
