"""Alembic's entry point. `Database.migrate` passes it a connection."""

from alembic import context

from tidetune.storage.record.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
