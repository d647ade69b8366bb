"""MF-GCN's hyperparameters. Defaults follow the paper where it gives a value."""

from typing import Any

from tidetune.maritime.mfgcn.data.encounters import MAX_NEIGHBORS
from tidetune.maritime.mfgcn.metrics import METRICS


def _build_spec(default: Any, description: str, **constraints: Any) -> dict[str, Any]:
    return {"default": default, "help": description, **constraints}


HYPERPARAMETERS: dict[str, Any] = {
    "interval": _build_spec(10, "T: seconds between steps", min=1, max=60),
    "graphs": _build_spec(8, "n: attention heads, each with its own graph", min=1, max=64),
    "edge_threshold": _build_spec(0.75, "edges of lower similarity are pruned", min=0.0, max=1.0),
    "pooling": _build_spec("mean", "how S-GCN pools earlier nodes", choices=["mean", "max", "min"]),
    "similarity": _build_spec(
        "cosine", "the function that weights edges", choices=["cosine", "euclidean", "manhattan"]
    ),
    "window": _build_spec(5, "steps in a graph", min=1, max=32),
    "branches": _build_spec(
        "both",
        "S-GCN, A-GCN, both, or an LSTM instead",
        choices=["both", "semantic", "attentive", "lstm"],
    ),
    "alarm_threshold": _build_spec(
        None,
        "alarm above this; fitted on validation data if unset",
        type="float",
        min=0,
        max=1,
        affects=[metric for metric in METRICS if metric != "ap"],
    ),
    "neighbours": _build_spec(2, "other ships in each step", min=0, max=MAX_NEIGHBORS),
    "features": _build_spec(
        "all", "all, or only those that the dataset names as key", choices=["all", "key"]
    ),
    "water": _build_spec("trend", "how the water level is encoded", choices=["trend", "gru"]),
    "width": _build_spec(64, "node embedding size", min=2),
    "depth": _build_spec(2, "graph convolutions in each branch", min=1, max=8),
    "projection_layers": _build_spec(1, "layers in each sensor's projection", min=1, max=8),
    "output_layers": _build_spec(1, "layers after the branches", min=1, max=8),
    "skip": _build_spec(False, "skip connection from the latest nodes to the output"),
    "dropout": _build_spec(0.1, "dropout before the output", min=0.0, below=1.0),
    "class_weight": _build_spec(1.0, "weight of the abnormal class in the loss", above=0.0),
    "label_softness": _build_spec(0.0, "temperature of soft labels for near misses", min=0.0),
    "margin_weight": _build_spec(0.0, "weight of margin regression in the loss", min=0.0),
    "calm_share": _build_spec(
        1.0, "fraction of low-risk training steps sampled", above=0.0, max=1.0, shared=True
    ),
    "sensors": _build_spec("all", "the sensors in use, such as ais+lidar", shared=True),
    "lr": 1e-4,
    "weight_decay": 1e-4,
    "optimizer": "adam",
    "schedule": "constant",
}
