"""Explain an exported model's prediction for one row, as values and as an HTML page."""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

from tidetune.core.errors import InputError
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.utils.output_files import check_output_file
from tidetune.dashboards.explanation import SIGNATURE, write_explanation
from tidetune.maritime.explain.row_selection import RowFilter, select_row
from tidetune.search_spaces.task_spec import get_task_source
from tidetune.storage.exports import read_export, resolve_local_path


def explain_prediction(
    directory: str | Path,
    data: str | Path,
    out: str | Path,
    row_filter: RowFilter,
    *,
    without: Collection[str] = (),
    force: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the HTML page to `out` and return its values. `without` lists sensors to disable."""
    path = resolve_local_path(out)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"An explanation is an HTML page, but --out is {out}. Name a .html file.")
    check_output_file(path, overwrite, SIGNATURE.match, [directory, data])
    export, files = read_export(directory)
    if export.model not in BUILTIN_TASKS:
        raise InputError(
            f"Only {' and '.join(BUILTIN_TASKS)} models can be explained, "
            "and this is a custom task, "
            f"{export.model}. `tidetune predict` writes its predictions."
        )
    import torch

    from tidetune.inference.model import Model

    model = Model(export, files, get_task_source(export.model).load_class(), torch.device("cpu"))
    row, identity = select_row(model, str(data), row_filter, force)
    explainer = import_module(f"tidetune.maritime.explain.{model.kind}")
    values, images = explainer.explain_row(model, row, without)
    origin = {name: export.origin[name] for name in ("search", "trial")}
    explanation = {"file": str(path), "model": model.kind, **origin, "sample": identity, **values}
    write_explanation(path, explanation, images)
    return explanation
