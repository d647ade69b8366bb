"""Append-only numeric buffer for chunked reads."""

from array import array

import numpy as np


class ColumnBuffer:
    """Resizes in place, because concatenating chunks would double a large log's peak memory."""

    def __init__(self, typecode: str = "d") -> None:
        self._values = array(typecode)

    def extend(self, values: np.ndarray) -> None:
        self._values.frombytes(values.astype(self._values.typecode, copy=False).tobytes())

    def to_numpy(self) -> np.ndarray:
        return np.frombuffer(self._values, dtype=self._values.typecode)
