"""The reporting views.

They follow the current tables, so a migration that changes a column they use takes over this call.
"""

from alembic import op

from tidetune.storage.record.views import create_views

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        create_views(connection)
