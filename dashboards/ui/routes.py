"""The responses of `tidetune ui`, by path. Independent of the HTTP server."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus

import plotly
from plotly.offline import get_plotlyjs

from tidetune.core.errors import InputError, StorageError
from tidetune.dashboards.comparison import MAX_SEARCH_COUNT, check_search_names, render_comparison
from tidetune.dashboards.report import render_report
from tidetune.dashboards.report.chart_data import build_trial_details
from tidetune.dashboards.templates import load_template
from tidetune.storage.record.repository import RecordRepository, UnknownSearchError

type Query = Mapping[str, Sequence[str]]

_LISTED_FIELDS = (
    *("name", "model", "state", "budget", "metric", "direction", "best", "score", "verdict"),
    *("created_at", "trials", "tags", "note"),
)


@dataclass(frozen=True)
class Resource:
    version: str
    """Changes whenever the content does, and is much cheaper to compute."""
    render: Callable[[], str]
    content_type: str = "text/html"
    status: HTTPStatus = HTTPStatus.OK


def resolve_path(repository: RecordRepository, path: str, query: Query) -> Resource:
    if path not in _ROUTES:
        return build_error_page(HTTPStatus.NOT_FOUND, f"There is no page {path}.")
    return _ROUTES[path](repository, query)


def get_error_status(error: InputError | StorageError) -> HTTPStatus:
    if isinstance(error, UnknownSearchError):
        return HTTPStatus.NOT_FOUND
    is_input_error = isinstance(error, InputError)
    return HTTPStatus.BAD_REQUEST if is_input_error else HTTPStatus.SERVICE_UNAVAILABLE


def build_error_page(status: HTTPStatus, message: str) -> Resource:
    page = load_template("ui/error.html").render(status=status, message=message)
    return Resource("", lambda: page, status=status)


def _compute_version(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]


def _list_searches(repository: RecordRepository, query: Query) -> Resource:
    errors: dict[str, str] = {}
    summaries = repository.list_summaries(lambda name, error: errors.update({name: str(error)}))
    searches = [{name: getattr(row, name) for name in _LISTED_FIELDS} for row in summaries]
    sorted_errors = sorted(errors.items())
    version = _compute_version((searches, sorted_errors))
    return Resource(
        version,
        lambda: load_template("ui/searches.html").render(
            location=repository.redacted_url or repository.store.uri,
            errors=sorted_errors,
            payload={"searches": searches, "max_selected": MAX_SEARCH_COUNT},
            live_version=version,
        ),
    )


def _get_report(repository: RecordRepository, query: Query) -> Resource:
    names = query.get("search", ())
    check_search_names(names)
    records = [repository.open(name) for name in names]
    # A summary includes the heartbeat, which every write of a search's driver updates.
    version = _compute_version([record.get_summary() for record in records])
    if len(records) == 1:
        return Resource(version, lambda: render_report(records[0], version))
    return Resource(version, lambda: render_comparison(records, version))


def _get_trial(repository: RecordRepository, query: Query) -> Resource:
    try:
        (name,), (number,) = query["search"], map(int, query["number"])
    except KeyError, ValueError:
        raise InputError("/trial needs one `search` and one integer `number`.") from None
    record = repository.open(name)
    if (trial := record.get_trial(number)) is None:
        return build_error_page(HTTPStatus.NOT_FOUND, f"The search {name} has no trial {number}.")
    content = json.dumps(build_trial_details(trial, record.get_epochs([number])))
    return Resource(_compute_version(content), lambda: content, "application/json")


def _get_plotly(repository: RecordRepository, query: Query) -> Resource:
    return Resource(plotly.__version__, get_plotlyjs, "text/javascript")


_ROUTES = {
    "/": _list_searches,
    "/report": _get_report,
    "/trial": _get_trial,
    "/plotly.min.js": _get_plotly,
}
