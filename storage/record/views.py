"""The reporting views that Grafana queries. They exist in PostgreSQL only."""

import hashlib
import re
from pathlib import Path
from string import Template

import sqlalchemy as sa

from tidetune.core.rows import BASELINE_TRIAL, HEARTBEAT_TIMEOUT_SECONDS, TERMINAL_STATES
from tidetune.storage.record.tables import RANKING

_BASE_DEFINITIONS = Path(__file__).with_name("views.sql").read_text()
_ANALYSIS_DEFINITIONS = Path(__file__).with_name("analysis_views.sql").read_text()
_SLUG = "[A-Za-z0-9_][A-Za-z0-9_.-]*"

BASE_VIEWS, ANALYSIS_VIEWS = (
    tuple(re.findall(r"CREATE OR REPLACE VIEW (\w+)", definitions))
    for definitions in (_BASE_DEFINITIONS, _ANALYSIS_DEFINITIONS)
)
VIEWS = BASE_VIEWS + ANALYSIS_VIEWS

# Grantee 0 is PUBLIC. Casting to regrole quotes the role's name.
_READER_ROLES_QUERY = """
    SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM pg_class, aclexplode(relacl)
    WHERE oid = ANY(CAST(:views AS regclass[])) AND privilege_type = 'SELECT'
    GROUP BY grantee HAVING count(DISTINCT oid) = cardinality(CAST(:views AS regclass[]))
"""


def get_search_key(name: str) -> str:
    """Return the same URL-safe key as the SQL function `tidetune_key(name)`."""
    if re.fullmatch(_SLUG, name):
        return name
    return "~" + hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()


def create_views(connection: sa.Connection) -> None:
    """Create or replace `BASE_VIEWS`, which require revision 0001."""
    ranking = (
        str(term.compile(connection, compile_kwargs={"literal_binds": True})) for term in RANKING
    )
    connection.exec_driver_sql(
        Template(_BASE_DEFINITIONS).substitute(
            slug=_SLUG,
            silence=HEARTBEAT_TIMEOUT_SECONDS,
            baseline=BASELINE_TRIAL,
            finished=", ".join(f"'{state}'" for state in TERMINAL_STATES),
            ranking=", ".join(ranking),
        )
    )


def create_analysis_views(connection: sa.Connection) -> None:
    """Create or replace `ANALYSIS_VIEWS`, which require revision 0005.

    Each role that was granted all of `BASE_VIEWS` is granted these too, so that an upgrade needs
    no administrator.
    """
    statements = [_ANALYSIS_DEFINITIONS]
    for role in connection.scalars(sa.text(_READER_ROLES_QUERY), {"views": list(BASE_VIEWS)}):
        statements.append(f"GRANT SELECT ON {', '.join(ANALYSIS_VIEWS)} TO {role};")
    connection.exec_driver_sql("\n".join(statements).replace("%", "%%"))
