"""Time the dashboards, the report and `tidetune ui` on a search of 5,000 trials of 60 epochs.

Run as `python -m benchmarks.dashboards`. It starts its own PostgreSQL and Chromium.
The searches are synthetic. `tidetune ui` also lists 200 of them, of 50 trials each.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import Browser, Page

from tests.dashboards.browser import launch_chromium, open_page
from tests.dashboards.factories import make_annotated_search
from tests.dashboards.grafana.viewer import (
    READER_PASSWORD,
    DashboardViewer,
    connect_as_reader,
    make_query_runner,
)
from tests.servers import Postgres
from tidetune.dashboards.grafana.definitions import build_dashboards
from tidetune.dashboards.report import write_report
from tidetune.storage.record.reader import Record
from tidetune.storage.record.readonly_role import READER_ROLE, create_reader_role
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.transfer import copy_search

REPEATS = 5
LISTED_TRIAL_COUNT = 50


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_ms(function: Callable[[], object]) -> float:
    return round(1000 * statistics.median(time_call(function) for _ in range(REPEATS)), 1)


def measure_dashboards(url: str, name: str) -> dict[str, float]:
    """Each panel's time includes running all its queries sequentially and fetching their rows."""
    times: dict[str, float] = {}
    with connect_as_reader(url) as connection:
        for dashboard in build_dashboards():
            variables = {"search": name, "trials": [str(number) for number in range(10)]}
            viewer = DashboardViewer(make_query_runner(connection), dashboard, **variables)
            load_variables = partial(DashboardViewer, viewer.query, dashboard, **variables)
            times[f"{dashboard['title']}: all variables"] = measure_median_ms(load_variables)
            for panel, values in viewer.iter_panels():
                title = f"{dashboard['title']}: {panel['title']}"
                elapsed_ms = measure_median_ms(partial(viewer.query_panel, panel, values))
                times[title] = max(elapsed_ms, times.get(title, 0))
    return dict(sorted(times.items(), key=lambda pair: -pair[1]))


def get_cpu_seconds(page: Page) -> float:
    """CPU time of the process of `page`, which is less sensitive to load than wall-clock time."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    metrics = session.send("Performance.getMetrics")["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")


def get_load_seconds(page: Page) -> tuple[float, float]:
    """Return the wall and CPU seconds until every chart was drawn, from an empty browser cache."""
    ready_ms = page.evaluate("performance.getEntriesByName('ready')[0].startTime")
    return ready_ms / 1000, get_cpu_seconds(page)


def measure_report(browser: Browser, record: Record, path: Path) -> dict[str, float]:
    write_seconds = time_call(partial(write_report, record, path))
    samples = []
    for _ in range(REPEATS):
        with open_page(browser, path) as page:
            samples.append(get_load_seconds(page))
    load_times, cpu_times = zip(*samples, strict=True)
    return {
        "megabytes": round(path.stat().st_size / 1e6, 2),
        "write_seconds": round(write_seconds, 2),
        "open_seconds": round(statistics.median(load_times), 2),
        "open_processor_seconds": round(statistics.median(cpu_times), 2),
    }


def measure_served_page(browser: Browser, server: psutil.Process, url: str) -> dict[str, float]:
    samples = []
    for _ in range(REPEATS):
        start_cpu_seconds = sum(server.cpu_times()[:2])
        with open_page(browser, url) as page:
            server_cpu_seconds = sum(server.cpu_times()[:2]) - start_cpu_seconds
            table_ms = page.evaluate(
                "performance.getEntriesByType('navigation')[0].domContentLoadedEventStart"
            )
            samples.append((*get_load_seconds(page), server_cpu_seconds, table_ms / 1000))
    names = (
        "open_seconds",
        "browser_processor_seconds",
        "server_processor_seconds",
        "table_seconds",
    )
    medians = map(statistics.median, zip(*samples, strict=True))
    return {"first_open_seconds": round(samples[0][0], 2)} | {
        name: round(median, 2) for name, median in zip(names, medians, strict=True)
    }


def measure_ui(browser: Browser, *options: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "tidetune", "ui", "--port", "0", *options]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            return {
                "list": measure_served_page(browser, server, url),
                "report": measure_served_page(browser, server, f"{url}report?search=large"),
            }
        finally:
            server.terminate()


def run_benchmark(trials: int, epochs: int, searches: int) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as directory,
        Postgres() as server,
        launch_chromium() as browser,
    ):
        local_records, url = RecordRepository(directory), server.create_database()
        shared_records = RecordRepository(directory, url)
        local_records.create(
            *make_annotated_search("large", trials, epochs=epochs, cost_metric="latency_ms")
        )
        record = local_records.open("large")
        copy_seconds = time_call(partial(copy_search, record, url))
        create_reader_role(shared_records.shared_database, READER_ROLE, READER_PASSWORD)
        panel_ms = measure_dashboards(url, "large")
        for index in range(1, searches):
            search, rows = make_annotated_search(f"search-{index}", LISTED_TRIAL_COUNT)
            for records in (local_records, shared_records):
                records.create(search, rows)
        return {
            "trials": trials,
            "searches": searches,
            "epoch_rows": sum(trial.epochs for trial in record.get_trials()),
            "copy_seconds": round(copy_seconds, 1),
            "panel_ms": panel_ms,
            "report": measure_report(browser, record, Path(directory, "report.html")),
            "ui": {
                "sqlite": measure_ui(browser, "--store", directory),
                "postgresql": measure_ui(browser, "--db", url),
            },
            "hardware": f"{os.cpu_count()} cores, {platform.machine()}",
            "load": round(os.getloadavg()[0], 1),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--searches", type=int, default=200)
    print(json.dumps(run_benchmark(**vars(parser.parse_args())), indent=2))
