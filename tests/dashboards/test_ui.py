"""`tidetune ui`: the server, the list of searches and live updates."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect

from tests.dashboards.browser import (
    download_csv,
    get_table,
    get_traces,
    get_trial_numbers,
    open_page,
    wait_until_drawn,
)
from tests.dashboards.factories import INJECTION_TEXT, make_annotated_search, make_search
from tests.dashboards.ui_server import serve_in_thread
from tests.runners import invoke_cli
from tidetune.dashboards.ui.cached_repository import CachedRepository
from tidetune.storage.record.repository import RecordRepository, get_record_key

RELEASE_STORE = Path(__file__).parents[1] / "fixtures/release-0.2.0/store"
UPDATE_TIMEOUT_MS = 120_000


def send_request(url, method="GET", **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def repository(record_url, tmp_path_factory):
    repository = RecordRepository(tmp_path_factory.mktemp("store"), record_url)
    search, rows = make_annotated_search(f"{INJECTION_TEXT}#?/..+")
    search.tags, search.note = [f"@{INJECTION_TEXT}"], f"={INJECTION_TEXT}"
    repository.create(search, rows)
    repository.create(*make_annotated_search("harbour"))
    repository.create(*make_search("plain"))
    yield repository
    repository.shared_database.engine.dispose()


@pytest.fixture(scope="module")
def url(repository):
    with serve_in_thread(repository) as url:
        yield url


def test_list_filters_exports_and_compares_searches(browser, url):
    odd_name = f"{INJECTION_TEXT}#?/..+"

    def get_names():
        return set(page.locator("#searches tbody a").all_text_contents())

    with open_page(browser, url) as page:
        assert get_names() == {odd_name, "harbour", "plain"}
        assert get_table(page, "#searches")[odd_name][-2:] == [
            f"@{INJECTION_TEXT}",
            f"={INJECTION_TEXT}",
        ]
        assert page.evaluate("window.hacked") is None and page.locator("b").count() == 0
        page.fill("#text", "LAST week")
        assert get_names() == {"harbour"}
        page.get_by_label("Select harbour").check()
        page.fill("#text", "")
        page.get_by_role("button", name="@it's").click()
        page.reload()
        wait_until_drawn(page)
        assert get_names() == {odd_name}
        (row,) = download_csv(page)
        assert [row[key] for key in ("name", "tags", "note")] == [
            odd_name,
            f"'@{INJECTION_TEXT}",
            f"'={INJECTION_TEXT}",
        ]

        page.check("#searches input")
        page.click("#compare")
        page.wait_for_selector("body[data-ready] #winners")
        assert get_table(page, "#winners")[""] == ["harbour", odd_name]
        link = page.locator("#winners a").last.evaluate("link => link.href")
    assert "Leaderboard" in send_request(link).text


def test_report_follows_running_search_and_keeps_the_view(browser, tmp_path):
    repository, (search, rows) = RecordRepository(tmp_path), make_search("live", 60)
    finished, _ = make_annotated_search("live")
    repository.create(replace(search, state="stopped", verdict="unconfirmed"), rows)
    writer = repository.acquire_writer("live", state="running")
    ranked = [trial for trial in writer.get_trials(ranked=True) if trial.state == "completed"]
    low_ranked = next(trial for trial in writer.get_trials(ranked=True)[35:] if trial.epochs)

    def get_view():
        return page.evaluate(
            """[location.hash, document.activeElement.id, document.activeElement.value,
                document.getElementById("leaderboard").parentElement.scrollLeft,
                Math.round(document.getElementById("leaderboard").getBoundingClientRect().top)]"""
        )

    fragment = f"only.state=%22completed%22&select={low_ranked.number}"
    with (
        serve_in_thread(repository) as url,
        open_page(browser, f"{url}report?search=live#{fragment}", width=700) as page,
    ):
        page.select_option("#curve-metric", "loss")
        page.fill("[id='min.params.lr']", "1e-9")
        page.locator("#leaderboard").evaluate("table => table.scrollIntoView({block: 'center'})")
        page.locator("#leaderboard").evaluate("table => table.parentElement.scrollTo(90, 0)")
        expected_view = get_view()
        new_trial = replace(ranked[0], number=60, score=0.99, merit=0.99)
        writer.write(new_trial, best=60, note="A note\nof two lines", effects=finished.effects)

        expect(page.locator("h1")).to_contain_text("Trial 60", timeout=UPDATE_TIMEOUT_MS)
        expect(page.locator("#precision .legend")).to_be_visible(timeout=UPDATE_TIMEOUT_MS)
        expect(page.locator("#marginal-0 .xtick").first).to_be_attached(timeout=UPDATE_TIMEOUT_MS)
        assert get_trial_numbers(page) == [60, *(trial.number for trial in ranked[:9])]
        assert get_view() == expected_view
        assert get_table(page, "#comparison")[""] == [f"#{low_ranked.number}"]
        losses = [epoch.metrics["loss"] for epoch in writer.get_epochs([low_ranked.number])]
        assert get_traces(page, "curves")[-1]["y"] == pytest.approx(losses, rel=1e-4)


def test_list_shows_new_and_unreadable_searches(browser, tmp_path):
    repository = RecordRepository(tmp_path / "store")
    with serve_in_thread(repository) as url, open_page(browser, url) as page:
        assert page.is_visible("#empty") and not (tmp_path / "store").exists()
        repository.store.put("searches/broken/record.sqlite", b"not a database" * 100)
        repository.create(*make_search("new"))
        expect(page.locator("#searches tbody a")).to_have_text(["new"], timeout=UPDATE_TIMEOUT_MS)
        assert "broken:" in page.inner_text("#errors")


def test_page_says_why_it_is_not_updating(browser, tmp_path):
    repository = RecordRepository(tmp_path)
    repository.create(*make_search("gone", 0))
    with browser.new_page() as page:
        status = expect(page.locator("#live-status"))
        with serve_in_thread(repository) as url:
            page.goto(f"{url}report?search=gone")
            repository.delete_search("gone")
            status.to_contain_text("no search named 'gone'", timeout=UPDATE_TIMEOUT_MS)
        status.to_contain_text("The server does not answer.", timeout=UPDATE_TIMEOUT_MS)


def test_searches_in_bucket_are_served_without_writes(bucket):
    repository = CachedRepository(f"{bucket}/runs")
    repository.create(*make_search("remote"))
    sizes = repository.store.list_sizes()
    with serve_in_thread(repository) as url:
        assert '"name":"remote"' in send_request(url).text
        assert "beats the baseline" in send_request(f"{url}report?search=remote").text
        assert send_request(f"{url}trial?search=remote&number=1").json()["curves"]
    assert repository.store.list_sizes() == sizes


def test_cached_list_rereads_only_changed_and_running_records(tmp_path, monkeypatch):
    repository, opened_names = CachedRepository(tmp_path), []
    for name, running_count in {"edited": 0, "idle": 0, "running": 2}.items():
        repository.create(*make_search(name, running_count=running_count))
        os.utime(tmp_path / get_record_key(name), (0, 0))
    repository.list_summaries()
    repository.acquire_writer("edited", note="new")
    open_record = repository.open
    monkeypatch.setattr(
        repository, "open", lambda name: opened_names.append(name) or open_record(name)
    )
    assert repository.list_summaries() == RecordRepository(tmp_path).list_summaries()
    assert opened_names == ["edited", "running"]


def test_unchanged_page_is_not_sent_again(url, repository):
    headers = {"If-None-Match": send_request(f"{url}report?search=plain").headers["ETag"]}
    assert send_request(f"{url}report?search=plain", headers=headers).status_code == 304
    repository.acquire_writer("plain", note="changed")
    assert send_request(f"{url}report?search=plain", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "host", "status", "message"),
    [
        ("GET", "", "localhost:9", 200, "harbour"),
        ("GET", "", "example.org", 403, "Host header"),
        ("GET", "", "localhost.example.org", 403, "Host header"),
        ("POST", "", None, 405, "read-only"),
        ("DELETE", "report?search=harbour", None, 405, "read-only"),
        ("GET", "server.py", None, 404, "no page"),
        ("GET", "report", None, 400, "1 to 20 searches"),
        ("GET", "report?search=<b>%00", None, 404, "no search named &#39;&lt;b&gt;"),
        ("GET", "trial?search=harbour&number=x", None, 400, "one integer"),
        ("GET", f"trial?search=harbour&number={10**30}", None, 404, "has no trial"),
    ],
)
def test_server_validates_method_host_and_path(url, method, path, host, status, message):
    response = send_request(url + path, method, headers={"Host": host} if host else {})
    assert response.status_code == status and message in response.text
    assert status == 200 or "Repeat of last week" not in response.text


def test_command_rejects_port_in_use(url, tmp_path):
    result = invoke_cli("ui", "--store", tmp_path, "--port", urlsplit(url).port)
    assert "Choose another port with --port" in result.expect_error()


def test_command_serves_earlier_release_unchanged_and_ends_on_interrupt(tmp_path):
    store = shutil.copytree(RELEASE_STORE, tmp_path / "store")
    files, names = read_files(store), RecordRepository(store).list_names()
    script = (
        "import atexit, sys; from tidetune.cli.main import main;"
        "atexit.register(lambda: print(sorted({'torch', 'ray'} & set(sys.modules)))); main()"
    )
    command = [sys.executable, "-c", script, "ui", "--store", store, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            url = process.stdout.readline().strip()
            assert urlsplit(url).hostname == "127.0.0.1"
            assert all(f'"name":"{name}"' in send_request(url).text for name in names)
            for query in (*names, names):
                assert send_request(f"{url}report", params={"search": query}).status_code == 200
        finally:
            process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (0, "[]\n") and "Traceback" not in stderr
    assert read_files(store) == files
