"""MF-GCN's Plotly figures."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tidetune.dashboards.explanation.text import get_sensor_title

JsonObject = Mapping[str, Any]
Figure = dict[str, Any]

_TEAL, _GRAY, _RED, _AMBER = "#0b6e8a", "#8a98a5", "#b3261e", "#f8dfb4"
_SENSOR_COLORS = ("#7a4fc4", "#12966f", "#2f7de1", "#8a6d1f", "#d23c6b", "#444f59")
_MARKER_INTERVAL_SECONDS = 60
_AXIS_PADDING, _MAX_TARGET_DISTANCE = 100, 1000  # meters


def build_track_figure(explanation: JsonObject) -> Figure:
    own_ship, *targets = (
        {k: np.array(v) for k, v in track.items()} for track in explanation["tracks"]
    )
    warnings = explanation["warnings"].values()
    due_mask = _mask_intervals(
        own_ship["seconds"], [span for result in warnings for span in result["abnormal"] or ()]
    )
    alarm_mask = _mask_intervals(
        own_ship["seconds"], [span for result in warnings for span in result["alarms"]]
    )
    markers = {"mode": "markers"}
    traces = [
        _plot_track(own_ship, due_mask, "warning due", {"color": _AMBER, "size": 20}) | markers
    ]
    for index, target in enumerate(targets):
        line = _plot_track(target, slice(None), "target ships", {"color": _GRAY, "size": 4})
        traces += [
            line | {"showlegend": not index},
            _plot_time_marks(target, explanation, _GRAY, "bottom"),
        ]
    traces += [
        _plot_track(own_ship, slice(None), "own ship", {"color": _TEAL, "size": 5}),
        _plot_track(own_ship, alarm_mask, "alarm", {"color": _RED, "size": 8}) | markers,
        _plot_time_marks(own_ship, explanation, _TEAL, "top"),
    ]
    x_range, y_range = _compute_axis_ranges(own_ship, targets)
    return _build_figure(
        traces,
        xaxis=_build_axis(ticksuffix=" m", range=x_range),
        yaxis=_build_axis(ticksuffix=" m", range=y_range, scaleanchor="x"),
    )


def build_warning_figure(explanation: JsonObject, task: str) -> Figure:
    result = explanation["warnings"][task]
    traces = [
        _plot_bands(result["abnormal"] or [], (0, 1), _AMBER) | {"name": "warning due"},
        _plot_bands(result["alarms"], (-0.08, -0.03), _RED) | {"name": "alarm"},
        {
            "name": "threshold",
            "x": [0, explanation["duration"]],
            "y": [result["threshold"]] * 2,
            "mode": "lines",
            "line": {"color": _RED, "width": 1, "dash": "dash"},
            "hoverinfo": "skip",
        },
    ]
    for sensor, probabilities in result["without"].items():
        line = {"color": _get_color(explanation, sensor), "width": 1.2, "dash": "dot"}
        traces.append(
            _plot_steps(explanation, probabilities, f"without {_escape_label(sensor)}", line)
        )
    traces.append(
        _plot_steps(
            explanation, result["probabilities"], "probability", {"color": _TEAL, "width": 3}
        )
    )
    y_axis = _build_axis(range=[-0.1, 1.04], tickformat=".0%", hoverformat=".1%", fixedrange=True)
    return _build_figure(
        traces, xaxis=_build_time_axis(explanation), yaxis=y_axis, hovermode="x unified"
    )


def build_availability_figure(explanation: JsonObject) -> Figure:
    traces = []
    for index, (sensor, intervals) in enumerate(explanation["readings"].items()):
        color = (
            _get_color(explanation, sensor) if explanation["sensors"][sensor] == "on" else "#d5dde3"
        )
        traces.append(_plot_bands(intervals, (index - 0.25, index + 0.25), color))
    y_axis = _build_axis(
        tickvals=list(range(len(traces))),
        ticktext=list(map(_escape_label, explanation["readings"])),
        range=[len(traces) - 0.5, -0.5],
        fixedrange=True,
    )
    margin = {"l": 90, "r": 24, "t": 8, "b": 28}
    return _build_figure(
        traces, xaxis=_build_time_axis(explanation), yaxis=y_axis, showlegend=False, margin=margin
    )


def _compute_axis_ranges(own_ship: JsonObject, targets: Sequence[JsonObject]) -> list[list[float]]:
    """Return the axis ranges: the own track, plus the closest fix of each nearby target ship.

    A warning can concern a ship that is still approaching, up to _MAX_TARGET_DISTANCE away.
    """
    visible_points = points = np.column_stack([own_ship["along"], own_ship["across"]])
    for target in targets:
        fixes = np.column_stack([target["along"], target["across"]])
        distances = np.linalg.norm(fixes[:, None] - points, axis=-1).min(axis=1)
        if distances.min() < _MAX_TARGET_DISTANCE:
            visible_points = np.vstack([visible_points, fixes[distances.argmin()]])
    return np.column_stack(
        [visible_points.min(0) - _AXIS_PADDING, visible_points.max(0) + _AXIS_PADDING]
    ).tolist()


def _get_color(explanation: JsonObject, sensor: str) -> str:
    return _SENSOR_COLORS[list(explanation["sensors"]).index(sensor) % len(_SENSOR_COLORS)]


def _escape_label(sensor: str) -> str:
    """Escape the title of `sensor`, because Plotly parses HTML tags and entities in labels."""
    return html.escape(get_sensor_title(sensor), quote=False)


def _build_figure(traces: list[Figure], **layout: Any) -> Figure:
    defaults = {
        # All figures share horizontal margins, so that their time axes align.
        "margin": {"l": 90, "r": 24, "t": 30, "b": 28},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "bottom",
            "traceorder": "reversed",
        },
        "hovermode": "closest",
    }
    return {"data": traces, "layout": defaults | layout}


def _build_axis(**options: Any) -> Figure:
    return {"gridcolor": "#edf1f4", "zeroline": False, "ticklabelstandoff": 5, **options}


def _build_time_axis(explanation: JsonObject) -> Figure:
    return _build_axis(
        range=[0, explanation["duration"]], ticksuffix=" s", dtick=30, fixedrange=True
    )


def _mask_intervals(seconds: np.ndarray, intervals: Sequence[Sequence[int]]) -> np.ndarray:
    starts, ends = np.reshape(intervals, (-1, 2)).T
    return ((starts <= seconds[:, None]) & (seconds[:, None] < ends)).any(axis=1)


def _plot_track(track: JsonObject, fixes: np.ndarray | slice, name: str, marker: Figure) -> Figure:
    return {
        "name": name,
        "legendgroup": name,
        "x": track["along"][fixes].tolist(),
        "y": track["across"][fixes].tolist(),
        "customdata": track["seconds"][fixes].tolist(),
        "hovertemplate": "%{customdata:.0f} s",
        "mode": "lines+markers",
        "marker": marker,
        "line": {"color": marker["color"], "width": 1},
    }


def _plot_time_marks(track: JsonObject, explanation: JsonObject, color: str, side: str) -> Figure:
    """Mark positions at fixed times: crossing tracks are a hazard only if the times coincide."""
    times = np.arange(0, explanation["duration"], _MARKER_INTERVAL_SECONDS)
    times = times[(track["seconds"][0] <= times) & (times <= track["seconds"][-1])]
    return {
        "x": np.interp(times, track["seconds"], track["along"]).tolist(),
        "y": np.interp(times, track["seconds"], track["across"]).tolist(),
        "text": [f"{time} s" for time in times],
        "mode": "markers+text",
        "marker": {"color": "#fff", "size": 9, "line": {"color": color, "width": 2}},
        "textposition": f"{side} center",
        "textfont": {"color": color, "size": 11},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _plot_bands(
    intervals: Sequence[Sequence[int]], heights: tuple[float, float], color: str
) -> Figure:
    low, high = heights
    return {
        "x": [x for start, end in intervals for x in (start, start, end, end, None)],
        "y": [low, high, high, low, None] * len(intervals),
        "mode": "none",
        "fill": "toself",
        "fillcolor": color,
        "hoverinfo": "skip",
    }


def _plot_steps(
    explanation: JsonObject, probabilities: Sequence[float], name: str, line: Figure
) -> Figure:
    """Plot `probabilities` as a step function, with gaps at unscored time steps."""
    by_second: dict[int, float] = dict(zip(explanation["seconds"], probabilities, strict=True))
    points: list[tuple[int, float | None]] = []
    for second, probability in by_second.items():
        points.append((second, probability))
        if (next_second := second + explanation["step"]) not in by_second:
            points += [(next_second, probability), (next_second, None)]
    x, y = zip(*points, strict=True)
    return {"name": name, "x": x, "y": y, "mode": "lines", "line": line | {"shape": "hv"}}
