"""The Search dashboard: the verdict, leaderboard and charts of one search."""

from typing import Any

from grafana_foundation_sdk.models.common import AxisPlacement, VisibilityMode
from grafana_foundation_sdk.models.dashboard import Dashboard

from tidetune.dashboards.grafana import panels, queries
from tidetune.dashboards.grafana.definitions import importances, leaderboard
from tidetune.dashboards.grafana.layout import (
    assemble_dashboard,
    build_variable,
    select_all_options,
)
from tidetune.dashboards.grafana.panels import build_style
from tidetune.dashboards.grafana.queries import (
    SEARCH_FILTER,
    cast_to_float,
    format_json,
    match_variable,
)

MAX_CURVES = 10

_SUMMARY = f"""
    SELECT
        state AS "State", finished || ' of ' || budget AS "Trials", verdict AS "Verdict",
        best AS "Best trial", best_score AS "Best", baseline_score AS "Baseline",
        metric || ' (' || direction || ')' AS "Objective", compute_seconds AS "Compute"
    FROM tidetune_report_searches JOIN tidetune_report_progress USING (search) WHERE {SEARCH_FILTER}
"""

_REASON = f"""
    SELECT coalesce(error, reason, 'The finalists have not been retrained.') AS "Reason"
    FROM tidetune_report_searches WHERE {SEARCH_FILTER}
"""

# Each finalist is a horizontal line through (low, difference, high); the baseline is at (0, 0).
_INTERVALS = f"""
    WITH finalists AS (
        SELECT *, (row_number() OVER (ORDER BY difference, number))::float8 AS height
        FROM tidetune_report_finalists WHERE {SEARCH_FILTER} AND low IS NOT NULL
    )
    SELECT point AS difference, '#' || number AS trial, height AS value
    FROM finalists, unnest(ARRAY[low, finalists.difference, high]) AS point
    UNION ALL SELECT 0, 'baseline', 0 WHERE EXISTS (SELECT FROM finalists)
    ORDER BY 1, 3
"""

_FINALISTS = f"""
    SELECT
        number AS "Trial", mean AS "Mean", baseline_mean AS "Baseline", difference AS "Difference",
        low AS "Low", high AS "High", level AS "Confidence"
    FROM tidetune_report_finalists WHERE {SEARCH_FILTER}
"""

_TEST_METRICS = f"""
    SELECT
        tests.metric AS "Metric",
        max(value) FILTER (WHERE number = best) AS "Best",
        max(low) FILTER (WHERE number = best) AS "Low",
        max(high) FILTER (WHERE number = best) AS "High",
        max(value) FILTER (WHERE number = baseline) AS "Baseline"
    FROM tidetune_report_tests AS tests JOIN tidetune_report_searches AS searches USING (search)
    WHERE {SEARCH_FILTER}
    GROUP BY tests.metric, searches.metric ORDER BY tests.metric <> searches.metric, tests.metric
"""

_BEST_SO_FAR = f"""
    SELECT
        number AS "Trial",
        score AS "Score",
        max(merit) OVER (ORDER BY number) * (
            SELECT CASE direction WHEN 'max' THEN 1 ELSE -1 END
            FROM tidetune_report_searches WHERE {SEARCH_FILTER}
        ) AS "Best so far"
    FROM tidetune_report_trials WHERE {SEARCH_FILTER} AND score IS NOT NULL ORDER BY number
"""

# The scatter plot of a numeric hyperparameter cannot show its null choice, so that is listed here.
_CHOICES = f"""
    WITH settings AS MATERIALIZED (
        SELECT name, position, is_numeric FROM tidetune_report_settings WHERE {SEARCH_FILTER}
    )
    SELECT
        name || ' = ' || {format_json("params -> name")} AS "Choice",
        (array_agg(score ORDER BY rank))[1] AS "Best",
        percentile_cont(0.5) WITHIN GROUP (ORDER BY score) AS "Median"
    FROM settings, (
        SELECT params, score, rank FROM tidetune_report_trials
        WHERE {SEARCH_FILTER} AND score IS NOT NULL
    ) AS scored
    WHERE params ? name AND (NOT is_numeric OR params -> name = 'null')
    GROUP BY position, 1 ORDER BY position, 1
"""

# The value is `position`, not `name`: Grafana versions quote it differently in repeated panels.
_NUMERIC_PARAMS = f"""
    SELECT CASE WHEN logarithmic THEN 'log10 of ' ELSE '' END || name, position::text
    FROM tidetune_report_settings WHERE {SEARCH_FILTER} AND is_numeric ORDER BY position
"""

_OTHER_METRICS = f"""(
    SELECT name FROM (
        SELECT jsonb_object_keys(metrics) AS name FROM tidetune_report_trials
        WHERE {SEARCH_FILTER} AND is_best
        UNION SELECT json_object_keys(objectives) FROM tidetune_report_searches
        WHERE {SEARCH_FILTER}
    ) AS names, tidetune_report_searches
    WHERE {SEARCH_FILTER} AND name <> metric
    ORDER BY objectives -> name IS NULL, name <> 'parameters', name
) AS other_metrics"""


def _build_param_query(series: str, condition: str) -> str:
    return f"""
        WITH setting AS MATERIALIZED (
            SELECT name, logarithmic FROM tidetune_report_settings
            WHERE {SEARCH_FILTER} AND {match_variable("position", "setting")}
        )
        SELECT CASE WHEN logarithmic THEN log(x) ELSE x END AS x, score AS "{series}",
            '#' || number AS "Trial"
        FROM setting, tidetune_report_trials,
            LATERAL (SELECT {cast_to_float("params -> name")} AS x) AS sampled
        WHERE {SEARCH_FILTER} AND {condition} AND score IS NOT NULL AND x IS NOT NULL
        ORDER BY number
    """


def _build_metric_query(series: str, condition: str) -> str:
    return f"""
        WITH other AS MATERIALIZED (
            SELECT name FROM {_OTHER_METRICS} WHERE tidetune_key(name) = '${{against}}'
        )
        SELECT (metrics ->> name)::float8 AS x, score AS "{series}", '#' || number AS "Trial"
        FROM other, tidetune_report_trials
        WHERE {SEARCH_FILTER} AND {condition} AND score IS NOT NULL AND metrics ->> name IS NOT NULL
        ORDER BY 1, number
    """


def _build_summary_panels() -> list[Any]:
    return [
        panels.build_stat("${search:text}", (24, 4), _SUMMARY)
        .override_by_regexp("^(Best|Baseline)$", build_style(decimals=4))
        .override_by_name("Compute", build_style(unit="s")),
        panels.build_sentences("Reason for the verdict", (24, 3), _REASON),
        panels.build_pivot_trend("Confirmation intervals", (8, 7), "difference", _INTERVALS)
        .description(
            "Each finalist minus the baseline, on new seeds. The verdict's reason says if no "
            "groups were held out, or if another trial stands in for a missing baseline."
        )
        .line_width(3)
        .show_points(VisibilityMode.ALWAYS)
        .point_size(9)
        .axis_placement(AxisPlacement.HIDDEN)
        .override_by_name(
            panels.get_pivot_key("difference", "trial"), build_style(custom_axisPlacement="bottom")
        ),
        panels.build_table("Finalists", (9, 7), _FINALISTS)
        .min_width(70)
        .override_by_regexp("^(Mean|Baseline|Difference|Low|High)$", build_style(decimals=4))
        .override_by_name("Confidence", build_style(unit="percentunit")),
        panels.build_table("Test split, with 95% intervals", (7, 7), _TEST_METRICS)
        .min_width(70)
        .decimals(4),
    ]


def _build_analysis_panels() -> list[Any]:
    curve_filter = f"rank <= {MAX_CURVES} OR is_best OR is_baseline OR state = 'running'"
    return [
        panels.build_trend("Best so far", (12, 9), "Trial", _BEST_SO_FAR)
        .override_by_name("Score", build_style(custom_drawStyle="points", custom_pointSize=5))
        .override_by_name(
            "Best so far",
            build_style(
                custom_lineInterpolation="stepAfter", custom_lineWidth=2, custom_showPoints="never"
            ),
        ),
        queries.build_learning_curves((12, 9), curve_filter).description(
            f"The top {MAX_CURVES} trials, the baseline, and running trials."
        ),
        *importances.build_importance_panels(),
        panels.build_bar_chart("Score by choice", (12, 9), "Choice", _CHOICES).decimals(3),
        panels.build_scatter(
            "Pareto front: score against ${against:text}",
            (12, 9),
            _build_metric_query("On the front", "pareto"),
            _build_metric_query("Other trials", "NOT pareto"),
        ).description("Only a multi-objective search has a Pareto front."),
        panels.build_scatter(
            "Score against ${setting:text}",
            (24, 8),
            _build_param_query("Completed", "state = 'completed'"),
            _build_param_query("Not completed", "state <> 'completed'"),
        )
        .repeat("setting")
        .max_per_row(4),
    ]


def build_dashboard(prefix: str) -> Dashboard:
    variables = [
        queries.build_search_variable(),
        queries.build_metric_variable(),
        build_variable(
            "against", "Front against", f"SELECT name, tidetune_key(name) FROM {_OTHER_METRICS}"
        ),
        select_all_options(build_variable("setting", "Hyperparameters", _NUMERIC_PARAMS)),
        importances.build_effect_variable(),
    ]
    panel_list = [
        *_build_summary_panels(),
        leaderboard.build_leaderboard(prefix),
        *_build_analysis_panels(),
        leaderboard.build_pruning_table(prefix),
        leaderboard.build_trial_table(prefix),
    ]
    return assemble_dashboard(prefix, "search", "Search", variables, panel_list)
