"""MF-GCN on torch-geometric's `DataLoader` and sparse `GCNConv`.

Edges depend on learned embeddings, so they are recomputed for each batch. Absent nodes are excluded
from the sparse graph. The projections and the output layers are tidetune's own torch modules.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from benchmarks.stock.data import PreparedData
from tidetune.maritime.mfgcn.nn.branches import KEY_WIDTH
from tidetune.maritime.mfgcn.nn.graph import (
    build_fixed_edges,
    compute_adjacency,
    normalize_adjacency,
    pool_nodes,
)
from tidetune.maritime.mfgcn.task import MfgcnTask

Params = Mapping[str, Any]
_FIELDS = ("nodes", "margins", "weight")


class SparseBranch(nn.Module):
    """Maps nodes [graph, step, sensor, width] to the last step's [graph, sensor, width]."""

    def __init__(self, steps: int, per_step: int, params: Params) -> None:
        super().__init__()
        self.params, self.per_step = params, per_step
        self.register_buffer("fixed", build_fixed_edges(steps, per_step), persistent=False)

    def compute_adjacency(self, nodes: Tensor, mask: Tensor) -> Tensor:
        similarity, threshold = self.params["similarity"], self.params["edge_threshold"]
        return compute_adjacency(nodes, mask, self.fixed, similarity, threshold)

    def select_last_step(self, hidden: Tensor, mask: Tensor) -> Tensor:
        padded = hidden.new_zeros(*mask.shape, hidden.shape[-1]).index_put((mask > 0,), hidden)
        return padded[:, -self.per_step :]


def build_edge_index(dense_edges: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return `edge_index` over the present nodes, and each edge's flat index into `dense_edges`."""
    graph, target, source = dense_edges.nonzero(as_tuple=True)
    node_index = (mask.flatten().long().cumsum(0) - 1).view(mask.shape)
    node_count = mask.shape[1]
    flat_indices = (graph * node_count + target) * node_count + source
    return torch.stack([node_index[graph, source], node_index[graph, target]]), flat_indices


class SparseSemantic(SparseBranch):
    def __init__(self, per_step: int, params: Params) -> None:
        super().__init__(min(params["window"], 2), per_step, params)
        width = params["width"]
        self.layers = nn.ModuleList(
            GCNConv(width, width, normalize=False) for _ in range(params["depth"])
        )

    def forward(self, nodes: Tensor, present: Tensor) -> Tensor:
        graph, mask = nodes[:, -1], present[:, -1]
        if nodes.shape[1] > 1:
            pooled, pooled_mask = pool_nodes(nodes[:, :-1], present[:, :-1], self.params["pooling"])
            graph, mask = torch.cat([pooled, graph], 1), torch.cat([pooled_mask, mask], 1)
        weights, hidden = self.compute_adjacency(graph, mask), graph[mask > 0]
        index, flat_indices = build_edge_index(weights, mask)
        edges = gcn_norm(index, weights.flatten()[flat_indices], len(hidden), add_self_loops=False)
        for layer in self.layers:
            hidden = layer(hidden, *edges).relu()
        return self.select_last_step(hidden, mask)


class SparseAttentive(SparseBranch):
    def __init__(self, per_step: int, params: Params) -> None:
        super().__init__(params["window"], per_step, params)
        width, graphs = params["width"], params["graphs"]
        self.queries = nn.Linear(width, graphs * KEY_WIDTH, bias=False)
        self.keys = nn.Linear(width, graphs * KEY_WIDTH, bias=False)
        self.heads = nn.ModuleList(
            nn.ModuleList(
                GCNConv(layer * width, width, normalize=False)
                for layer in range(1, params["depth"] + 1)
            )
            for _ in range(graphs)
        )

    def forward(self, nodes: Tensor, present: Tensor) -> Tensor:
        graph, mask = nodes.flatten(1, 2), present.flatten(1)
        queries, keys = (
            project(graph).unflatten(-1, (-1, KEY_WIDTH)).permute(2, 0, 1, 3)
            for project in (self.queries, self.keys)
        )
        scores = queries @ keys.mT / math.sqrt(KEY_WIDTH)
        attention = scores.masked_fill(mask[:, None, :] == 0, -1e9).softmax(-1)
        attended = attention @ normalize_adjacency(self.compute_adjacency(graph, mask))
        index, flat_indices = build_edge_index(mask[:, :, None] * mask[:, None, :], mask)
        inputs, outputs = graph[mask > 0], []
        for layers, weights in zip(self.heads, attended.flatten(1)[:, flat_indices], strict=True):
            features = [inputs]
            for layer in layers:
                features.append(layer(torch.cat(features, 1), index, weights).relu())
            outputs.append(features[-1])
        return self.select_last_step(torch.stack(outputs).mean(0), mask)


class MfgcnRecipe:
    loader_class = DataLoader

    def __init__(self, prepared: PreparedData) -> None:
        self.task, self._windows = MfgcnTask(prepared.info), prepared.splits
        self._graphs: dict[tuple[int, str], list[Data]] = {}
        self._summaries: dict[int, Any] = {}

    def get_dataset(self, split: str, params: Params) -> list[Data]:
        key = params["interval"], split
        if key not in self._graphs:
            windows = self._windows[params["interval"]][split]
            columns = (torch.tensor(windows[name]).split(1) for name in _FIELDS)
            self._graphs[key] = [
                Data(**dict(zip(_FIELDS, row, strict=True))) for row in zip(*columns, strict=True)
            ]
        return self._graphs[key]

    def build_model(self, params: Params) -> nn.Module:
        interval = params["interval"]
        if interval not in self._summaries:
            self._summaries[interval] = self.task.summarise(self._windows[interval]["train"])
        model: Any = self.task.build(params)
        self.task.initialise(model, params, self._summaries[interval])
        per_step = sum(kind.count for kind in model.kinds)
        for name, branch in ("semantic", SparseSemantic), ("attentive", SparseAttentive):
            if name in model.branches:
                model.branches[name] = branch(per_step, params)
        return model

    def get_tensors(self, batch: Batch) -> Mapping[str, Tensor]:
        return {name: batch[name] for name in _FIELDS}

    def compute_scores(self, outputs: np.ndarray, params: Params) -> dict[str, float]:
        rows = self._windows[params["interval"]]["validation"]
        return self.task.score(outputs, rows, self.task.fit(outputs, rows, params))
