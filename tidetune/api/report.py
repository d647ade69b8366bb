"""Write the HTML report of one search, or the comparison of several."""

from pathlib import Path

from tidetune.dashboards.comparison import check_search_names, write_comparison
from tidetune.dashboards.report import write_report
from tidetune.storage.record.repository import RecordRepository


def report(
    *names: str,
    out: str | Path | None = None,
    overwrite: bool = False,
    store: str | Path | None = None,
    db: str | None = None,
) -> Path:
    """Write one HTML file that opens offline, and return its path.

    With several `names`, it compares those searches. `out` defaults to NAME.html for one search,
    and to comparison.html for several. `overwrite` allows replacing a file that is not a report.
    """
    check_search_names(names)
    repository = RecordRepository(store, db)
    records = [repository.open(name) for name in names]
    path = None if out is None else Path(out).expanduser()
    inputs = [repository.store.uri, (repository.redacted_url or "").removeprefix("sqlite:///")]
    if len(records) == 1:
        return write_report(records[0], path, overwrite, inputs)
    return write_comparison(records, path, overwrite, inputs)
