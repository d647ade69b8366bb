"""The Search dashboard's trial tables: the leaderboard, the pruned trials and the full list."""

from grafana_foundation_sdk.models.dashboard import DataTransformerConfig

from tidetune.dashboards.grafana import panels
from tidetune.dashboards.grafana.panels import build_style
from tidetune.dashboards.grafana.queries import (
    PRUNING_REASON,
    SEARCH_FILTER,
    build_compare_link,
    cast_to_float,
    format_json,
)
from tidetune.dashboards.urls import get_dashboard_path

MAX_ROWS = 100

_PIVOT_KEY = panels.get_pivot_key("trial", "name")
_TOP_TRIALS = f"""(
    SELECT * FROM tidetune_report_trials
    WHERE {SEARCH_FILTER} AND (rank <= {MAX_ROWS} OR is_best OR is_baseline)
) AS top_trials"""
_PARAMS_CTE = f"""settings AS MATERIALIZED (
    SELECT name, position, is_numeric FROM tidetune_report_settings WHERE {SEARCH_FILTER}
)"""

_RANKING = f"""
    SELECT
        number AS "{_PIVOT_KEY}",
        rank AS "Rank",
        concat_ws(', ', CASE WHEN is_best THEN 'best' END,
            CASE WHEN is_baseline THEN 'baseline' END, CASE WHEN pareto THEN 'front' END) AS "Role",
        state AS "State",
        score AS "Score",
        epochs AS "Epochs"
    FROM {_TOP_TRIALS} ORDER BY rank
"""

# Numeric and text values need separate queries: a pivot has one type, and only numbers get a color
# scale.
_NUMERIC_VALUES = f"""
    WITH {_PARAMS_CTE}
    SELECT number AS trial, name, {cast_to_float("value")} AS value
    FROM {_TOP_TRIALS}, LATERAL (
        SELECT NULL::bigint AS position,
            key || CASE WHEN params ? key THEN ' (metric)' ELSE '' END AS name, value
        FROM jsonb_each(metrics)
        WHERE key <> (SELECT metric FROM tidetune_report_searches WHERE {SEARCH_FILTER})
        UNION ALL SELECT position, name, params -> name FROM settings WHERE is_numeric
    ) AS cells
    ORDER BY position, name, rank
"""

_TEXT_VALUES = f"""
    WITH {_PARAMS_CTE}
    SELECT number AS trial, name, {format_json("params -> name")} AS value
    FROM {_TOP_TRIALS}, settings WHERE NOT is_numeric
    ORDER BY position, rank
"""

_ALL_TRIALS = f"""
    SELECT
        number AS "Trial", state AS "State", score AS "Score", best_epoch AS "Best epoch",
        epochs AS "Epochs", params::text AS "Hyperparameters", metrics::text AS "Metrics",
        checkpoint AS "Checkpoint"
    FROM tidetune_report_trials WHERE {SEARCH_FILTER} ORDER BY number
"""

_PRUNED_TRIALS = f"""
    SELECT
        number AS "Trial", epoch AS "Epoch", score AS "Score", cutoff AS "Cut-off",
        trial_count AS "Trials compared", {PRUNING_REASON} AS "Reason"
    FROM tidetune_report_prunings WHERE {SEARCH_FILTER} ORDER BY number
"""


def _build_compare_link(prefix: str) -> list[panels.DynamicConfigValue]:
    return build_compare_link(get_dashboard_path("compare", prefix) + "?${search:queryparam}")


def build_leaderboard(prefix: str) -> panels.table.Panel:
    leading_columns = (_PIVOT_KEY, "Rank", "Role", "State", "Score", "Epochs")
    column_order = {name: index for index, name in enumerate(leading_columns)}
    transformations = [
        panels.build_pivot("trial", "name", "B"),
        panels.build_pivot("trial", "name", "C"),
        DataTransformerConfig("joinByField", options={"byField": _PIVOT_KEY, "mode": "outer"}),
        DataTransformerConfig("organize", options={"indexByName": column_order}),
        DataTransformerConfig("sortBy", options={"sort": [{"field": "Rank"}]}),
    ]
    heatmap_style = build_style(
        color={"mode": "continuous-BlPu"},
        fieldMinMax=True,
        custom_cellOptions={"type": "color-background", "mode": "basic"},
    )
    return (
        panels.build_table("Leaderboard", (24, 12), _RANKING, _NUMERIC_VALUES, _TEXT_VALUES)
        .description(
            f"The top {MAX_ROWS} trials and the baseline. Each column is shaded from its minimum "
            "(blue) to its maximum (purple)."
        )
        .min_width(80)
        .transformations(transformations)
        .override_by_field_type("number", heatmap_style)
        .override_by_name(
            _PIVOT_KEY, [*build_style(displayName="Trial"), *_build_compare_link(prefix)]
        )
        .override_by_regexp(
            r"^(Rank|Epochs|Trial|trial\\name)$", build_style(custom_cellOptions={"type": "auto"})
        )
        .override_by_name("Score", build_style(decimals=4))
        .override_by_name("State", panels.build_state_style())
    )


def build_pruning_table(prefix: str) -> panels.table.Panel:
    return (
        panels.build_table("Why trials were pruned", (24, 8), _PRUNED_TRIALS)
        .filterable(True)
        .override_by_name("Trial", _build_compare_link(prefix))
        .override_by_field_type("number", build_style(custom_width=140))
        .override_by_regexp("^(Score|Cut-off)$", build_style(decimals=4))
    )


def build_trial_table(prefix: str) -> panels.table.Panel:
    return (
        panels.build_table("All trials", (24, 10), _ALL_TRIALS)
        .filterable(True)
        .override_by_name("Trial", _build_compare_link(prefix))
        .override_by_name("Score", build_style(decimals=4))
        .override_by_name("State", panels.build_state_style())
    )
