"""Prevents an import from storing again what an earlier import stored.

The store's deduplication covers timestamped rows that are parsed as before. This module covers
rows with no timestamp, and legacy events: rows that were once parsed differently, for example
purchases as views.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from sqlalchemy import Connection
from xxhash import xxh3_64_intdigest

from pgcn import times
from pgcn.files.events import to_events
from pgcn.model.arrays import Array
from pgcn.store.database import Store
from pgcn.store.events import event_log, previous_imports
from pgcn.validation import DEFAULT_TYPE, Event

_SAMPLE_SIZE = 200
_DELETE_BATCH_SIZE = 2000
_HASH_LENGTH = 16
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

EventBatches = Iterable[pa.RecordBatch]


class ReimportDetector:
    """Assigns event ids to rows with no timestamp, and finds legacy events of the file's rows.

    An id is a series prefix plus a hash of the row's content and its occurrence index. A file
    continues a series if it contains most of the series' rows, or few other rows. Release 0.1.0
    used the row's position instead of a hash, and a series that it started still does.
    """

    def __init__(
        self,
        store: Store,
        batches: EventBatches,
        row_count: int,
        has_unidentified_rows: bool,
        fields: Container[str],
    ) -> None:
        """`fields` are the fields that have a column in the file."""
        self._store, self._batches = store, batches
        self._has_type_column, self._has_time_column = "type" in fields, "clock_time" in fields
        self._row_hashes = (
            _compute_row_hashes(batches) if has_unidentified_rows else np.empty(0, np.uint64)
        )
        self._series = (
            f"{previous_imports.SERIES_PREFIX}{xxh3_64_intdigest(self._row_hashes.tobytes()):016x}"
        )
        self._by_position = False
        self._legacy_series: list[str] = []
        with store.read() as connection:
            self._find_series(connection)
            sample = list(
                _get_events_at(
                    batches, np.arange(0, row_count, 1 + row_count // _SAMPLE_SIZE)
                ).values()
            )
            legacy_ids = self._find_legacy_ids(connection, sample)
        self.has_legacy_events = bool(self._legacy_series) or len(legacy_ids) > len(sample) // 20

    def assign_event_ids(self) -> Iterator[list[Event]]:
        """Yield the events in row order, the only chronology that untimed rows have."""
        hashes, position = iter(self._row_hashes), 0
        for batch in self._batches:
            chunk = to_events(batch)
            for index, event in enumerate(chunk):
                if event.timestamp is None and event.event_id is None:
                    suffix = position + index if self._by_position else f"{next(hashes):016x}"
                    chunk[index] = event._replace(event_id=f"{self._series}/{suffix}")
            position += len(chunk)
            yield chunk

    def remove_legacy_events(self) -> int:
        """Delete the legacy events of the file's rows, and return their count."""
        removed_count = 0
        while self._legacy_series:
            with self._store.write() as connection:
                if rows := previous_imports.list_series_events(
                    connection, self._legacy_series[-1], _DELETE_BATCH_SIZE
                ):
                    removed_count += event_log.delete_events(connection, [row.id for row in rows])
                else:
                    self._legacy_series.pop()
        for batch in self._batches:
            with self._store.write() as connection:
                if legacy_ids := self._find_legacy_ids(connection, to_events(batch)):
                    removed_count += event_log.delete_events(connection, legacy_ids)
        return removed_count

    def _find_series(self, connection: Connection) -> None:
        hash_samples, position_samples = {}, {}
        for series in previous_imports.iterate_series(connection):
            stored = previous_imports.list_series_events(connection, series, _SAMPLE_SIZE)
            row_by_suffix = {row.event_id.partition("/")[2]: tuple(row[2:]) for row in stored}
            if all(
                len(suffix) == _HASH_LENGTH and not suffix.strip("0123456789abcdef")
                for suffix in row_by_suffix
            ):
                hash_samples[series] = np.array(
                    [int(suffix, 16) for suffix in row_by_suffix], np.uint64
                )
            elif all(
                suffix.isascii() and suffix.isdigit() and len(suffix) < _HASH_LENGTH
                for suffix in row_by_suffix
            ):
                position_samples[series] = {
                    int(suffix): row for suffix, row in row_by_suffix.items()
                }
        if position_samples:
            self._match_positions(position_samples)
        if hash_samples and len(self._row_hashes) and not self._by_position:
            self._match_hashes(connection, hash_samples)

    def _match_hashes(self, connection: Connection, samples: dict[str, Array]) -> None:
        file_hashes = np.sort(self._row_hashes)
        suffixes = [f"{row_hash:016x}" for row_hash in file_hashes[:_SAMPLE_SIZE]]
        for series, stored_hashes in samples.items():
            match_count = previous_imports.count_event_ids(
                connection, [f"{series}/{suffix}" for suffix in suffixes]
            )
            if _is_mostly_contained(stored_hashes, file_hashes) or match_count > max(
                1, 0.9 * len(suffixes)
            ):
                self._series = series
                return
        if not self._has_type_column and any(
            event.value for event in to_events(next(iter(self._batches)))
        ):
            view_hashes = np.sort(_compute_row_hashes(self._batches, DEFAULT_TYPE))
            self._legacy_series += [
                s for s in samples if _is_mostly_contained(samples[s], view_hashes)
            ]

    def _match_positions(self, samples: dict[str, dict[int, tuple[Any, ...]]]) -> None:
        positions = np.unique([position for sample in samples.values() for position in sample])
        file_events = _get_events_at(self._batches, positions)
        for series, sample in samples.items():
            pairs = [
                (file_events[position], stored)
                for position, stored in sample.items()
                if position in file_events
            ]
            matching_pairs = [
                (event, stored) for event, stored in pairs if stored[:2] in _list_id_variants(event)
            ]
            if 2 * len(matching_pairs) <= len(pairs):
                continue
            if all(
                stored == (*event[:3], event.value) and not event.timestamp
                for event, stored in matching_pairs
            ):
                self._series, self._by_position = series, True
            else:
                self._legacy_series.append(series)

    def _find_legacy_ids(self, connection: Connection, rows: Sequence[Event]) -> list[int]:
        """Return the ids of events that stored `rows` as views, with `.0` ids, or with no time."""
        row_by_variant = {
            (*ids, event_type, timestamp): row
            for row in rows
            if row.timestamp is not None
            for ids in _list_id_variants(row)
            for event_type in {row.type, row.type if self._has_type_column else DEFAULT_TYPE}
            for timestamp in self._list_timestamp_variants(row.timestamp)
            if (*ids, event_type, timestamp) != row[:4]
        }
        return [
            stored.id
            for stored in previous_imports.find_events_by_keys(connection, list(row_by_variant))
            # A real view may share a purchase's date, but hardly its exact second.
            if stored.value == row_by_variant[stored[1:5]].value
            or (stored.value is None and stored.timestamp % times.DAY)
        ]

    def _list_timestamp_variants(self, timestamp: int) -> set[int]:
        return (
            {timestamp, timestamp - timestamp % times.DAY} if self._has_time_column else {timestamp}
        )


def _list_id_variants(event: Event) -> list[tuple[str, ...]]:
    spellings = ((name, f"{name}.0") if name.isdigit() else (name,) for name in event[:2])
    return list(product(*spellings))


def _compute_row_hashes(batches: EventBatches, as_type: str | None = None) -> Array:
    contents = (
        (*event[:2], as_type or event.type, event.value, event.order_id)
        for batch in batches
        for event in to_events(batch)
        if event.timestamp is None and event.event_id is None
    )
    hashes = np.fromiter(map(xxh3_64_intdigest, map(orjson.dumps, contents)), np.uint64)
    order = np.argsort(hashes, kind="stable")
    occurrence_indices = np.arange(len(order)) - hashes[order].searchsorted(hashes[order])
    hashes[order] += occurrence_indices.astype(np.uint64) * _HASH_MULTIPLIER
    return hashes


def _is_mostly_contained(sample: Array, sorted_hashes: Array) -> bool:
    return bool(np.mean(sorted_hashes[sorted_hashes[:-1].searchsorted(sample)] == sample) > 0.5)


def _get_events_at(batches: EventBatches, positions: Array) -> dict[int, Event]:
    event_by_position: dict[int, Event] = {}
    start = 0
    for batch in batches:
        batch_positions = positions[slice(*positions.searchsorted([start, start + len(batch)]))]
        event_by_position.update(
            zip(
                batch_positions.tolist(),
                to_events(batch.take(batch_positions - start)),
                strict=True,
            )
        )
        start += len(batch)
    return event_by_position
