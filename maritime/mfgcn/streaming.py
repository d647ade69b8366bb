"""Streaming inference with an exported MF-GCN model on live or recorded NMEA data."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import FIFOCache

from tidetune.core.errors import InputError
from tidetune.inference.model import Model, load
from tidetune.maritime.ais.feed import AisFeed
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.streams import open_stream
from tidetune.maritime.io.timestamps.reorder_buffer import MAX_CLOCK_SKEW
from tidetune.maritime.io.timestamps.resolver import TimeOptions
from tidetune.maritime.mfgcn.data.segments import GRID
from tidetune.maritime.mfgcn.data.sensors import AIS_CHANNELS
from tidetune.maritime.mfgcn.data.tracks import MAP_RADIUS, OUT_OF_RANGE_REASON
from tidetune.maritime.mfgcn.features.graph_stream import GraphBatch, GraphStream
from tidetune.maritime.sensors.waterway.projection import LocalProjection
from tidetune.storage.exports import read_export

Prediction = dict[str, Any]

_BATCH_SIZE = 64
"""Batches are padded to this size, since floating-point rounding depends on the batch size."""
_MIN_SAMPLES = 100
_EMITTED_CACHE_SIZE = 100_000
_RETRAIN_HINT = "Import your own logs with `tidetune data import mfgcn`, search, and export again."


def watch(
    model: Model | str | Path,
    source: str | Path | Iterable[bytes],
    *,
    everything: bool = False,
    timezone: str | None = None,
    date_order: str | None = None,
    wait: float = 2.0,
) -> StreamMonitor:
    """Return an iterable that yields each warning, as a dictionary, when it occurs.

    `source` is a path, `-` for standard input, or an iterable of byte chunks. `everything` also
    yields predictions below the alarm threshold. Each instant is buffered for `wait` seconds to
    allow for out-of-order reports.
    """
    options = TimeOptions.from_strings(timezone, date_order)
    if not 0 <= wait <= MAX_CLOCK_SKEW:
        raise InputError(
            f"--wait {wait:g} is out of range. Pass from 0 to {MAX_CLOCK_SKEW} seconds."
        )
    stream, diagnostics = open_stream(source), Diagnostics()
    export = model.export if isinstance(model, Model) else read_export(model)[0]
    _validate_model(export.model, export.info, export.settings)
    feed = AisFeed(stream, options, GRID, wait, diagnostics)
    loaded_model = model if isinstance(model, Model) else load(model)
    return StreamMonitor(loaded_model, stream.name, feed, diagnostics, everything)


def _validate_model(kind: str, info: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    if kind != "mfgcn":
        raise InputError(
            f"This model is {kind}, and only mfgcn can watch AIS. "
            "Export an MF-GCN search, or score a dataset with `tidetune predict`."
        )
    if "map_centre" not in info:
        raise InputError(
            "This model was not trained on AIS logs, so it has no map center and no lanes. "
            + _RETRAIN_HINT
        )
    if channels := info["sensors"]["ais"]["channels"][len(AIS_CHANNELS) :]:
        raise InputError(
            f"This model reads {', '.join(channels)} from a chart, which an NMEA stream does not "
            "give. Import without --waterway, search, and export again."
        )
    sensors = info["sensors"] if settings["sensors"] == "all" else settings["sensors"].split("+")
    if unsupported := [sensor for sensor in sensors if sensor != "ais"]:
        raise InputError(
            f"This model reads {' and '.join(unsupported)}, which an NMEA stream does not give. "
            "Search again with --set space.sensors=ais, and export that."
        )


class StreamMonitor:
    """A single pass over a stream. `summary` and `notes` are valid during iteration."""

    def __init__(
        self, model: Model, name: str, feed: AisFeed, diagnostics: Diagnostics, emit_all: bool
    ) -> None:
        self._model, self._name, self._feed = model, name, feed
        self._diagnostics, self._emit_all = diagnostics, emit_all
        self._fleet = GraphStream(model.info, model.settings, diagnostics)
        self._projection = LocalProjection(*model.info["map_centre"])
        self._thresholds = np.array([model.thresholds[task] for task in model.classes])
        self._scored_count = self._warning_count = self._off_lane_count = 0
        self._emitted: FIFOCache[int, None] = FIFOCache(_EMITTED_CACHE_SIZE)

    def __iter__(self) -> Iterator[Prediction]:
        for predictions in self.iter_batches():
            yield from predictions

    def iter_batches(self) -> Iterator[list[Prediction]]:
        """Yield predictions in batches, and an empty list after each update of the stream."""
        for update in self._feed.iter_updates():
            for graphs in self._fleet.process_update(update):
                yield self._predict_graphs(graphs)
            self._check_coverage()
            yield []
        if not self._fleet.position_count:
            reasons = self._diagnostics.format_dropped() or "it is empty"
            hint = "Give NMEA sentences, such as !AIVDM, with ships' position reports."
            if self._diagnostics.dropped[OUT_OF_RANGE_REASON]:
                hint = f"The model covers only {self._describe_coverage()}. {_RETRAIN_HINT}"
            raise InputError(f"There is no usable position in {self._name} ({reasons}). {hint}")

    @property
    def notes(self) -> list[str]:
        return self._diagnostics.notes

    def summary(self) -> dict[str, Any]:
        return {
            "positions": self._fleet.position_count,
            "scored": self._scored_count,
            "warnings": self._warning_count,
            "late": self._feed.reorder_buffer.late_count,
            "ships": self._fleet.ship_count,
            "dropped": dict(self._diagnostics.dropped.most_common()),
        }

    def _predict_graphs(self, graphs: GraphBatch) -> list[Prediction]:
        probabilities = self._compute_probabilities(graphs.nodes)
        alarms = probabilities > self._thresholds
        self._scored_count += len(alarms)
        self._off_lane_count += int((~graphs.on_lane).sum())
        lon, lat = np.round(self._projection.unproject_points(graphs.position), 6).tolist()
        predictions: list[Prediction] = [
            {
                "time": datetime.fromtimestamp(graphs.time[row], UTC).isoformat(),
                "vessel": str(graphs.vessel[row]),
                "task": self._model.classes[task],
                "probability": float(probabilities[row, task]),
                "warning": bool(alarms[row, task]),
                "lat": lat[row],
                "lon": lon[row],
                "neighbours": [str(mmsi) for mmsi in graphs.neighbors[row] if mmsi >= 0],
            }
            for row, task in np.argwhere(alarms | self._emit_all).tolist()
        ]
        predictions = list(filter(self._register_prediction, predictions))
        self._warning_count += sum(prediction["warning"] for prediction in predictions)
        return predictions

    def _register_prediction(self, prediction: Prediction) -> bool:
        """Return False if `prediction` was already emitted, as when the feed replays its reports.

        The key includes the position: after a clock correction, the same `time` is a new instant.
        """
        key = hash(tuple(prediction[name] for name in ("time", "vessel", "task", "lat", "lon")))
        if key in self._emitted:
            self._diagnostics.count_dropped("predictions repeated after a reset", 1)
            return False
        self._emitted[key] = None
        return True

    def _compute_probabilities(self, nodes: np.ndarray) -> np.ndarray:
        padded = np.pad(nodes, ((0, -len(nodes) % _BATCH_SIZE), (0, 0), (0, 0)))
        batches = np.split(padded, len(padded) // _BATCH_SIZE)
        outputs = [self._model.probabilities({"nodes": batch}) for batch in batches]
        return np.concatenate(outputs)[: len(nodes)]

    def _check_coverage(self) -> None:
        if self._diagnostics.dropped[OUT_OF_RANGE_REASON] > max(
            self._fleet.position_count, _MIN_SAMPLES
        ):
            self._diagnostics.add_note(
                f"Most ships are skipped: the model covers only {self._describe_coverage()}."
            )
        if self._off_lane_count > max(self._scored_count / 2, _MIN_SAMPLES):
            self._diagnostics.add_note(
                "Most moving ships are off the lanes that the model learned, so their paths are "
                "assumed to be straight, and its test scores may not hold."
            )

    def _describe_coverage(self) -> str:
        lat, lon = self._model.info["map_centre"]
        return f"the area within {MAP_RADIUS / 1000:,.0f} km of latitude {lat}, longitude {lon}"
