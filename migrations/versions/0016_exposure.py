"""The served lists that `rotation` reads, and the totals that `explore` reads."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "user_lists",
        sa.Column("id", SERIAL, primary_key=True),
        sa.Column("user_id", NAME, nullable=False),
        sa.Column("timestamp", sa.BigInteger, nullable=False, index=True),
        sa.Column("placement", NAME, nullable=False),
        sa.Column("page_start", sa.BigInteger, nullable=False),
        sa.Column("item_hashes", sa.Text, nullable=False),
        sa.Index("user_lists_by_user", "user_id", "timestamp"),
    )
    op.create_table(
        "item_trials",
        sa.Column("item_id", NAME, primary_key=True),
        sa.Column("exposure", sa.Double, nullable=False),
        sa.Column("prior_demand", sa.Double, nullable=False),
        sa.Column("viewers", sa.LargeBinary, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False, index=True),
    )
