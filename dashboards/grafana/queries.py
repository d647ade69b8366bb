"""SQL fragments and template variables shared by several dashboards.

Single-value variables are quoted in SQL, because a URL can set them to any string. Grafana quotes
multi-value variables itself; they use ARRAY because IN rejects an empty list.
"""

from grafana_foundation_sdk.builders.dashboard import QueryVariable

from tidetune.dashboards.grafana import panels
from tidetune.dashboards.grafana.layout import build_variable
from tidetune.dashboards.urls import get_dashboard_path

SEARCH_FILTER = "search = (SELECT search FROM tidetune_report_searches WHERE key = '${search}')"

# Matches the searches that have every selected tag. No key starts with a dash, as `-any` does.
TAG_FILTER = """ARRAY[${tags}]::text[] <@ ARRAY(
    SELECT tidetune_key(tag) FROM unnest(tags) AS tag UNION ALL SELECT '-any'
)"""

TRIAL_LABEL = (
    "'#' || number || CASE WHEN is_baseline THEN ' baseline' ELSE '' END"
    " || CASE WHEN is_best THEN ' best' ELSE '' END"
)

# For a row of tidetune_report_prunings. Scores are rounded to six significant digits.
PRUNING_REASON = """CASE
    WHEN epoch IS NULL THEN 'The reason was not recorded.'
    WHEN cutoff IS NULL
    THEN concat('At epoch ', epoch, ', among ', trial_count, ' trials: ', reason, '.')
    ELSE concat('At epoch ', epoch, ', its score of ', trim(to_char(score, '9.99999EEEE'))::float8,
        ' missed the cut-off of ', trim(to_char(cutoff, '9.99999EEEE'))::float8,
        ' among ', trial_count, ' trials: ', reason, '.')
END"""


def match_variable(expression: str, variable_name: str) -> str:
    return f"{expression}::text = ANY(ARRAY[${{{variable_name}}}]::text[])"


def cast_to_float(value: str) -> str:
    """Return SQL that casts the jsonb expression `value` to float8, or to null if non-numeric."""
    return f"CASE WHEN jsonb_typeof({value}) = 'number' THEN ({value})::float8 END"


def format_json(value: str) -> str:
    """Return SQL that formats the jsonb expression `value` as text, with strings unquoted.

    JSON null becomes 'null'. SQL null, which means that the value is absent, stays null.
    """
    return f"coalesce(({value}) #>> '{{}}', ({value})::text)"


def build_search_variable(condition: str = "true") -> QueryVariable:
    options_sql = f"""
        SELECT search, key
        FROM tidetune_report_searches JOIN tidetune_report_annotations USING (search)
        WHERE {condition} ORDER BY created_at DESC
    """
    return build_variable("search", "Search", options_sql)


def build_tag_variable() -> QueryVariable:
    # Grafana's own All expands to every option, which would exclude the searches without tags.
    options_sql = """
        SELECT 'any', '-any' UNION ALL (
            SELECT DISTINCT tag, tidetune_key(tag)
            FROM tidetune_report_annotations, unnest(tags) AS tag ORDER BY tag
        )
    """
    return (
        build_variable("tags", "Tags", options_sql)
        .multi(True)
        .description("Only the searches that have every selected tag.")
    )


def build_row_url(dashboard: str, prefix: str) -> str:
    """Return the URL of `dashboard` for the search in a table row's `key` column."""
    return get_dashboard_path(dashboard, prefix) + "?var-search=${__data.fields.key}"


def build_compare_link(search_url: str) -> list[panels.DynamicConfigValue]:
    """Link a trial number to Compare trials at `search_url`. Trial 0 is the baseline, if any."""
    url = search_url + "&var-trials=${__value.raw}&var-trials=0"
    return panels.build_link("Compare with trial 0", url)


def add_search_links(table: panels.table.Panel, prefix: str) -> panels.table.Panel:
    """Link the columns "Search" and "Best trial" of `table` by its `key` column, and hide that."""
    search_link = panels.build_link("Open this search", build_row_url("search", prefix))
    return (
        table.override_by_name("Search", search_link)
        .override_by_name("Best trial", build_compare_link(build_row_url("compare", prefix)))
        .override_by_name("key", panels.build_style(custom_hidden=True))
    )


# A training function may report a metric in only some epochs. Reading them all would be slow.
_EPOCH_METRICS = f"""(
    SELECT jsonb_object_keys(metrics) AS name FROM (
        SELECT metrics FROM tidetune_report_epochs WHERE {SEARCH_FILTER}
        ORDER BY trial, epoch LIMIT 200
    ) AS first_epochs
    UNION SELECT metric FROM tidetune_report_searches WHERE {SEARCH_FILTER}
) AS metric_names"""


def build_metric_variable() -> QueryVariable:
    options_sql = f"""
        SELECT name, tidetune_key(name) FROM {_EPOCH_METRICS}, tidetune_report_searches
        WHERE {SEARCH_FILTER} ORDER BY name <> metric, name
    """
    return build_variable("metric", "Curve", options_sql)


def build_learning_curves(size: panels.Size, condition: str) -> panels.trend.Panel:
    """`condition` is a SQL predicate that selects trials of the search."""
    sql = f"""
        WITH selected AS MATERIALIZED (
            SELECT number, rank, {TRIAL_LABEL} AS label FROM tidetune_report_trials
            WHERE {SEARCH_FILTER} AND ({condition})
        )
        SELECT epoch, label AS trial, (metrics ->> (
            SELECT name FROM {_EPOCH_METRICS} WHERE tidetune_key(name) = '${{metric}}'
        ))::float8 AS value
        FROM selected, LATERAL (
            SELECT epoch, metrics FROM tidetune_report_epochs
            WHERE {SEARCH_FILTER} AND trial = number OFFSET 0
        ) AS trial_epochs
        ORDER BY epoch, rank
    """
    return panels.build_pivot_trend("Learning curves: ${metric:text}", size, "epoch", sql)
