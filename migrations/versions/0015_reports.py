"""Attributed sales, the deletions of each placement name, and an experiment's base options.

A worker fills `placement_sales` for the existing clicks in the background.
"""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "placement_sales",
        sa.Column("event", SERIAL, primary_key=True, autoincrement=False),
        sa.Column("placement", NAME, nullable=False),
        sa.Column("day", sa.Integer, nullable=False),
        sa.Column("item_id", NAME, nullable=False),
        sa.Column("order_hash", sa.BigInteger, nullable=False),
        sa.Column("revenue", sa.Double, nullable=False),
    )
    op.create_index("placement_sales_by_day", "placement_sales", ["placement", "day"])
    op.add_column("state", sa.Column("sales_backfill_through", sa.BigInteger))
    op.execute("UPDATE state SET sales_backfill_through = (SELECT max(event) FROM clicks)")

    op.create_table(
        "placement_deletions",
        sa.Column("name", NAME, primary_key=True),
        sa.Column("deletions", sa.Integer, nullable=False),
    )
    op.execute("""
        INSERT INTO placement_deletions SELECT DISTINCT placement, 1 FROM placement_days
        WHERE placement NOT IN (SELECT name FROM placements)
    """)

    op.add_column("experiments", sa.Column("dropped_rules", sa.JSON))
    op.add_column(
        "experiments", sa.Column("base_options", sa.JSON, nullable=False, server_default="{}")
    )
    op.execute("""
        UPDATE experiments
        SET base_options = (SELECT options FROM placements WHERE name = experiments.placement)
        WHERE placement IN (SELECT name FROM placements)
    """)
