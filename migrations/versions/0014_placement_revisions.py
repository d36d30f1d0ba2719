"""The history of each placement, which starts with its current options."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"

Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "placement_revisions",
        sa.Column("placement", Name, primary_key=True),
        sa.Column("revision", sa.Integer, primary_key=True),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("saved_at", sa.BigInteger, nullable=False),
        sa.Column("note", sa.Text),
    )
    op.execute(
        "INSERT INTO placement_revisions (placement, revision, options, saved_at) "
        "SELECT name, 1, options, updated_at FROM placements"
    )
