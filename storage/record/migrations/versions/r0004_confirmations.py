"""The error of a failed confirmation run, and the trial count at which it was started."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("tidetune_confirmations", sa.Column("error", sa.Text))
    op.add_column("tidetune_confirmations", sa.Column("trial_count", sa.Integer))
