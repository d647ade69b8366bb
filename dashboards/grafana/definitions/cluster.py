"""The Cluster dashboard: node activity in the time range, across the selected searches."""

from grafana_foundation_sdk.models.common import GraphDrawStyle, StackingMode
from grafana_foundation_sdk.models.dashboard import Dashboard

from tidetune.dashboards.grafana import panels, queries
from tidetune.dashboards.grafana.layout import assemble_dashboard, select_all_options
from tidetune.dashboards.grafana.panels import build_style

MAX_TIMELINE_TRIALS, MAX_FAILURES = 60, 500

_SEARCH_FILTER = f"""search = ANY(ARRAY(
    SELECT search FROM tidetune_report_searches WHERE {queries.match_variable("key", "search")}
        AND created_at <= $__timeTo() AND last_active_at >= $__timeFrom()
))"""
_STEP = "($__interval_ms / 1000.0::float8)"
_EPOCHS = f"tidetune_report_epochs WHERE {_SEARCH_FILTER} AND $__unixEpochFilter(at)"
_FAILED_TRIALS = f"""tidetune_report_trials WHERE {_SEARCH_FILTER} AND $__timeFilter(last_active_at)
    AND state IN ('failed', 'diverged', 'interrupted')"""
_WAIT_FRACTION = "sum(wait_seconds) / nullif(sum(seconds), 0)"

_TRIALS_PER_HOUR = f"""
    SELECT
        to_timestamp(floor(date_part('epoch', finished_at) / {_STEP}) * {_STEP}) AS time,
        state AS metric,
        count(*) * 3600 / {_STEP} AS value
    FROM tidetune_report_trials WHERE {_SEARCH_FILTER} AND $__timeFilter(finished_at)
    GROUP BY 1, 2 ORDER BY 1, 2
"""

_DEVICES = f"""
    SELECT
        node AS "Node", device AS "Device", count(*) AS "Epochs", sum(seconds) AS "Compute",
        avg(samples_per_second) AS "Samples per second", max(memory_bytes) AS "Peak memory",
        {_WAIT_FRACTION} AS "Waiting for data"
    FROM {_EPOCHS} GROUP BY node, device ORDER BY node, device
"""

# A timeline band has a gap at any timestamp without a value, so the query emits each trial's state
# at every start and end timestamp within its duration, and null at its end.
_TIMELINE = f"""
    WITH recent AS MATERIALIZED (
        SELECT
            search || ' #' || number || coalesce(' on ' || node || ' ' || device, '') AS trial,
            state,
            date_trunc('milliseconds', started_at) AS since,
            date_trunc('milliseconds', greatest(last_active_at, started_at + '1 ms')) AS until
        FROM tidetune_report_trials
        WHERE {_SEARCH_FILTER} AND started_at <= $__timeTo() AND last_active_at >= $__timeFrom()
        ORDER BY started_at DESC LIMIT {MAX_TIMELINE_TRIALS}
    ), times AS (SELECT since AS time FROM recent UNION SELECT until FROM recent)
    SELECT time, trial, CASE WHEN time < until THEN state END AS value
    FROM times JOIN recent ON time BETWEEN since AND until ORDER BY time, trial
"""

_CAUSES = f"""
    SELECT split_part(coalesce(error, state), chr(10), 1) AS "Cause", count(*) AS "Trials"
    FROM {_FAILED_TRIALS} GROUP BY 1 ORDER BY 2 DESC, 1
"""

_FAILURES = f"""
    SELECT
        last_active_at AS "Time", search AS "Search", number AS "Trial", state AS "State",
        node AS "Node", device AS "Device", error AS "Error"
    FROM {_FAILED_TRIALS} ORDER BY 1 DESC, 2, 3 LIMIT {MAX_FAILURES}
"""


def _build_device_query(aggregate: str) -> str:
    # Labels and timestamps are computed after GROUP BY: per bucket instead of per epoch.
    return f"""
        SELECT to_timestamp(step * {_STEP}) AS time, node || ' ' || device AS metric, value
        FROM (
            SELECT floor(at / {_STEP}) AS step, node, device, {aggregate} AS value
            FROM {_EPOCHS} GROUP BY 1, 2, 3
        ) AS steps
        ORDER BY 1, 2
    """


def build_dashboard(prefix: str) -> Dashboard:
    half_width = (12, 8)
    panel_list = [
        panels.build_time_series("Trials per hour", half_width, "none", _TRIALS_PER_HOUR)
        .draw_style(GraphDrawStyle.BARS)
        .fill_opacity(70)
        .stacking(panels.common.StackingConfig().mode(StackingMode.NORMAL)),
        panels.build_time_series(
            "Samples per second",
            half_width,
            "short",
            _build_device_query("avg(samples_per_second)"),
        ).description("Mean throughput per trial."),
        panels.build_time_series(
            "Memory", half_width, "bytes", _build_device_query("max(memory_bytes)")
        ).description(
            "Maximum over trials: peak allocation on a GPU, or resident set size on a CPU."
        ),
        panels.build_time_series(
            "Time spent waiting for data",
            half_width,
            "percentunit",
            _build_device_query(_WAIT_FRACTION),
        ),
        panels.build_table("Nodes and devices", (24, 7), _DEVICES)
        .override_by_name("Compute", build_style(unit="s"))
        .override_by_name("Peak memory", build_style(unit="bytes"))
        .override_by_name("Waiting for data", build_style(unit="percentunit")),
        panels.build_timeline("Timeline of trials", (24, 14), _TIMELINE).description(
            f"The latest {MAX_TIMELINE_TRIALS} in the time range."
        ),
        panels.build_table("Causes of failure", (9, 9), _CAUSES),
        panels.build_table("Failures", (15, 9), _FAILURES)
        .description(f"The latest {MAX_FAILURES} in the time range.")
        .override_by_name("State", panels.build_state_style()),
    ]
    searches = select_all_options(queries.build_search_variable())
    return assemble_dashboard(
        prefix, "cluster", "Cluster", [searches], panel_list, show_time_picker=True
    )
