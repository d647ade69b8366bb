"""Reference MF-GCN that follows the paper's equations, with one edge list per graph.

It uses the dense model's parameters and projections, but none of its graph code.
"""

import math

import torch
from torch_geometric.utils import scatter

from tidetune.maritime.mfgcn.nn.branches import KEY_WIDTH
from tidetune.maritime.mfgcn.nn.graph import EPSILON

POOLINGS = {"mean": torch.mean, "max": torch.amax, "min": torch.amin}
SIMILARITIES = {
    "cosine": lambda a, b: a @ b / (a.norm() * b.norm()),
    "euclidean": lambda a, b: 1 / (1 + ((a - b).square().mean() + EPSILON).sqrt()),
    "manhattan": lambda a, b: 1 / (1 + (a - b).abs().mean()),
}


def compute_logits(model, raw, params):
    """Return the logits of one sample. `raw` is [step, feature]."""
    nodes, slots = build_sensor_nodes(model, raw)
    last_step = len(raw) - 1
    parts = []
    if params["branches"] != "attentive":
        parts.append(
            apply_semantic_branch(model.branches["semantic"], nodes, last_step, slots, params)
        )
    if params["branches"] != "semantic":
        parts.append(apply_attentive_branch(model.branches["attentive"], nodes, params))
    if params["skip"]:
        parts.append(nodes)
    zeros = torch.zeros(params["width"], dtype=raw.dtype)
    joined = [part.get((last_step, slot), zeros) for part in parts for slot in range(slots)]
    return model.output(torch.cat(joined))


def build_sensor_nodes(model, raw):
    """Return {(step, slot): vector} for the present nodes."""
    scaled = ((raw - model.mean) * model.scale).clamp(-6, 6)
    slots = [
        (kind.name, part)
        for kind in model.kinds
        for part in scaled[:, kind.columns].chunk(kind.count, dim=1)
    ]
    nodes = {}
    for slot, (name, steps) in enumerate(slots):
        for step, features in enumerate(steps):
            if not features.isnan().all():
                inputs = torch.cat([features.nan_to_num(), features.isnan().to(raw.dtype)])
                nodes[step, slot] = model.projections[name](inputs[None])[0]
    return nodes, len(slots)


def build_edges(nodes, params):
    """Return targets, sources and symmetrically normalized weights."""
    edge_list = []
    for i, ((step, slot), vector) in enumerate(nodes.items()):
        for j, ((other_step, other_slot), other) in enumerate(nodes.items()):
            if slot == other_slot and abs(step - other_step) <= 1:
                edge_list.append((i, j, torch.ones((), dtype=vector.dtype)))
                continue
            similarity = SIMILARITIES[params["similarity"]](vector, other)
            if similarity >= params["edge_threshold"]:
                edge_list.append((i, j, similarity))
    targets, sources, weights = zip(*edge_list, strict=True)
    targets, sources, weights = torch.tensor(targets), torch.tensor(sources), torch.stack(weights)
    degree = scatter(weights, targets)
    return targets, sources, weights / (degree[targets] * degree[sources]).sqrt()


def apply_semantic_branch(branch, nodes, last_step, slots, params):
    """Equations 1 to 5."""
    graph = {key: vector for key, vector in nodes.items() if key[0] == last_step}
    for slot in range(slots):
        if history := [nodes[step, slot] for step in range(last_step) if (step, slot) in nodes]:
            graph[last_step - 1, slot] = POOLINGS[params["pooling"]](torch.stack(history), 0)
    if not graph:
        return {}
    targets, sources, weights = build_edges(graph, params)
    hidden = torch.stack(list(graph.values()))
    for layer in branch.layers:
        messages = weights[:, None] * hidden[sources] @ layer.lin.weight.T
        hidden = (scatter(messages, targets) + layer.bias).relu()
    return dict(zip(graph, hidden, strict=True))


def apply_attentive_branch(branch, nodes, params):
    """Equations 6 to 10."""
    if not nodes:
        return {}
    inputs = torch.stack(list(nodes.values()))
    targets, sources, weights = build_edges(nodes, params)
    heads = []
    for head in range(params["graphs"]):
        rows = slice(head * KEY_WIDTH, (head + 1) * KEY_WIDTH)
        queries, keys = inputs @ branch.queries.weight[rows].T, inputs @ branch.keys.weight[rows].T
        attention = (queries @ keys.T / math.sqrt(KEY_WIDTH)).softmax(1)
        graph = scatter(attention[:, targets] * weights, sources, dim=1)
        layer_outputs = [inputs]
        for weight, bias in zip(branch.weights, branch.biases, strict=True):
            layer_outputs.append(
                (graph @ torch.cat(layer_outputs, 1) @ weight[head] + bias[head]).relu()
            )
        heads.append(layer_outputs[-1])
    return dict(zip(nodes, torch.stack(heads).mean(0), strict=True))
