"""MF-GCN's two branches.

Each takes `nodes` [graph, step, sensor, width] and the mask `present` [graph, step, sensor], and
returns the latest step's nodes, [graph, sensor, width].
"""

import math
import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional

from tidetune.maritime.mfgcn.nn.graph import (
    build_fixed_edges,
    compute_adjacency,
    normalize_adjacency,
    pool_nodes,
)
from tidetune.maritime.mfgcn.nn.packing import pack_graphs

with warnings.catch_warnings():
    # torch-geometric calls `torch.jit.script` on import, for operators that MF-GCN does not use.
    warnings.filterwarnings("ignore", message="`torch.jit.script` is ")
    from torch_geometric.nn import DenseGCNConv
    from torch_geometric.nn.inits import glorot

KEY_WIDTH = 16

# Below these element counts over all heads, each optimization costs more than it saves.
_MIN_BF16_ELEMENTS, _MIN_PACKING_ELEMENTS = 2**17, 2**18


class EdgeBuilder(nn.Module):
    fixed: Tensor

    def __init__(self, steps: int, nodes_per_step: int, similarity: str, threshold: float) -> None:
        super().__init__()
        self.similarity, self.threshold = similarity, threshold
        self.register_buffer("fixed", build_fixed_edges(steps, nodes_per_step), persistent=False)

    def forward(self, nodes: Tensor, present: Tensor, fixed: Tensor | None = None) -> Tensor:
        fixed = self.fixed if fixed is None else fixed
        return compute_adjacency(nodes, present, fixed, self.similarity, self.threshold)


class SemanticBranch(nn.Module):
    """S-GCN, equations 1 to 5: convolves each sensor's pooled history with the latest nodes."""

    def __init__(self, edges: EdgeBuilder, width: int, depth: int, pooling: str) -> None:
        super().__init__()
        self.edges, self.pooling = edges, pooling
        self.layers = nn.ModuleList(DenseGCNConv(width, width) for _ in range(depth))

    def forward(self, nodes: Tensor, present: Tensor) -> Tensor:
        nodes_per_step = nodes.shape[2]
        hidden, mask = nodes[:, -1], present[:, -1]
        if nodes.shape[1] > 1:
            pooled, pooled_mask = pool_nodes(nodes[:, :-1], present[:, :-1], self.pooling)
            hidden, mask = torch.cat([pooled, hidden], 1), torch.cat([pooled_mask, mask], 1)
        edges = self.edges(hidden, mask)
        for layer in self.layers:
            hidden = layer(hidden, edges, add_loop=False).relu()
        return hidden[:, -nodes_per_step:] * present[:, -1, :, None]


class AttentiveBranch(nn.Module):
    """A-GCN, equations 6 to 10: `graphs` attention-weighted copies of the window's graph."""

    def __init__(self, edges: EdgeBuilder, width: int, depth: int, graphs: int) -> None:
        super().__init__()
        self.edges, self.graphs = edges, graphs
        self.queries = nn.Linear(width, graphs * KEY_WIDTH, bias=False)
        self.keys = nn.Linear(width, graphs * KEY_WIDTH, bias=False)
        self.weights = nn.ParameterList(
            torch.empty(graphs, layer * width, width) for layer in range(1, depth + 1)
        )
        self.biases = nn.ParameterList(torch.zeros(graphs, 1, width) for _ in range(depth))
        glorot(self.weights)

    def forward(self, nodes: Tensor, present: Tensor) -> Tensor:
        dtype = self._select_matmul_dtype(nodes)
        if self._is_large_cpu_step(nodes, _MIN_PACKING_ELEMENTS) and (
            packed := pack_graphs(present)
        ):
            inputs, mask = packed.pack_nodes(nodes), packed.pack_nodes(present)
            fixed, same_graph = packed.pack_edges(self.edges.fixed)
            visible = same_graph.to(mask.dtype) * mask[:, None]
            edges = self.edges(inputs, mask, fixed) * visible
            outputs = self._convolve(inputs, edges, visible, packed.readout_count, dtype)
            outputs = packed.unpack_latest(outputs)
        else:
            inputs, mask = nodes.flatten(1, 2), present.flatten(1)
            edges = self.edges(inputs, mask)
            outputs = self._convolve(inputs, edges, mask[:, None], nodes.shape[2], dtype)
        return outputs * (present[:, -1, :, None] / self.graphs)

    def _convolve(
        self, inputs: Tensor, edges: Tensor, visible: Tensor, readout_count: int, dtype: torch.dtype
    ) -> Tensor:
        """Return the sum over heads for the last `readout_count` nodes, with matmuls in `dtype`.

        `visible` is a 0/1 mask, broadcast to [graph, node, node], of the nodes to attend to.
        """
        batch_size, node_count, width = inputs.shape
        heads, depth, output_dtype = self.graphs, len(self.weights), inputs.dtype
        # Edges are thresholded and normalized in full precision: bf16 has three significant digits.
        edges = normalize_adjacency(edges)
        inputs, edges = inputs.to(dtype), edges.to(dtype)

        # Only the latest step is read out, so the last layer computes only its rows.
        query_nodes = inputs if depth > 1 else inputs[:, -readout_count:]
        visible = visible if depth > 1 else visible[:, -readout_count:]
        queries = self._project_heads(query_nodes, self.queries.weight / math.sqrt(KEY_WIDTH))
        scores = torch.bmm(queries, self._project_heads(inputs, self.keys.weight).mT)
        scores = scores.view(heads, batch_size, -1, node_count)
        attention = (scores + (visible - 1) * 1e9).softmax(-1)
        # [graph, row, head, node], so that one matmul per graph covers all heads.
        attention = attention.permute(1, 2, 0, 3).contiguous().to(dtype)
        smoothed = torch.bmm(edges, inputs)

        layer_outputs: list[Tensor] = []
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True), 1):
            rows = (attention if layer < depth else attention[:, -readout_count:]).flatten(1, 2)
            aggregated = torch.bmm(rows, smoothed).view(-1, heads, width).transpose(0, 1)
            if layer_outputs:
                head_edges = torch.bmm(rows, edges).view(batch_size, -1, heads, node_count)
                head_edges = head_edges.permute(2, 0, 1, 3).flatten(0, 1)
                dense_inputs = [
                    torch.bmm(head_edges, hidden).view(heads, -1, width) for hidden in layer_outputs
                ]
                aggregated = torch.cat([aggregated, *dense_inputs], -1)
            elif dtype == torch.bfloat16:
                aggregated = aggregated.contiguous()  # avoids a oneDNN copy per matmul
            hidden = torch.baddbmm(bias.to(dtype), aggregated, weight.to(dtype)).relu_()
            layer_outputs.append(hidden.view(heads * batch_size, -1, width))
        return hidden.sum(0, dtype=output_dtype).view(batch_size, -1, width)

    def _is_large_cpu_step(self, nodes: Tensor, min_elements: int) -> bool:
        return self.training and nodes.is_cpu and nodes.numel() * self.graphs >= min_elements

    def _select_matmul_dtype(self, nodes: Tensor) -> torch.dtype:
        """Return bf16 for large training steps on CPUs that support it, where matmuls dominate.

        Evaluation uses float32, so that predictions are the same on every processor.
        """
        use_bf16 = (
            self._is_large_cpu_step(nodes, _MIN_BF16_ELEMENTS)
            and nodes.dtype == torch.float32
            and torch.cpu._is_avx512_bf16_supported()
        )
        return torch.bfloat16 if use_bf16 else nodes.dtype

    def _project_heads(self, nodes: Tensor, weight: Tensor) -> Tensor:
        """Project `nodes` [graph, node, width] to [head and graph, node, key]."""
        projected = functional.linear(nodes, weight.to(nodes.dtype))
        return projected.unflatten(-1, (self.graphs, KEY_WIDTH)).permute(2, 0, 1, 3).flatten(0, 1)
