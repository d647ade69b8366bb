"""Edges and pooling for dense batches of graphs. Absent nodes are masked, so shapes never vary."""

import torch
from torch import Tensor

EPSILON = 1e-6


def compute_cosine_similarity(nodes: Tensor) -> Tensor:
    # Normalizing the products instead of `nodes` makes the backward pass several times cheaper.
    products = torch.bmm(nodes, nodes.mT)
    return _scale_symmetrically(products, products.diagonal(dim1=1, dim2=2).clamp(min=EPSILON**2))


# Distances are averaged over features, so that `edge_threshold` is independent of `width`.
def compute_euclidean_similarity(nodes: Tensor) -> Tensor:
    products = torch.bmm(nodes, nodes.mT)
    squares = products.diagonal(dim1=1, dim2=2)
    squared = (squares[:, :, None] + squares[:, None]).sub(products, alpha=2).relu()
    return ((squared / nodes.shape[-1] + EPSILON).sqrt() + 1).reciprocal()


def compute_manhattan_similarity(nodes: Tensor) -> Tensor:
    # By symmetry, the gradient of the second operand is that of the first under the transposed
    # output gradient. The sum keeps the value, and needs one backward pass of `cdist`, not two.
    distances = torch.cdist(nodes, nodes.detach(), p=1)
    distances = distances + (distances - distances.detach()).mT
    return (distances / nodes.shape[-1] + 1).reciprocal()


SIMILARITIES = {
    "cosine": compute_cosine_similarity,
    "euclidean": compute_euclidean_similarity,
    "manhattan": compute_manhattan_similarity,
}


def build_fixed_edges(steps: int, nodes_per_step: int) -> Tensor:
    """Return a [node, node] mask of self-loops and edges between a sensor's adjacent steps."""
    index = torch.arange(steps * nodes_per_step)
    offset = (index[:, None] - index).abs()
    return (offset == 0) | (offset == nodes_per_step)


def compute_adjacency(
    nodes: Tensor, present: Tensor, fixed: Tensor, similarity: str, threshold: float
) -> Tensor:
    """Return [graph, node, node] from `nodes` [graph, node, width] and the 0/1 mask `present`."""
    scores = SIMILARITIES[similarity](nodes)
    # The masks need no gradient, which leaves one differentiable operation.
    pairs = present[:, :, None] * present[:, None, :]
    fixed_edges = pairs * fixed.to(pairs.dtype)
    is_similar = scores.detach().clone().ge_(threshold)  # in place, to stay floating-point
    return torch.addcmul(fixed_edges, scores, is_similar * (pairs - fixed_edges))


def normalize_adjacency(edges: Tensor) -> Tensor:
    # Only an absent node, which has no self-loop, has a degree below 1.
    return _scale_symmetrically(edges, edges.sum(-1).clamp(min=1))


def _scale_symmetrically(matrices: Tensor, divisors: Tensor) -> Tensor:
    """Divide element [graph, i, j] by the geometric mean of `divisors` [graph, node] at i and j."""
    scale = divisors.rsqrt()[:, :, None]
    return matrices * (scale * scale.mT)


def pool_nodes(nodes: Tensor, present: Tensor, pooling: str) -> tuple[Tensor, Tensor]:
    """Pool `nodes` [graph, step, sensor, width] over steps. Also return the pooled mask."""
    count = present.sum(1)
    pooled_mask = count.clamp(max=1)
    if pooling == "mean":
        return (nodes * (present / count.clamp(min=1)[:, None])[..., None]).sum(1), pooled_mask
    sign = {"max": 1, "min": -1}[pooling]
    masked = nodes + ((present - 1) * (sign * 1e30))[..., None]
    extreme = masked.amax(1) if pooling == "max" else masked.amin(1)
    return extreme * pooled_mask[..., None], pooled_mask
