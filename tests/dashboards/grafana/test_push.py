"""`dashboards push`, against a fake Grafana and, if GRAFANA_URL is set, a real server."""

import json
import os
import time

import pytest

from tests import servers
from tests.dashboards.cli_runner import run_cli
from tests.dashboards.grafana import contracts
from tests.dashboards.grafana.fake_server import TOKEN, FakeGrafana
from tests.dashboards.grafana.searches import get_search_selection
from tests.dashboards.grafana.viewer import (
    READER_PASSWORD,
    SECONDS_PER_DAY,
    DashboardViewer,
    connect_as_reader,
)
from tidetune.core.errors import InputError, StorageError, UnavailableError
from tidetune.dashboards.grafana.checksums import add_dashboard_checksum
from tidetune.dashboards.grafana.client import GrafanaClient
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.dashboards.grafana.push import push_dashboards
from tidetune.storage.record.database import parse_url


@pytest.fixture
def grafana(monkeypatch):
    monkeypatch.setenv("GRAFANA_TOKEN", TOKEN)
    with FakeGrafana("/grafana") as server:
        yield server


def run_push(url, db, **options):
    def fail_on_other_warning(warning):
        assert "inherits PUBLIC's privileges" in warning

    return push_dashboards(url, db, None, warn=fail_on_other_warning, **options)


def push_and_query_every_panel(url, record_url):
    """Uses and then deletes the "tidetune-test" UIDs, so existing dashboards are unaffected."""
    prefix, client = "tidetune-test", GrafanaClient(url)
    time_range = {
        "from": f"{1000 * (time.time() - SECONDS_PER_DAY):.0f}",
        "to": f"{1000 * (time.time() + 7200):.0f}",
    }

    def run_query(sql, sql_format="table"):
        target = {"refId": "A", "datasource": {"uid": prefix}, "rawSql": sql, "format": sql_format}
        target |= {"intervalMs": 60_000, "maxDataPoints": 100}
        result = client.send_request("POST", "/ds/query", time_range | {"queries": [target]})[
            "results"
        ]["A"]
        assert "error" not in result
        frame = result["frames"][0]
        names = [field["name"] for field in frame["schema"]["fields"]]
        rows = zip(*frame["data"]["values"], strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]

    try:
        assert run_push(url, record_url, prefix=prefix) == run_push(url, record_url, prefix=prefix)
        for dashboard in build_dashboards(prefix):
            stored = client.get_resource(f"/dashboards/uid/{dashboard['uid']}")["dashboard"]
            assert len(stored["panels"]) == len(dashboard["panels"])
            viewer = DashboardViewer(
                run_query, dashboard, search=get_search_selection(dashboard, "two-objectives")
            )
            for panel, values in viewer.iter_panels():
                viewer.query = lambda sql, sql_format=panel["targets"][0]["format"]: run_query(
                    sql, sql_format
                )
                assert all(viewer.query_panel(panel, values)), panel["title"]
    finally:
        for path in (f"/folders/{prefix}", f"/datasources/uid/{prefix}"):
            client.send_request("DELETE", path, ignore_status=404)


@pytest.mark.grafana
@pytest.mark.skipif(not os.environ.get("GRAFANA_URL"), reason="GRAFANA_URL is not set")
def test_panels_return_rows_on_real_server(records, record_url):
    push_and_query_every_panel(os.environ["GRAFANA_URL"], record_url)


def test_panels_return_rows_through_pushed_datasource(grafana, records, record_url):
    push_and_query_every_panel(grafana.url, record_url)


@contracts.requires_contracts
def test_requests_match_api_specification(grafana, database):
    run_push(grafana.url, database)
    run_push(grafana.url, database)
    assert {method for method, _, _ in grafana.requests} == {"GET", "POST", "PUT"}
    for request in grafana.requests:
        contracts.validate_request(*request)


def test_push_prints_urls_without_secrets(grafana, database, monkeypatch):
    monkeypatch.setenv("TIDETUNE_READER_PASSWORD", READER_PASSWORD)
    result = run_cli("dashboards", "push", "--url", grafana.url, "--db", database)
    assert "can also create temporary tables, create large objects." in result.stderr
    assert result.stdout.splitlines() == [
        f"{dashboard['title']}: {grafana.url}/d/{dashboard['uid']}"
        for dashboard in build_dashboards()
    ]
    assert [entry["dashboard"] for entry in grafana.dashboards.values()] == build_dashboards()
    assert grafana.datasources["tidetune"]["user"] == "tidetune_reader"
    assert parse_url(database).password not in json.dumps(grafana.requests)


def test_push_keeps_edits_unless_overwrite(grafana, database):
    arguments = "dashboards", "push", "--url", grafana.url, "--db", database
    run_cli(*arguments)
    edited = grafana.dashboards["tidetune-search"]["dashboard"]
    edited["panels"][0]["title"] = "Mine"
    grafana.datasources["tidetune"]["jsonData"]["maxOpenConns"] = 3
    outdated = grafana.dashboards["tidetune-compare"]
    outdated["dashboard"] = add_dashboard_checksum(outdated["dashboard"] | {"panels": []})
    outdated["dashboard"] |= {"id": 7, "version": 2}

    skipped = run_cli(*arguments).stderr.splitlines()
    assert [line.partition(",")[0] for line in skipped] == [
        "Skipped the data source tidetune",
        f"Skipped the dashboard {edited['title']!r}",
    ]
    assert grafana.dashboards["tidetune-search"]["dashboard"]["panels"][0]["title"] == "Mine"
    assert grafana.datasources["tidetune"]["jsonData"]["maxOpenConns"] == 3
    assert grafana.dashboards["tidetune-compare"]["dashboard"]["panels"]

    assert "Skipped" not in run_cli(*arguments, "--overwrite").stderr
    assert [entry["dashboard"] for entry in grafana.dashboards.values()] == build_dashboards()
    assert grafana.datasources["tidetune"]["jsonData"]["maxOpenConns"] == 10


def test_server_side_migration_is_not_an_edit(grafana, database, monkeypatch):
    get_response = grafana.get_response

    def migrate_dashboard(method, path, body, authorization):
        if path.endswith("/dashboards/db"):
            body["dashboard"]["schemaVersion"] = 99
        return get_response(method, path, body, authorization)

    monkeypatch.setattr(grafana, "get_response", migrate_dashboard)
    assert run_push(grafana.url, database) == run_push(grafana.url, database)


def test_push_updates_address_of_unedited_datasource(grafana, database):
    push_dashboards(grafana.url, database, f"127.0.0.1:{servers.find_free_port()}", print)
    run_push(grafana.url, database)
    assert grafana.datasources["tidetune"]["url"].endswith(f":{parse_url(database).port}")


def test_push_to_second_server_preserves_first_login(grafana, database):
    run_push(grafana.url, database)
    with FakeGrafana() as second:
        run_push(second.url, database)
    assert GrafanaClient(grafana.url).send_request("GET", "/datasources/uid/tidetune/health") == {}


def test_push_without_createrole_uses_existing_reader(grafana, postgres, database, monkeypatch):
    name = parse_url(database).database
    postgres.execute_sql(f"CREATE ROLE {name} LOGIN PASSWORD 'own'")
    postgres.execute_sql(f"ALTER DATABASE {name} OWNER TO {name}")
    unprivileged_url = (
        parse_url(database).set(username=name, password="own").render_as_string(False)
    )
    with pytest.raises(InputError, match=r"administrator run `tidetune dashboards reader`"):
        run_push(grafana.url, unprivileged_url)

    # CREATEROLE without SUPERUSER, as on a managed PostgreSQL service.
    postgres.execute_sql(f"ALTER ROLE {name} CREATEROLE")
    warnings = []
    push_dashboards(grafana.url, unprivileged_url, None, warnings.append)
    assert ["create large objects." in warning for warning in warnings] == [True]
    postgres.execute_sql(f"ALTER ROLE {name} NOCREATEROLE")

    monkeypatch.setenv("TIDETUNE_READER_PASSWORD", READER_PASSWORD)
    run_cli("dashboards", "reader", "--db", database)
    run_push(grafana.url, unprivileged_url)
    with connect_as_reader(database) as connection:
        assert connection.execute("SELECT * FROM tidetune_report_trials").fetchall() == []


def test_push_warns_about_unreachable_database(grafana, database):
    warnings, closed_address = [], f"127.0.0.1:{servers.find_free_port()}"
    assert len(push_dashboards(grafana.url, database, closed_address, warnings.append)) == 5
    _, warning = warnings
    assert closed_address in warning
    assert "--db-address" in warning


def test_rejected_token_error_omits_token(grafana, database, monkeypatch):
    monkeypatch.setenv("GRAFANA_TOKEN", "glsa_expired")
    result = run_cli("dashboards", "push", "--url", grafana.url, "--db", database, exit_code=2)
    assert "rejected the token. Set GRAFANA_TOKEN" in result.stderr
    assert "glsa_expired" not in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("token", ["", "two\nlines", "naïve"])
def test_malformed_token_is_not_sent(grafana, monkeypatch, token):
    monkeypatch.setenv("GRAFANA_TOKEN", token)
    with pytest.raises(InputError, match="token is missing or malformed"):
        run_push(grafana.url, None)
    assert not grafana.requests


@pytest.mark.parametrize(
    ("response", "error_type", "message"),
    [
        ((403, {"message": "Permission denied"}), InputError, "Admin role"),
        ((500, {"message": "database is locked"}), StorageError, "database is locked"),
        ((200, "<html>Welcome</html>"), InputError, "non-Grafana response"),
        ((404, "<html>No such message</html>"), InputError, "non-Grafana response"),
        ((404, "<html>Nothing</html>"), InputError, "non-Grafana response"),
        ((301, ""), InputError, "redirects"),
        ((200, {"readOnly": True}), InputError, "provisioning files"),
    ],
)
def test_unexpected_response_raises_specific_error(grafana, response, error_type, message):
    grafana.fixed_response = response
    with pytest.raises(error_type, match=message):
        run_push(grafana.url, None)


def test_push_rejects_invalid_url_or_database(grafana):
    with pytest.raises(UnavailableError, match=r"Cannot reach Grafana at http://127\.0\.0\.1"):
        run_push(f"http://me:secret@127.0.0.1:{servers.find_free_port()}", None)
    for url in ("127.0.0.1:3000", "http://127.0.0.1:port", "http://[", "ftp://127.0.0.1"):
        with pytest.raises(InputError, match="http://HOST:3000"):
            run_push(url, None)
    for db in (None, "sqlite:///record.sqlite"):
        with pytest.raises(InputError, match="tidetune record copy"):
            run_push(grafana.url, db)
    assert not grafana.folders
