"""The tables. A change here needs a migration.

Some tables and columns have a Python name (the variable, or `key`) that differs from the SQL name.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

# Ids are opaque, so PostgreSQL may compare their bytes instead of collating them.
Name = Text().with_variant(Text(collation="C"), "postgresql")
Serial = BigInteger().with_variant(Integer(), "sqlite")

metadata = MetaData()


def _build_partial_index_options(column: str) -> dict[str, Any]:
    """Return the options of a partial index that omits rows where `column` is null."""
    return dict.fromkeys(("sqlite_where", "postgresql_where"), text(f"{column} IS NOT NULL"))


events = Table(
    "events",
    metadata,
    # Never reused, and committed in order, because there is one writer at a time.
    Column("id", Serial, primary_key=True),
    Column("user_id", Name, nullable=False),
    Column("item_id", Name, nullable=False),
    Column("type", Name, nullable=False),
    Column("timestamp", BigInteger, nullable=False),
    Column("value", Double),
    Column("event_id", Name),
    Column("price", Double),
    Column("order_id", Name),
    Column("recommendation_id", Name),
    Column("properties", Text),
    # Set only for a future-dated event, to recognize its retries.
    Column("sent_timestamp", BigInteger),
    Column("import_number", BigInteger),
    # True if a tracker sent the event with no userId and no merge has moved it. Otherwise null.
    Column("is_anonymous", Boolean),
    Column("context", Text),
    Index("events_by_time", "user_id", "timestamp", "id", "item_id", "type", "value"),
    Index("events_by_item", "user_id", "item_id", "type", "timestamp"),
    Index(
        "events_by_event_id", "event_id", unique=True, **_build_partial_index_options("event_id")
    ),
    Index(
        "events_sent_ahead",
        "user_id",
        "sent_timestamp",
        **_build_partial_index_options("sent_timestamp"),
    ),
    sqlite_autoincrement=True,
)

user_attributes = Table(
    "user_attributes",
    metadata,
    Column("user_id", Name, primary_key=True),
    Column("attributes", Text, nullable=False),  # a JSON object, never empty
    sqlite_with_rowid=False,
)

tombstones = Table(
    "departures",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("digest", Name, nullable=False, index=True),  # of a user, or of one of their events
    Column("covers_before", BigInteger),  # null in the row of one event
    Column("merged_into", Name),  # null after an erasure
    Column("is_anonymous", Boolean),  # true if it covers only anonymous events, otherwise null
    Index("departures_by_target", "merged_into", **_build_partial_index_options("merged_into")),
)

# Salted digests of the ids that a tracker has called accounts or visitors.
identities = Table(
    "identities", metadata, Column("digest", Name, primary_key=True), sqlite_with_rowid=False
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Name, primary_key=True),
    Column("expires_at", BigInteger, nullable=False),
)

imports = Table(
    "imports",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("name", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("rows", BigInteger, nullable=False),
    Column("accepted", BigInteger, nullable=False),
    Column("duplicates", BigInteger, nullable=False),
    Column("removed", BigInteger, nullable=False),
    Column("after_event", BigInteger, nullable=False),
    Column("last_event", BigInteger, nullable=False),
    Column("reason", Text),
    sqlite_autoincrement=True,
)

ingestion_errors = Table(
    "refusals",
    metadata,
    Column("day", Integer, primary_key=True),
    Column("outcome", Name, primary_key=True),
    Column("reason", Name, primary_key=True),
    Column("events", BigInteger, nullable=False),
)

item_aggregates = Table(
    "item_tallies",
    metadata,
    Column("item_id", Name, primary_key=True),
    Column("type", Name, primary_key=True),
    Column("grade", Integer, primary_key=True),  # see `count_entries`
    Column("events", BigInteger, nullable=False),
    Column("first_at", BigInteger, nullable=False),
    Column("last_at", BigInteger, nullable=False),
    # Decayed counts: a double for each of `HALF_LIVES`, as of `last_at`.
    Column("masses", LargeBinary, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
)

daily_aggregates = Table(
    "daily_tallies",
    metadata,
    Column("day", Integer, primary_key=True),
    Column("type", Name, primary_key=True),
    Column("grade", Integer, primary_key=True),
    Column("events", BigInteger, nullable=False),
    Column("newest", BigInteger, nullable=False),
)

# The grade of each user's highest rating, and the number of users with each such grade.
raters = Table(
    "raters",
    metadata,
    Column("user_id", Name, primary_key=True),
    Column("max_grade", Integer, nullable=False),
    sqlite_with_rowid=False,
)

rater_counts = Table(
    "rater_counts",
    metadata,
    Column("max_grade", Integer, primary_key=True, autoincrement=False),
    Column("users", BigInteger, nullable=False),
)

items = Table(
    "items",
    metadata,
    Column("item_id", Name, primary_key=True),
    Column("title", Text),
    Column("categories", JSON, nullable=False),
    Column("attributes", JSON, nullable=False),
    Column("available", Boolean, nullable=False),
    Column("deleted", Boolean, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
    Column("folded_title", Text),
    Column("added_at", BigInteger),
    Column("embedding_width", Integer, index=True),
    # The long values come last, so that SQLite reads the others without their overflow pages.
    Column("url", Text),
    Column("image_url", Text),
    Column("description", Text),
    Column("embedding", LargeBinary),
)

runs = Table(
    "runs",
    metadata,
    Column("version", Serial, primary_key=True),
    Column("status", Text, nullable=False),
    Column("recipe", Text, nullable=False),
    Column("inputs", Text, nullable=False),
    Column("last_event", BigInteger, nullable=False),
    Column("events", BigInteger, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("finished_at", BigInteger),
    Column("cold_at", BigInteger),
    Column("progress", Double, nullable=False),
    Column("reason", Text),
    Column("metrics", JSON),
    Column("digest", Text),
    Column("window_end", Integer),
    Column("outdated", Boolean, nullable=False, server_default=false()),
    sqlite_autoincrement=True,
)

trainers = Table(
    "trainers",
    metadata,
    Column("name", Name, primary_key=True),
    Column("settings", Text, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("seen_at", BigInteger, nullable=False),
)

snapshot_chunks = Table(
    "snapshot_chunks",
    metadata,
    Column("version", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

user_vectors = Table(
    "user_vectors",
    metadata,
    Column("version", BigInteger, primary_key=True),
    Column("user_id", Name, primary_key=True),
    Column("vector", LargeBinary, nullable=False),
)

placements = Table(
    "placements",
    metadata,
    Column("name", Name, primary_key=True),
    Column("options", JSON, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
)

placement_revisions = Table(
    "placement_revisions",
    metadata,
    Column("placement", Name, primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("options", JSON, nullable=False),
    Column("saved_at", BigInteger, nullable=False),
    Column("note", Text),
)

serving_log = Table(
    "list_log",
    metadata,
    Column("block", Name, primary_key=True),  # sorts by time
    Column("lists", LargeBinary, nullable=False),
)

# The lists that placements with `rotation` have served to users.
user_lists = Table(
    "user_lists",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("user_id", Name, nullable=False),
    Column("timestamp", BigInteger, nullable=False, index=True),
    Column("placement", Name, nullable=False),
    Column("page_start", BigInteger, nullable=False),
    Column("item_hashes", Text, nullable=False),  # ITEM_HASH values, in hexadecimal
    Index("user_lists_by_user", "user_id", "timestamp"),
)

item_trials = Table(
    "item_trials",
    metadata,
    Column("item_id", Name, primary_key=True),
    Column("exposure", Double, nullable=False),
    Column("prior_demand", Double, nullable=False),  # the item's demand when it was first explored
    Column("viewers", LargeBinary, nullable=False),  # a bitmap
    Column("revision", BigInteger, nullable=False, index=True),
)

# Each click's details from the serving log, copied so that they outlive its retention.
clicks = Table(
    "clicks",
    metadata,
    Column("event", Serial, primary_key=True, autoincrement=False),
    Column("awaited_block", Name),  # until the worker that served the list has logged it
    Column("placement", Name),  # null in a holdout
    Column("day", Integer),
    Column("position", Integer),
    Column("experiment", BigInteger),
    Index("clicks_waiting", "awaited_block", **_build_partial_index_options("awaited_block")),
)

placement_days = Table(
    "placement_days",
    metadata,
    Column("placement", Name, primary_key=True),
    Column("day", Integer, primary_key=True),
    Column("lists", BigInteger, nullable=False),
    Column("items", BigInteger, nullable=False),
    Column("clicks", BigInteger, nullable=False),
    Column("purchases", BigInteger, nullable=False),
    # Money is multiplied by `conversions.MONEY_SCALE`. Integer values add exactly, and a double
    # cannot overflow.
    Column("revenue", Double, nullable=False),
    Column("returned", Double, nullable=False),
)

placement_positions = Table(
    "placement_positions",
    metadata,
    Column("placement", Name, primary_key=True),
    Column("day", Integer, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("shown", BigInteger, nullable=False),
    Column("clicks", BigInteger, nullable=False),
)

placement_items = Table(
    "placement_items",
    metadata,
    Column("placement", Name, primary_key=True),
    Column("item_id", Name, primary_key=True),
    Column("last_day", Integer, nullable=False),
    Index("placement_items_by_day", "placement", "last_day"),
)

# Each purchase that is attributed to a placement, by the day on which its list was served.
placement_sales = Table(
    "placement_sales",
    metadata,
    Column("event", Serial, primary_key=True, autoincrement=False),
    Column("placement", Name, nullable=False),
    Column("day", Integer, nullable=False),
    Column("item_id", Name, nullable=False),
    Column("order_hash", BigInteger, nullable=False),
    Column("revenue", Double, nullable=False),
    Index("placement_sales_by_day", "placement", "day"),
)

# How often each name was deleted. The `placement` column of clicks and totals is a key that
# `report_keys` derives from it.
placement_deletions = Table(
    "placement_deletions",
    metadata,
    Column("name", Name, primary_key=True),
    Column("deletions", Integer, nullable=False),
)

experiments = Table(
    "experiments",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("name", Name, nullable=False),
    Column("placement", Name, nullable=False),
    Column("metric", Text, nullable=False),
    Column("variants", JSON, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("stopped_at", BigInteger),
    Column("adopted", Text),
    Column("is_final", Boolean, nullable=False),
    Column("is_simulated", Boolean, nullable=False),
    Column("totals", JSON, nullable=False),  # a sum of squares overflows SQL's integers
    Column("base_options", JSON, nullable=False, server_default="{}"),
    Column("dropped_rules", JSON),
    Index("experiments_by_name", "name", unique=True),
    sqlite_autoincrement=True,
)

assignments = Table(
    "members",
    metadata,
    Column("user_id", Name, primary_key=True),
    Column("experiment", BigInteger, primary_key=True),
    Column("variant", Integer, nullable=False),
    Column("joined_at", BigInteger, nullable=False),
    Column("clicks", BigInteger, nullable=False, server_default="0"),
    Column("purchases", BigInteger, nullable=False, server_default="0"),
    Column("revenue", Double, nullable=False, server_default="0"),
    Index("members_by_time", "experiment", "joined_at"),
    sqlite_with_rowid=False,
)

state = Table(
    "state",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("revision", BigInteger, nullable=False),
    Column("edits", BigInteger, nullable=False),
    Column("tallied_through", BigInteger, nullable=False, key="aggregated_through"),
    Column("events", BigInteger, nullable=False),
    Column("users", BigInteger, nullable=False),
    Column("failed_runs", BigInteger, nullable=False),
    Column("run_requested", Boolean, nullable=False),
    Column("pinned_version", BigInteger),
    # The last event that was stored when events could not have a price or an order.
    Column("plain_through", BigInteger, nullable=False, server_default="0"),
    Column("salt", Text),
    Column("shelf_edits", BigInteger, key="placement_edits", nullable=False, server_default="0"),
    Column("attributed_through", BigInteger),  # null until a placement is saved
    # The last click whose sales may be missing from `placement_sales`, as release 0.2.0's are.
    Column("sales_backfill_through", BigInteger),
)
