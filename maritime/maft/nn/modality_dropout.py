"""Modality dropout: per-sample sensor masks, sampled without host synchronization."""

import math

import torch
from torch import Tensor


def drop_modalities(present: Tensor, rate: float, fallback_column: int | None) -> Tensor:
    """Drop each entry of `present` [row, sensor] with probability `rate`, keeping one per row.

    Each sensor is dropped from a fixed fraction of the batch, on random rows, so its encoder sees
    at most `get_max_retained_rows` rows. A row that would lose every sensor retains the one in
    `fallback_column` if that is present, and otherwise a random present sensor.
    """
    row_count, sensor_count = present.shape
    rank = torch.rand(row_count, sensor_count, device=present.device).argsort(dim=0)
    # The random offset rounds `rate * row_count` stochastically.
    mask = present & (rank + torch.rand(sensor_count, device=present.device) >= rate * row_count)
    priority = torch.rand(row_count, sensor_count, device=present.device)
    if fallback_column is not None:
        priority[:, fallback_column].add_(1)
    top_column = (priority + 2 * present).argmax(dim=1, keepdim=True)
    fallback_mask = present & (top_column == torch.arange(sensor_count, device=present.device))
    return torch.where(mask.any(dim=1, keepdim=True), mask, fallback_mask)


def get_max_retained_rows(row_count: int, rate: float) -> int:
    """Upper bound on the rows retaining a non-fallback sensor, if all rows have the fallback."""
    return row_count - math.floor(rate * row_count)
