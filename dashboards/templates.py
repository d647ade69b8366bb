"""The Jinja environment for self-contained HTML pages."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup
from plotly.offline import get_plotlyjs

_DIRECTORY = Path(__file__).parent


@cache
def load_template(name: str, **filters: Callable) -> Template:
    """Load template `name`, relative to this package, with autoescaping enabled.

    A page that is rendered with a `live_version` belongs to `tidetune ui`, and polls for changes.
    """
    environment = Environment(
        loader=FileSystemLoader(_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(filters)
    environment.globals.update(
        read_assets=_read_assets, get_plotlyjs=get_plotlyjs, live_version=None
    )
    return environment.get_template(name)


def _read_assets(directory: str, *names: str) -> Markup:
    """Concatenate the scripts or style sheets `names`, without parsing them as templates."""
    paths = (_DIRECTORY / directory / name for name in names)
    return Markup("\n".join(path.read_text(encoding="utf-8") for path in paths))
