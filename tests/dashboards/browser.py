"""Launches Chromium from PATH, falling back to Playwright's build, which is downloaded once."""

import csv
import os
import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin

from playwright.sync_api import sync_playwright

_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome")
# Disable DNS resolution and background requests: neither the pages nor Chromium need them.
_OFFLINE_ARGS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"width": 390, "has_touch": True, "is_mobile": True}


def _find_executable():
    return next(filter(None, map(shutil.which, _EXECUTABLES)), None)


def _install_chromium():
    """Use apt as root on Debian, whose minimal image lacks the libraries for Playwright's build."""
    if os.geteuid() == 0 and platform.freedesktop_os_release()["ID"] == "debian":
        commands = [["apt-get", "update"], ["apt-get", "install", "--yes", "chromium"]]
    else:
        commands = [[sys.executable, "-m", "playwright", "install", "chromium"]]
    for command in commands:
        subprocess.run(command, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        if not _find_executable() and not Path(playwright.chromium.executable_path).exists():
            _install_chromium()
        browser = playwright.chromium.launch(executable_path=_find_executable(), args=_OFFLINE_ARGS)
        yield browser
        browser.close()


def wait_until_drawn(page):
    page.wait_for_selector("body[data-ready]")


@contextmanager
def open_page(browser, location, width=1320, **options):
    """Yield the page at `location`, a path or a loopback URL, once rendered.

    Fail on any error or warning, and on a request to anywhere but that file or server.
    """
    page, errors = browser.new_page(viewport={"width": width, "height": 900}, **options), []
    url = location.as_uri() if isinstance(location, Path) else location
    allowed_prefix = url if isinstance(location, Path) else urljoin(url, "/")
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console",
        lambda message: message.type in ("error", "warning") and errors.append(message.text),
    )
    page.on(
        "request",
        lambda request: request.url.startswith(allowed_prefix) or errors.append(request.url),
    )
    try:
        page.goto(url)
        wait_until_drawn(page)
        yield page
    finally:
        page.close()
        assert not errors, errors


def get_traces(page, chart):
    return page.evaluate("id => document.getElementById(id).data", chart)


def get_trial_numbers(page):
    rows = page.locator("#leaderboard tbody tr")
    return rows.evaluate_all("rows => rows.map(row => Number(row.dataset.trial))")


def get_card_titles(page):
    return set(page.locator(".card:visible h2").all_inner_texts())


def get_table(page, selector):
    """Return the text of each row's other cells, by the text of its first cell."""
    rows = page.locator(f"{selector} tr")
    cells = rows.evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent.trim()))")
    return {name: values for name, *values in cells}


def download_csv(page):
    with page.expect_download() as download:
        page.click("#download-csv")
    with open(download.value.path(), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def has_horizontal_overflow(page):
    width = page.evaluate("document.documentElement.scrollWidth")
    return width > page.viewport_size["width"]


def swipe_up(page, selector):
    """Swipe up from the middle of `selector`, and return the pixels that the page scrolled."""
    page.locator(selector).evaluate("element => element.scrollIntoView({block: 'center'})")
    start_offset, box = page.evaluate("scrollY"), page.locator(selector).bounding_box()
    x, y = box["x"] + 0.6 * box["width"], box["y"] + 0.6 * box["height"]
    session = page.context.new_cdp_session(page)
    for step in range(5):
        event = {"type": "touchMove" if step else "touchStart"}
        session.send(
            "Input.dispatchTouchEvent", event | {"touchPoints": [{"x": x, "y": y - 30 * step}]}
        )
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    distance = page.evaluate("scrollY") - start_offset
    session.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    return distance
