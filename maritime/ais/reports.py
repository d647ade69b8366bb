"""Intermediate representation of AIS reports, shared by all input formats."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

DYNAMIC_FIELDS = ("lat", "lon", "sog", "cog", "heading", "rot", "status")
STATIC_FIELDS = ("length", "width", "ship_type")
NUMERIC_FIELDS = DYNAMIC_FIELDS + STATIC_FIELDS

NOT_A_VESSEL = "non-vessel stations"
NO_POSITION = "positions not available"


@dataclass
class ReportBatch:
    """Consecutive reports of one log. `fields` omits any field that the log lacks."""

    vessel: pa.Array
    time: pa.Array  # unparsed
    fields: dict[str, np.ndarray]
    is_position: np.ndarray  # false for a report with static data only
    recording: pa.Array | None = None
