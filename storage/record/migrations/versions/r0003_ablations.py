"""Ablations and their runs, and the mark of a search whose driver is ablating it."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _keys() -> list[sa.Column]:
    owner = sa.ForeignKey("tidetune_searches.name", ondelete="CASCADE")
    return [
        sa.Column("search", sa.Text, owner, primary_key=True),
        sa.Column("trial", sa.Integer, primary_key=True),
        sa.Column("epochs", sa.Integer, primary_key=True),
    ]


def upgrade() -> None:
    op.add_column("tidetune_searches", sa.Column("ablating", sa.Boolean, server_default=sa.false()))
    op.create_table(
        "tidetune_ablations",
        *_keys(),
        sa.Column("layout", sa.JSON),
        sa.Column("costs", sa.JSON),
        sa.Column("device", sa.Text),
    )
    op.create_table(
        "tidetune_ablation_runs",
        *_keys(),
        sa.Column("variant", sa.Text, primary_key=True),
        sa.Column("repeat", sa.Integer, primary_key=True),
        sa.Column("state", sa.Text),
        sa.Column("scores", sa.JSON),
        sa.Column("counts", sa.JSON),
        sa.Column("best_epoch", sa.Integer),
        sa.Column("seconds", sa.Double),
        sa.Column("error", sa.Text),
    )
