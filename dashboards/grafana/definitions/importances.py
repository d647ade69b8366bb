"""The Search dashboard's importances, marginal effects and edge-of-range flags."""

from typing import Any

from grafana_foundation_sdk.builders.dashboard import QueryVariable
from grafana_foundation_sdk.models.common import VisibilityMode

from tidetune.dashboards.grafana import panels
from tidetune.dashboards.grafana.layout import build_variable, select_all_options
from tidetune.dashboards.grafana.panels import build_style
from tidetune.dashboards.grafana.queries import SEARCH_FILTER, format_json, match_variable

_LABEL = "name || coalesce(' (' || condition || ')', '')"

_IMPORTANCES = f"""
    SELECT {_LABEL} AS "Hyperparameter", importance AS "Importance", low AS "Low", high AS "High"
    FROM tidetune_report_importances
    WHERE {SEARCH_FILTER} ORDER BY importance DESC NULLS LAST, position
"""

_NOTES = f"""
    WITH effects AS MATERIALIZED (SELECT * FROM tidetune_report_importances WHERE {SEARCH_FILTER})
    SELECT coalesce(importance_reason, CASE
        WHEN NOT EXISTS (SELECT FROM effects) THEN 'Importances have not been computed.'
        WHEN NOT EXISTS (SELECT FROM effects WHERE low IS NOT NULL)
        THEN 'This search was recorded without intervals or marginal effects.'
        ELSE 'No optimum is at the edge of its range.'
    END) AS "Note"
    FROM tidetune_report_annotations WHERE {SEARCH_FILTER}
        AND (importance_reason IS NOT NULL OR NOT EXISTS (SELECT FROM effects WHERE edge <> ''))
    UNION ALL (
        SELECT concat('The optimum of ', {_LABEL}, ' is at the ', edge, ' edge of its range. Try [',
            suggested_low, ', ', suggested_high, '].')
        FROM effects WHERE edge <> '' ORDER BY position
    )
"""

# A marginal effect is a curve if all its values are numbers, and otherwise a list of choices.
_MARGINALS_CTE = f"""WITH marginals AS MATERIALIZED (
    SELECT *, bool_and(jsonb_typeof(value) = 'number') OVER (PARTITION BY position) AS is_curve
    FROM tidetune_report_marginals WHERE {SEARCH_FILTER}
), effects AS MATERIALIZED (
    SELECT position, {_LABEL} AS label, importance, logarithmic
    FROM tidetune_report_importances WHERE {SEARCH_FILTER}
)"""

_CURVE_OPTIONS = f"""
    {_MARGINALS_CTE}
    SELECT CASE WHEN logarithmic THEN 'log10 of ' ELSE '' END || label, position::text
    FROM effects WHERE position IN (SELECT position FROM marginals WHERE is_curve)
    ORDER BY importance DESC NULLS LAST, position
"""

_CURVE = f"""
    {_MARGINALS_CTE}
    SELECT CASE WHEN logarithmic THEN log(value::float8) ELSE value::float8 END AS x,
        score AS "Score", low AS "Low", high AS "High"
    FROM marginals JOIN effects USING (position)
    WHERE is_curve AND {match_variable("position", "effect")} ORDER BY x
"""

_CHOICES = f"""
    {_MARGINALS_CTE}
    SELECT label AS "Hyperparameter", {format_json("value")} AS "Choice",
        score AS "Score", low AS "Low", high AS "High"
    FROM marginals JOIN effects USING (position)
    WHERE NOT is_curve ORDER BY importance DESC NULLS LAST, position, point
"""


def build_effect_variable() -> QueryVariable:
    return select_all_options(build_variable("effect", "Marginal effects", _CURVE_OPTIONS))


def build_importance_panels() -> list[Any]:
    blue = {"mode": "fixed", "fixedColor": "blue"}
    description = "The surrogate model's mean score at each value, with its interval."
    return [
        panels.build_table("Importances", (10, 9), _IMPORTANCES)
        .description("Low and High bound each importance. A condition is in parentheses.")
        .min_width(70)
        .unit("percentunit")
        .decimals(1)
        .override_by_name("Importance", panels.build_gauge_style()),
        panels.build_sentences("Notes on importances and ranges", (6, 9), _NOTES),
        panels.build_table("Marginal effect of choices", (8, 9), _CHOICES)
        .description(description)
        .min_width(70)
        .decimals(4),
        panels.build_trend("Marginal effect: ${effect:text}", (24, 8), "x", _CURVE)
        .description(description)
        .show_points(VisibilityMode.NEVER)
        .override_by_name("Score", build_style(color=blue, custom_lineWidth=2))
        .override_by_regexp("^(Low|High)$", build_style(color=blue, custom_lineWidth=0))
        .override_by_name("High", build_style(custom_fillBelowTo="Low", custom_fillOpacity=20))
        .repeat("effect")
        .max_per_row(4),
    ]
