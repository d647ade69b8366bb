"""The first tables. A released migration never changes, so this does not read `tables.py`."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

_QUERIED = sa.JSON().with_variant(JSONB(), "postgresql")


def _columns(kind: sa.types.TypeEngine, names: str, key: bool = False) -> list[sa.Column]:
    return [sa.Column(name, kind, primary_key=key) for name in names.split()]


def _child_table(name: str, keys: str, *columns: sa.Column) -> None:
    owner = sa.ForeignKey("tidetune_searches.name", ondelete="CASCADE")
    search = sa.Column("search", sa.Text, owner, primary_key=True)
    op.create_table(name, search, *_columns(sa.Integer(), keys, key=True), *columns)


def upgrade() -> None:
    op.create_table(
        "tidetune_searches",
        *_columns(sa.Text(), "name", key=True),
        *_columns(sa.Text(), "model store metric direction state data fingerprint"),
        *_columns(sa.Text(), "driver error verdict"),
        *_columns(sa.Integer(), "budget best"),
        *_columns(sa.Double(), "memory_limit created_at heartbeat_at finished_at"),
        *_columns(sa.JSON(), "spec origin objectives searched versions job"),
        *_columns(sa.JSON(), "confirmation importances screened"),
    )
    _child_table(
        "tidetune_trials",
        "number",
        *_columns(sa.Text(), "state checkpoint error node device"),
        *_columns(sa.Integer(), "best_epoch epochs"),
        *_columns(sa.BigInteger(), "seed"),
        *_columns(sa.Boolean(), "pareto"),
        *_columns(sa.Double(), "score merit started_at finished_at seconds"),
        *_columns(_QUERIED, "params metrics"),
        *_columns(sa.JSON(), "details test"),
    )
    _child_table(
        "tidetune_epochs",
        "trial epoch",
        *_columns(sa.Double(), "score seconds wait_seconds samples_per_second memory_bytes at"),
        *_columns(sa.Text(), "node device"),
        *_columns(_QUERIED, "metrics"),
    )
    _child_table(
        "tidetune_confirmations",
        "trial repeat",
        *_columns(sa.Double(), "score seconds"),
        *_columns(sa.JSON(), "resampled"),
    )
