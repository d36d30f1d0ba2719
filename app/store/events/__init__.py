"""The event log and its derived data: deduplication, tombstones, aggregates and imports."""
