"""Counts that bound each user's weight, and each user's highest rating.

The aggregates are reset. A worker rebuilds them before it accepts requests.
"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "raters",
        sa.Column("user_id", NAME, primary_key=True),
        sa.Column("max_grade", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rater_counts",
        sa.Column("max_grade", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("users", sa.BigInteger, nullable=False),
    )
    op.execute("DELETE FROM item_tallies")
    op.execute("DELETE FROM daily_tallies")
    op.execute("UPDATE state SET tallied_through = 0, events = 0, users = 0")
