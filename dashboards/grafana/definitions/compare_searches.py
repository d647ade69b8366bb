"""The Compare searches dashboard. Its SQL follows `tidetune.analysis.comparison`."""

from typing import Any

from grafana_foundation_sdk.models.common import LineInterpolation, VisibilityMode
from grafana_foundation_sdk.models.dashboard import Dashboard

from tidetune.dashboards.grafana import panels, queries
from tidetune.dashboards.grafana.layout import (
    assemble_dashboard,
    build_variable,
    select_all_options,
)
from tidetune.dashboards.grafana.panels import build_style
from tidetune.dashboards.grafana.queries import cast_to_float, format_json, match_variable

MAX_SEARCHES = 10

_SELECTED_CTE = f"""WITH selected AS MATERIALIZED (
    SELECT *, row_number() OVER (ORDER BY created_at DESC, search) AS position,
        count(*) OVER () AS selected_count
    FROM tidetune_report_searches WHERE {match_variable("key", "search")}
    ORDER BY position LIMIT {MAX_SEARCHES}
)"""


def _select_per_search(view: str, condition: str = "true") -> str:
    """Return a lateral subquery of `view`. OFFSET 0 stops it from reading unselected searches."""
    return f"""LATERAL (
        SELECT * FROM tidetune_report_{view} WHERE search = selected.search AND {condition} OFFSET 0
    )"""


_COMPARABILITY = f"""
    {_SELECTED_CTE}, summary AS (
        SELECT
            count(*) AS search_count,
            max(selected_count) AS selected_count,
            CASE
                WHEN bool_or(fingerprint IS NULL)
                THEN 'The data may differ: no dataset is recorded for ' || string_agg(
                    search, ', ' ORDER BY position) FILTER (WHERE fingerprint IS NULL) || '.'
                WHEN count(DISTINCT fingerprint) > 1
                THEN 'The data differ, by fingerprint: ' || string_agg(
                    search || ' has ' || left(fingerprint, 12), '; ' ORDER BY position) || '.'
            END AS data_reason,
            CASE WHEN count(DISTINCT (objectives::jsonb, metric)) > 1
                THEN 'The objectives differ: ' || string_agg(
                    search || ' has ' || (settings ->> 'objective'), '; ' ORDER BY position) || '.'
            END AS objective_reason,
            CASE WHEN bool_or(skips_confirmation) AND NOT bool_and(skips_confirmation)
                THEN 'The validation groups differ: with `confirm: false` (' || string_agg(
                    search, ', ' ORDER BY position) FILTER (WHERE skips_confirmation)
                    || '), trials are scored on all of them, and otherwise on half.'
            END AS group_reason
        FROM selected, LATERAL (
            SELECT jsonb_object_agg(name, value) AS settings,
                bool_or(name = 'confirm' AND value IN ('null', 'false')) AS skips_confirmation
            FROM tidetune_report_origins WHERE search = selected.search AND section = 'settings'
        ) AS origin
    )
    SELECT statement AS "Statement" FROM summary, unnest(ARRAY[
        CASE
            WHEN search_count = 1 THEN 'Select two or more searches.'
            WHEN coalesce(data_reason, objective_reason, group_reason) IS NULL
            THEN 'Scores are comparable: these searches have the same data and objectives.'
            ELSE 'Scores are not comparable. ' || coalesce(
                nullif(concat_ws(' ', data_reason, objective_reason), ''), group_reason)
        END,
        CASE WHEN selected_count > search_count
            THEN concat('Showing the latest ', search_count, ' of ', selected_count, ' searches.')
        END
    ]) AS statement
    WHERE search_count > 0 AND statement IS NOT NULL
"""

_WINNERS = f"""
    {_SELECTED_CTE}
    SELECT
        selected.search AS "Search", state AS "State",
        selected.metric || ' (' || direction || ')' AS "Objective", best AS "Best trial",
        best_score AS "Best", baseline_score AS "Baseline", verdict AS "Verdict",
        value AS "Test", low AS "Low", high AS "High", compute_seconds AS "Compute",
        array_to_string(tags, ', ') AS "Tags", note AS "Note",
        coalesce(error, reason) AS "Reason", key
    FROM selected
        JOIN tidetune_report_annotations USING (search)
        CROSS JOIN {_select_per_search("progress")} AS progress
        LEFT JOIN {_select_per_search("tests", "number = best AND metric = selected.metric")}
            AS tests ON true
    ORDER BY position
"""

_PAIRS = f"""
    {_SELECTED_CTE}
    SELECT
        selected.search AS "Search", other.search AS "Minus",
        difference AS "Difference", low AS "Low", high AS "High", group_count AS "Test groups",
        coalesce(pairs.reason, better || ' is better.', 'Neither is clearly better.') AS "Result"
    FROM selected JOIN selected AS other ON selected.position < other.position,
        {_select_per_search("pairs", "other_search = other.search")} AS pairs
    ORDER BY difference IS NULL, selected.position, other.position
"""

# A trial's compute counts when it ends. Only improvements and the total are points.
_BEST_SO_FAR = f"""
    {_SELECTED_CTE}
    SELECT compute, selected.search || ' (' || metric || ')' AS search,
        best_merit * CASE direction WHEN 'max' THEN 1 ELSE -1 END AS value
    FROM selected, LATERAL (
        SELECT
            sum(seconds) OVER by_end AS compute,
            max(merit) OVER by_end AS best_merit,
            max(merit) OVER (by_end ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
                AS earlier_merit,
            lead(number) OVER by_end IS NULL AS is_last
        FROM tidetune_report_trials WHERE search = selected.search
        WINDOW by_end AS (ORDER BY finished_at, number)
    ) AS points
    WHERE best_merit > coalesce(earlier_merit, '-Infinity') OR is_last AND best_merit IS NOT NULL
    ORDER BY compute, position, best_merit
"""

_WINNER_EPOCHS = f"selected, {_select_per_search('epochs', 'trial = best')} AS epochs"

_METRIC_OPTIONS = f"""
    {_SELECTED_CTE}
    SELECT 'the objective', '-objective' WHERE EXISTS (SELECT FROM selected)
    UNION ALL (
        SELECT DISTINCT name, tidetune_key(name)
        FROM {_WINNER_EPOCHS}, jsonb_object_keys(metrics) AS name ORDER BY name
    )
"""

_CURVES = f"""
    {_SELECTED_CTE}
    SELECT epoch, selected.search || ' #' || best || ' (' || name || ')' AS search, value
    FROM {_WINNER_EPOCHS}, LATERAL (
        SELECT metric AS name, score AS value WHERE '-objective' = '${{metric}}'
        UNION ALL SELECT key, {cast_to_float("value")} FROM jsonb_each(metrics)
        WHERE tidetune_key(key) = '${{metric}}'
    ) AS points
    ORDER BY epoch, position
"""

_TEST_METRICS = f"""
    {_SELECTED_CTE}
    SELECT tests.metric, selected.search, value
    FROM selected, {_select_per_search("tests", "number = best")} AS tests
    ORDER BY position, tests.metric <> selected.metric, tests.metric
"""


def _build_difference_query(row: str, entries_sql: str) -> str:
    """`entries_sql` selects `position`, `rank`, `name` and `value` from `selected`.

    Values are compared as JSON text, in which 1 and 1.0 differ. An absent value equals null.
    """
    return f"""
        {_SELECTED_CTE}, entries AS MATERIALIZED ({entries_sql}), cells AS (
            SELECT rank, name, position, search, value, coalesce(value::text, 'null') AS json_text
            FROM selected CROSS JOIN (SELECT DISTINCT rank, name FROM entries) AS names
                LEFT JOIN entries USING (position, rank, name)
        )
        SELECT name AS {row}, search, coalesce({format_json("value")}, '-') AS value FROM cells
        WHERE name IN (SELECT name FROM cells GROUP BY name HAVING count(DISTINCT json_text) > 1)
        ORDER BY rank, name, position
    """


_ORIGIN_ENTRIES = f"""
    SELECT position, section || ': ' || name AS name, value,
        array_position(ARRAY['data', 'space', 'settings', 'code', 'versions'], section) AS rank
    FROM selected, {_select_per_search("origins")} AS origins
"""

_PARAM_ENTRIES = f"""
    SELECT position, param.key AS name, param.value, 0 AS rank
    FROM selected, {_select_per_search("trials", "is_best")} AS winners, jsonb_each(params) AS param
"""


def _build_result_panels(prefix: str) -> list[Any]:
    return [
        panels.build_sentences("Comparability", (24, 4), _COMPARABILITY),
        queries.add_search_links(panels.build_table("Winners", (24, 8), _WINNERS), prefix)
        .description(
            "Best and Baseline are validation scores. Low and High are the 95% interval of Test, "
            "the winner's score on the test split."
        )
        .min_width(80)
        .override_by_regexp("^(State|Verdict)$", panels.build_state_style())
        .override_by_regexp("^(Best|Baseline|Test|Low|High)$", build_style(decimals=4))
        .override_by_name("Compute", build_style(unit="s")),
        panels.build_table("Paired test differences, with 95% intervals", (24, 7), _PAIRS)
        .description(
            "One winner's test score minus another's. The interval covers the sampling of test "
            "groups for these two checkpoints, not training seeds, and is not adjusted for the "
            "number of pairs."
        )
        .override_by_regexp("^(Difference|Low|High)$", build_style(decimals=4, custom_width=110))
        .override_by_name("Result", panels.build_wrap_style()),
        panels.build_pivot_trend(
            "Best so far against compute", (12, 10), "compute", _BEST_SO_FAR, "search"
        )
        .description("Compute is the time in trials' epochs, without screening or confirmation.")
        .line_interpolation(LineInterpolation.STEP_AFTER)
        .line_width(2)
        .show_points(VisibilityMode.ALWAYS)
        .override_by_name(panels.get_pivot_key("compute", "search"), build_style(unit="s")),
        panels.build_pivot_trend(
            "Winners' curves: ${metric:text}", (12, 10), "epoch", _CURVES, "search"
        ),
    ]


def _build_difference_panels() -> list[Any]:
    origins_sql = _build_difference_query("item", _ORIGIN_ENTRIES)
    params_sql = _build_difference_query("hyperparameter", _PARAM_ENTRIES)
    origins_title = "What differs in data, space, settings, code and versions"
    return [
        panels.build_comparison(origins_title, (24, 11), "item", origins_sql, "search"),
        panels.build_comparison(
            "Winners' differing hyperparameters", (12, 10), "hyperparameter", params_sql, "search"
        ),
        panels.build_comparison(
            "Winners' test metrics", (12, 10), "metric", _TEST_METRICS, "search"
        ).decimals(4),
    ]


def build_dashboard(prefix: str) -> Dashboard:
    variables = [
        queries.build_tag_variable(),
        select_all_options(queries.build_search_variable(queries.TAG_FILTER)),
        build_variable("metric", "Curve", _METRIC_OPTIONS),
    ]
    panel_list = [*_build_result_panels(prefix), *_build_difference_panels()]
    return assemble_dashboard(prefix, "compare-searches", "Compare searches", variables, panel_list)
