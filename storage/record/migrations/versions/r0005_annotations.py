"""A search's tags, note and importance analysis, a trial's pruning reason, and their views."""

import sqlalchemy as sa
from alembic import op

from tidetune.storage.record.views import create_analysis_views, create_views

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("tidetune_searches", sa.Column("tags", sa.JSON, server_default="[]"))
    op.add_column("tidetune_searches", sa.Column("note", sa.Text))
    op.add_column("tidetune_searches", sa.Column("effects", sa.JSON))
    op.add_column("tidetune_trials", sa.Column("pruning", sa.JSON))
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        create_views(connection)
        create_analysis_views(connection)
