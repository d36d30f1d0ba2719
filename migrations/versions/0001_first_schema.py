"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _create_event_log()
    _create_catalogue()
    _create_registry()
    counters = ("revision", "edits", "tallied_through", "events", "users", "failed_runs")
    state = op.create_table(
        "state",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counters),
        sa.Column("run_requested", sa.Boolean, nullable=False),
        sa.Column("pinned_version", sa.BigInteger),
    )
    op.bulk_insert(state, [{"id": 1, "run_requested": False, **dict.fromkeys(counters, 0)}])


def _create_event_log() -> None:
    named = sa.text("event_id IS NOT NULL")
    op.create_table(
        "events",
        sa.Column("id", SERIAL, primary_key=True),
        sa.Column("user_id", NAME, nullable=False),
        sa.Column("item_id", NAME, nullable=False),
        sa.Column("type", NAME, nullable=False),
        sa.Column("timestamp", sa.BigInteger, nullable=False),
        sa.Column("value", sa.Double),
        sa.Column("event_id", NAME),
        sa.Index("events_by_time", "user_id", "timestamp", "id", "item_id", "type", "value"),
        sa.Index("events_by_item", "user_id", "item_id", "type", "timestamp"),
        sa.Index(
            "events_by_event_id",
            "event_id",
            unique=True,
            sqlite_where=named,
            postgresql_where=named,
        ),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "item_tallies",
        sa.Column("item_id", NAME, primary_key=True),
        sa.Column("type", NAME, primary_key=True),
        sa.Column("year", sa.Integer, primary_key=True),
        sa.Column("events", sa.BigInteger, nullable=False),
        sa.Column("recency_mass", sa.Double, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "daily_tallies",
        sa.Column("day", sa.Integer, primary_key=True),
        sa.Column("type", NAME, primary_key=True),
        sa.Column("events", sa.BigInteger, nullable=False),
    )


def _create_catalogue() -> None:
    op.create_table(
        "items",
        sa.Column("item_id", NAME, primary_key=True),
        sa.Column("title", sa.Text),
        sa.Column("categories", sa.JSON, nullable=False),
        sa.Column("attributes", sa.JSON, nullable=False),
        sa.Column("available", sa.Boolean, nullable=False),
        sa.Column("deleted", sa.Boolean, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False, index=True),
    )


def _create_registry() -> None:
    op.create_table(
        "runs",
        sa.Column("version", SERIAL, primary_key=True),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("recipe", sa.Text, nullable=False),
        sa.Column("inputs", sa.Text, nullable=False),
        sa.Column("last_event", sa.BigInteger, nullable=False),
        sa.Column("events", sa.BigInteger, nullable=False),
        sa.Column("started_at", sa.BigInteger, nullable=False),
        sa.Column("finished_at", sa.BigInteger),
        sa.Column("cold_at", sa.BigInteger),
        sa.Column("progress", sa.Double, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("metrics", sa.JSON),
        sa.Column("digest", sa.Text),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "snapshot_chunks",
        sa.Column("version", sa.BigInteger, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "user_vectors",
        sa.Column("version", sa.BigInteger, primary_key=True),
        sa.Column("user_id", NAME, primary_key=True),
        sa.Column("vector", sa.LargeBinary, nullable=False),
    )
