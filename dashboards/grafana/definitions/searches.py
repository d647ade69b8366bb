"""The Searches dashboard: one row per search in the record."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from tidetune.dashboards.grafana import panels, queries
from tidetune.dashboards.grafana.layout import assemble_dashboard
from tidetune.dashboards.grafana.panels import build_link, build_style

_SEARCHES = f"""tidetune_report_searches
    JOIN tidetune_report_progress USING (search) JOIN tidetune_report_annotations USING (search)
    WHERE {queries.TAG_FILTER}"""

_TOTALS = f"""
    SELECT
        count(*) AS "Searches",
        count(*) FILTER (WHERE state = 'running') AS "Running",
        count(*) FILTER (WHERE verdict = 'better') AS "Better than the baseline",
        coalesce(sum(finished), 0)::float8 AS "Trials finished",
        coalesce(sum(compute_seconds), 0) AS "Compute"
    FROM {_SEARCHES}
"""

_SEARCH_LIST = f"""
    SELECT
        search AS "Search",
        array_to_string(tags, ', ') AS "Tags",
        model AS "Model",
        state AS "State",
        finished::float8 / nullif(budget, 0) AS "Progress",
        finished || ' of ' || budget AS "Trials",
        failed AS "Failed",
        metric || ' (' || direction || ')' AS "Objective",
        best AS "Best trial",
        best_score AS "Best",
        baseline_score AS "Baseline",
        (best_score - baseline_score) * CASE direction WHEN 'max' THEN 1 ELSE -1 END AS "Gain",
        verdict AS "Verdict",
        compute_seconds AS "Compute",
        created_at AS "Started",
        note AS "Note",
        error AS "Error",
        key,
        floor(date_part('epoch', created_at) - 60)::bigint || '000' AS since,
        floor(date_part('epoch', last_active_at) + 60)::bigint || '000' AS until
    FROM {_SEARCHES}
    ORDER BY created_at DESC
"""


def build_dashboard(prefix: str) -> Dashboard:
    time_query = "&from=${__data.fields.since}&to=${__data.fields.until}"
    cluster_url = queries.build_row_url("cluster", prefix) + time_query
    totals = panels.build_stat("Totals", (24, 4), _TOTALS).override_by_name(
        "Compute", build_style(unit="s")
    )
    searches = (
        queries.add_search_links(panels.build_table("Searches", (24, 18), _SEARCH_LIST), prefix)
        .description(
            "Gain is measured on the ranking data. Only the verdict accounts for variance."
        )
        .filterable(True)
        .override_by_name("Compute", build_link("Cluster activity", cluster_url))
        .override_by_name("Compute", build_style(unit="s"))
        .override_by_name("Progress", panels.build_gauge_style())
        .override_by_regexp("^(State|Verdict)$", panels.build_state_style())
        .override_by_regexp("^(Best|Baseline|Gain)$", build_style(decimals=4))
        .override_by_regexp("^(since|until)$", build_style(custom_hidden=True))
    )
    variables = [queries.build_tag_variable()]
    return assemble_dashboard(prefix, "searches", "Searches", variables, [totals, searches])
