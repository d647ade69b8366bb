"""The Compare trials dashboard: selected trials of one search, one per column."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from tidetune.dashboards.grafana import panels, queries
from tidetune.dashboards.grafana.layout import assemble_dashboard, build_variable
from tidetune.dashboards.grafana.panels import build_style
from tidetune.dashboards.grafana.queries import (
    PRUNING_REASON,
    SEARCH_FILTER,
    TRIAL_LABEL,
    cast_to_float,
    format_json,
    match_variable,
)

_TRIAL_FILTER = match_variable("number", "trials")
_SELECTED_CTE = f"""WITH selected AS MATERIALIZED (
    SELECT *, {TRIAL_LABEL} AS trial FROM tidetune_report_trials
    WHERE {SEARCH_FILTER} AND {_TRIAL_FILTER}
)"""

_OPTIONS = f"""
    SELECT {TRIAL_LABEL} || ' (' || coalesce(round(score::numeric, 4)::text, state) || ')',
        number::text
    FROM tidetune_report_trials WHERE {SEARCH_FILTER} ORDER BY NOT is_best, NOT is_baseline, rank
"""

_TRIALS = f"""
    {_SELECTED_CTE}
    SELECT
        trial AS "Trial", rank AS "Rank", state AS "State", score AS "Score",
        best_epoch AS "Best epoch", epochs AS "Epochs", seconds AS "Compute",
        node || ' ' || device AS "Device", error AS "Error", (
            SELECT {PRUNING_REASON} FROM tidetune_report_prunings
            WHERE search = selected.search AND number = selected.number
        ) AS "Pruning"
    FROM selected ORDER BY rank
"""

# A conditional hyperparameter that is inactive in some trials also counts as differing.
_DIFFERENCES = f"""
    {_SELECTED_CTE}, differing AS (
        SELECT key AS hyperparameter FROM selected, jsonb_each(params) GROUP BY key
        HAVING count(DISTINCT value) > 1 OR count(*) < (SELECT count(*) FROM selected)
            OR (SELECT count(*) FROM selected) = 1
    )
    SELECT hyperparameter, trial,
        coalesce(({cast_to_float("params -> hyperparameter")})::text,
            {format_json("params -> hyperparameter")}, '-') AS value
    FROM differing, selected ORDER BY hyperparameter, rank
"""

_METRICS = f"""
    {_SELECTED_CTE}
    SELECT key AS metric, trial, {cast_to_float("value")} AS value
    FROM selected, jsonb_each(metrics) ORDER BY key, rank
"""

_CLASSES = f"""
    {_SELECTED_CTE}
    SELECT class || ': ' || metric AS class, trial, value
    FROM selected, LATERAL (
        SELECT class, metric, value FROM tidetune_report_classes
        WHERE search = selected.search AND number = selected.number OFFSET 0
    ) AS results
    ORDER BY 1, rank
"""

_CHECKPOINTS = f"""
    {_SELECTED_CTE}
    SELECT trial AS "Trial", coalesce(checkpoint, 'not retained') AS "Checkpoint"
    FROM selected ORDER BY rank
"""


def build_dashboard(prefix: str) -> Dashboard:
    variables = [
        queries.build_search_variable(),
        build_variable("trials", "Trials", _OPTIONS).multi(True),
        queries.build_metric_variable(),
    ]
    panel_list = [
        panels.build_table("Trials", (24, 6), _TRIALS)
        .override_by_name("State", panels.build_state_style())
        .override_by_name("Score", build_style(decimals=4))
        .override_by_name("Compute", build_style(unit="s")),
        panels.build_comparison(
            "Differing hyperparameters", (12, 10), "hyperparameter", _DIFFERENCES
        ).description("With one trial selected, all of its hyperparameters."),
        queries.build_learning_curves((12, 10), _TRIAL_FILTER),
        panels.build_comparison("Validation metrics", (12, 10), "metric", _METRICS).decimals(4),
        panels.build_comparison("Per-class results", (12, 10), "class", _CLASSES).decimals(4),
        panels.build_table("Checkpoints", (24, 6), _CHECKPOINTS).override_by_name(
            "Trial", build_style(custom_width=180)
        ),
    ]
    return assemble_dashboard(prefix, "compare", "Compare trials", variables, panel_list)
