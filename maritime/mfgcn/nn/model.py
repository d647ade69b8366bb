"""MF-GCN: Multimodal Information Fusion Using Incremental Graph Convolutional Network for Ship
Behavior Anomaly Detection. docs/maritime/mfgcn.md lists the choices that the paper leaves open.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tidetune.maritime.mfgcn.data.nodes import WATER_READINGS, WATER_SUMMARY, NodeKind
from tidetune.maritime.mfgcn.nn.branches import AttentiveBranch, EdgeBuilder, SemanticBranch

MAX_SCALED_VALUE = 6.0


def build_mlp(in_dim: int, hidden_dim: int, out_dim: int, layer_count: int) -> nn.Sequential:
    modules: list[nn.Module] = []
    for _ in range(layer_count - 1):
        modules += [nn.Linear(in_dim, hidden_dim), nn.SiLU()]
        in_dim = hidden_dim
    return nn.Sequential(*modules, nn.Linear(in_dim, out_dim))


class WaterSummary(nn.Module):
    """Encodes the gauge's latest reading and trend."""

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        self.project = build_mlp(len(WATER_SUMMARY), width, width, layer_count)

    def forward(self, features: Tensor) -> Tensor:
        return self.project(features[..., : len(WATER_SUMMARY)])


class WaterGru(nn.Module):
    """A GRU over the gauge's recent readings, with attention pooling of its states."""

    STATE_SIZE = 16

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        self.gru = nn.GRU(1, self.STATE_SIZE, batch_first=True)
        self.relevance = nn.Linear(self.STATE_SIZE, 1, bias=False)
        self.project = build_mlp(self.STATE_SIZE, width, width, layer_count)

    def forward(self, features: Tensor) -> Tensor:
        levels = features[..., len(WATER_SUMMARY) : len(WATER_SUMMARY) + WATER_READINGS]
        states, _ = self.gru(levels.flatten(0, -2)[..., None])
        attended = (self.relevance(states).softmax(1) * states).sum(1)
        return self.project(attended.unflatten(0, features.shape[:-1]))


class LstmBranch(nn.Module):
    """The paper's LSTM baseline: each step's nodes are concatenated into one input vector."""

    def __init__(self, in_features: int, depth: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(in_features, in_features, depth, batch_first=True)

    def forward(self, nodes: Tensor, present: Tensor) -> Tensor:
        states, _ = self.lstm((nodes * present[..., None]).flatten(2))
        return states[:, -1].unflatten(1, nodes.shape[2:])


class Mfgcn(nn.Module):
    """Maps `batch["nodes"]`, [graph, step, feature], to one logit per task.

    In training mode with a nonzero `margin_weight`, one margin estimate per task is appended.
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        kinds: Sequence[NodeKind],
        in_features: int,
        task_count: int,
        params: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.kinds, self.task_count, self.skip = kinds, task_count, params["skip"]
        width, depth, window = params["width"], params["depth"], params["window"]
        nodes_per_step = sum(kind.count for kind in kinds)
        self.register_buffer("mean", torch.zeros(in_features))
        self.register_buffer("scale", torch.ones(in_features))
        self.projections = nn.ModuleDict(
            {kind.name: _build_projection(kind, params) for kind in kinds}
        )

        def build_edges(steps: int) -> EdgeBuilder:
            return EdgeBuilder(
                steps, nodes_per_step, params["similarity"], params["edge_threshold"]
            )

        self.branches = nn.ModuleDict()
        if params["branches"] in ("both", "semantic"):
            self.branches["semantic"] = SemanticBranch(
                build_edges(min(window, 2)), width, depth, params["pooling"]
            )
        if params["branches"] in ("both", "attentive"):
            self.branches["attentive"] = AttentiveBranch(
                build_edges(window), width, depth, params["graphs"]
            )
        if params["branches"] == "lstm":
            self.branches["lstm"] = LstmBranch(nodes_per_step * width, depth)
        self.dropout = nn.Dropout(params["dropout"])
        concat_size = (len(self.branches) + self.skip) * nodes_per_step * width
        output_size = 2 * task_count if params["margin_weight"] else task_count
        self.output = build_mlp(concat_size, 2 * width, output_size, params["output_layers"])

    @torch.no_grad()
    def set_statistics(self, mean: np.ndarray, scale: np.ndarray, log_odds: np.ndarray) -> None:
        """Set the feature scaling and the output bias (`log_odds`) from training statistics."""
        bias = self.output.get_parameter(f"{len(self.output) - 1}.bias")
        for tensor, values in (
            (self.mean, mean),
            (self.scale, scale),
            (bias[: self.task_count], log_odds),
        ):
            tensor.copy_(torch.from_numpy(values))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        nodes, present = self.embed_nodes(batch["nodes"])
        latest_nodes = [branch(nodes, present) for branch in self.branches.values()]
        if self.skip:
            latest_nodes.append(nodes[:, -1] * present[:, -1, :, None])
        outputs = self.output(self.dropout(torch.cat(latest_nodes, 1).flatten(1)))
        return outputs if self.training else outputs[:, : self.task_count]

    def embed_nodes(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Return node embeddings [graph, step, sensor, width] and their 0/1 presence mask."""
        scaled = ((raw - self.mean) * self.scale).clamp_(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        # Missingness is informative (no ship in range, no bridge ahead), so it is an input.
        missing = scaled.isnan().to(scaled.dtype)
        filled = scaled.nan_to_num_()
        nodes, absent = [], []
        for kind in self.kinds:
            values, flags = (
                tensor[..., kind.columns].unflatten(-1, (kind.count, -1))
                for tensor in (filled, missing)
            )
            # A matrix, so that each linear layer need not reshape its input and output.
            rows = torch.cat([values, flags], -1).flatten(0, -2)
            nodes.append(self.projections[kind.name](rows).unflatten(0, values.shape[:-1]))
            absent.append(flags.amin(-1))
        return torch.cat(nodes, 2), 1 - torch.cat(absent, 2)


def _build_projection(kind: NodeKind, params: Mapping[str, Any]) -> nn.Module:
    width, layer_count = params["width"], params["projection_layers"]
    if kind.name == "water":
        return {"trend": WaterSummary, "gru": WaterGru}[params["water"]](width, layer_count)
    return build_mlp(2 * len(kind.features), width, width, layer_count)
