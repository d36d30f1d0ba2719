"""Imports a file: validates all of it, then stores it in short transactions."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from tempfile import TemporaryFile
from time import monotonic
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import compute
from sqlalchemy import Connection

from pgcn import times
from pgcn.errors import Conflict, Unavailable
from pgcn.files.events import EVENT_ROW_SCHEMA, read_events, to_events
from pgcn.files.items import apply_item_update, read_item_updates
from pgcn.files.messages import ImportOption, Message, SourceError
from pgcn.files.reading import Source
from pgcn.files.reimport import ReimportDetector
from pgcn.files.row_validation import add_skip_hint
from pgcn.files.rows import ImportReport, RowError
from pgcn.files.users import apply_user_updates, check_attribute_limits, read_user_updates
from pgcn.model.data.contexts import ContextValues
from pgcn.store import catalog, user_attributes
from pgcn.store.database import Store
from pgcn.store.events import aggregates, event_log, imports, users
from pgcn.validation import MAX_ATTRIBUTE_BYTES, Event

EVENT_ID_HINT = (
    t"if the column does not identify single events, "
    t"leave it out with {ImportOption('columns', {'event_id': ''})}"
)

_EVENTS_PER_TRANSACTION = 20_000
# The aggregates are updated when either interval is reached.
_AGGREGATE_INTERVAL_EVENTS, _AGGREGATE_INTERVAL_SECONDS = 480_000, 30
_WINDOW_BYTES = 128 << 20
_DUPLICATE_ID_BATCH_SIZE = 250_000

ReimportPolicy = Literal["keep", "replace"]
Updates = list[dict[str, Any]]  # one batch of rows of items or users


class EventSpool:
    """Valid events, buffered on disk between validation and storage.

    Attributes:
        untimed_count: The rows with no `timestamp`.
        id_count: The rows with an `event_id`.
        unidentified_count: The rows with neither.
    """

    def __init__(self, file: IO[bytes], batches: Iterable[pa.RecordBatch]) -> None:
        self._file = file
        self.row_count = self.untimed_count = self.id_count = self.unidentified_count = 0
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(file, EVENT_ROW_SCHEMA, options=options) as writer:
            for batch in batches:
                writer.write_batch(batch)
                self.row_count += len(batch)
                self.untimed_count += batch["timestamp"].null_count
                self.id_count += len(batch) - batch["event_id"].null_count
                if batch["timestamp"].null_count:
                    self.unidentified_count += (
                        batch["event_id"].filter(batch["timestamp"].is_null()).null_count
                    )

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        self._file.seek(0)
        yield from pa.ipc.open_stream(self._file, options=pa.ipc.IpcReadOptions(use_threads=False))

    def iterate_windows(self, size_in_bytes: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows in batches of about `size_in_bytes`."""
        batches, size = [], 0
        for batch in self:
            batches.append(batch)
            size += batch.nbytes
            if size >= size_in_bytes:
                window, batches, size = pa.concat_batches(batches), [], 0
                yield window
        if batches:
            yield pa.concat_batches(batches)


@contextmanager
def _report_nothing_imported() -> Iterator[None]:
    """Extend the message of a `SourceError`, which is only raised before the first write."""
    try:
        yield
    except SourceError as error:
        raise SourceError(t"{error.message}. Nothing was imported.") from None


@_report_nothing_imported()
def import_events(
    store: Store,
    source: Source,
    report: ImportReport,
    dry_run: bool = False,
    earlier: ReimportPolicy | None = None,
) -> None:
    """Validate all events of `source`, then store them.

    Args:
        report: Receives the progress, counts and notes, even if the import fails.
        dry_run: Whether to stop after validation.
        earlier: What to do with events that an earlier import of these rows parsed differently.

    Raises:
        SourceError: Validation failed, and nothing was stored.
        Conflict: A concurrent write took one of the file's event ids.
    """
    with TemporaryFile() as file:
        spool = _spool_valid_events(
            store, _with_skip_bad(source) if dry_run else source, file, report
        )
        report.notes += describe_timestamps(spool, spool.row_count, spool.untimed_count)
        _reject_bad_rows(source, report)
        detector = ReimportDetector(
            store, spool, spool.row_count, bool(spool.unidentified_count), report.columns
        )
        if detector.has_legacy_events and not earlier:
            raise source.build_error(
                t": its rows seem to be stored already, but read in another way: as views, with no "
                t"time, or with .0 on their ids. Use {ImportOption('earlier', 'replace')} to store "
                t"them in place of those events, or {ImportOption('earlier', 'keep')} if those are "
                t"other events"
            )
        if dry_run:
            return
        _store_events(
            store,
            source,
            detector.assign_event_ids() if spool.untimed_count else _group_by_user(spool),
            report,
        )
        if earlier == "replace":
            report.add_note(
                f"Events of the earlier reading, now removed: {detector.remove_legacy_events():,}"
            )


@_report_nothing_imported()
def import_items(store: Store, source: Source, report: ImportReport, dry_run: bool = False) -> None:
    """Validate all items of `source`, then store them. Arguments are as for `import_events`.

    As with `PUT /items`, an empty cell keeps the stored value, and the later of two rows wins.
    """

    def check_updates(connection: Connection, updates: Updates) -> None:
        items = _merge_with_stored(connection, updates)
        _check_attribute_sizes(items)
        catalog.check_embedding_widths(connection, items)

    def store_updates(connection: Connection, updates: Updates) -> set[str]:
        items = _merge_with_stored(connection, list(map(catalog.decode_item_json, updates)))
        catalog.upsert_items(connection, [item._asdict() for item in items])
        return {update["item_id"] for update in updates}

    _import_updates(store, source, report, dry_run, read_item_updates, check_updates, store_updates)


@_report_nothing_imported()
def import_users(store: Store, source: Source, report: ImportReport, dry_run: bool = False) -> None:
    """Like `import_items`, for user attributes. An erased user's rows count as duplicates."""

    def merge_updates(connection: Connection, updates: Updates) -> dict[str, ContextValues]:
        user_ids = {update["user_id"] for update in updates}
        erased = users.find_erased_users(connection, user_ids)
        return apply_user_updates(
            user_attributes.read_attributes(connection, user_ids),
            [update for update in updates if update["user_id"] not in erased],
        )

    def check_updates(connection: Connection, updates: Updates) -> None:
        check_attribute_limits(merge_updates(connection, updates))

    def store_updates(connection: Connection, updates: Updates) -> set[str]:
        user_attributes.replace_attributes(connection, merged := merge_updates(connection, updates))
        return set(merged)

    _import_updates(store, source, report, dry_run, read_user_updates, check_updates, store_updates)


def _import_updates(
    store: Store,
    source: Source,
    report: ImportReport,
    dry_run: bool,
    read_updates: Callable[[Source, ImportReport], Iterable[Updates]],
    check_updates: Callable[[Connection, Updates], None],
    store_updates: Callable[[Connection, Updates], set[str]],
) -> None:
    """Check every batch, and then store each. `store_updates` returns the ids that it stored."""
    with TemporaryFile("w+") as spool:
        for updates in read_updates(_with_skip_bad(source) if dry_run else source, report):
            print(catalog.encode_item_json(updates), file=spool)
            with store.read() as connection, source.translate_errors():
                check_updates(connection, updates)
        _reject_bad_rows(source, report)
        if dry_run:
            return
        spool.seek(0)
        stored_ids: set[str] = set()
        for updates in filter(None, map(json.loads, spool)):
            with store.write() as connection:
                new_ids = store_updates(connection, updates) - stored_ids
            stored_ids |= new_ids
            report.record_stored(len(new_ids), len(updates) - len(new_ids))


def _with_skip_bad(source: Source) -> Source:
    """Return a copy of `source` that counts all invalid rows and writes none, for a dry run."""
    return replace(source, skip_bad=True)


def _reject_bad_rows(source: Source, report: ImportReport) -> None:
    if report.bad_row_count and not source.skip_bad:
        raise source.build_error(t", {add_skip_hint(report.errors[0])}")


def _spool_valid_events(
    store: Store, source: Source, file: IO[bytes], report: ImportReport
) -> EventSpool:
    spool = EventSpool(file, read_events(source, report))
    conflicts = {}
    with source.translate_errors():
        for line, reason in _find_id_conflicts(store, spool) if spool.id_count else ():
            if not source.skip_bad:
                raise RowError(line, add_skip_hint(reason))
            conflicts[line] = reason
    if conflicts:  # Read the file again, because the spool lacks the rejected rows' raw cells.
        vars(report).update(vars(ImportReport(report.on_progress, report.format_option)))
        file.truncate(file.seek(0))
        spool = EventSpool(file, read_events(source, report, conflicts))
    return spool


def _store_events(
    store: Store, source: Source, chunks: Iterable[list[Event]], report: ImportReport
) -> None:
    with store.write() as connection:
        report.import_number = import_number = imports.begin_import(
            connection, source.name, report.row_count
        )
    aggregated_at, unaggregated_count = monotonic(), 0
    try:
        for chunk in chunks:
            with store.write() as connection:
                receipt, conflicts = imports.append_batch(connection, import_number, chunk)
            if conflicts:
                raise Conflict(
                    f"{conflicts[0]}, by a merge or a request; "
                    f"{report.accepted:,} events of {source.name} were stored before that"
                )
            unaggregated_count += receipt.accepted
            if (
                unaggregated_count >= _AGGREGATE_INTERVAL_EVENTS
                or monotonic() > aggregated_at + _AGGREGATE_INTERVAL_SECONDS
            ):
                aggregates.aggregate_new_events(store)
                aggregated_at, unaggregated_count = monotonic(), 0
            report.record_stored(*receipt)
    except (Exception, KeyboardInterrupt) as error:
        # If the store is unavailable, the import is listed as interrupted without this write.
        with suppress(Unavailable), store.write() as connection:
            imports.finish_import(connection, import_number, str(error) or "It was stopped")
        raise
    aggregates.aggregate_new_events(store)
    with store.write() as connection:
        imports.finish_import(connection, import_number)


def _group_by_user(spool: EventSpool) -> Iterator[list[Event]]:
    """Yield chunks of adjacent users, keeping each user's row order, which breaks time ties.

    The indexes are ordered by user, so committing such a chunk rewrites few pages.
    """
    for window in spool.iterate_windows(_WINDOW_BYTES):
        by_user = compute.sort_indices(window["user_id"]).to_numpy()
        for start in range(0, len(window), _EVENTS_PER_TRANSACTION):
            yield to_events(window.take(np.sort(by_user[start : start + _EVENTS_PER_TRANSACTION])))


def _find_id_conflicts(store: Store, spool: EventSpool) -> Iterator[tuple[int, Message]]:
    """Yield the line and reason where an `event_id` identifies another stored or earlier event."""
    for rows in chain(_iterate_rows_with_ids(spool), _iterate_duplicate_id_rows(spool)):
        with store.read() as connection:
            conflicts = event_log.find_conflicts(connection, to_events(rows))
        for conflict in conflicts:
            yield rows["line"][conflict.index].as_py(), t"{conflict}; {EVENT_ID_HINT}"


def _iterate_rows_with_ids(spool: EventSpool) -> Iterator[pa.RecordBatch]:
    return (batch.filter(batch["event_id"].is_valid()) for batch in spool)


def _iterate_duplicate_id_rows(spool: EventSpool) -> Iterator[pa.RecordBatch]:
    """Yield the rows whose `event_id` repeats, in bounded groups that never split an id."""
    ids = chain.from_iterable(
        batch["event_id"].to_pylist() for batch in _iterate_rows_with_ids(spool)
    )
    hashes = np.fromiter(map(hash, ids), np.int64, spool.id_count)
    sorted_hashes = np.sort(hashes)
    duplicate_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    del sorted_hashes
    for start in range(0, len(duplicate_hashes), _DUPLICATE_ID_BATCH_SIZE):
        group, batches, position = duplicate_hashes[start : start + _DUPLICATE_ID_BATCH_SIZE], [], 0
        for batch in _iterate_rows_with_ids(spool):
            batch_hashes = hashes[position : (position := position + len(batch))]
            batches.append(
                batch.filter(group[group[:-1].searchsorted(batch_hashes)] == batch_hashes)
            )
        yield pa.concat_batches(batches)


def describe_timestamps(
    batches: Iterable[pa.RecordBatch], row_count: int, untimed_count: int
) -> Iterator[str]:
    """Yield notes on the date range, which reveals a wrong unit or column, and on untimed rows."""
    if untimed_count < row_count:
        bounds = [
            bound.as_py()
            for batch in batches
            for bound in compute.min_max(batch["timestamp"]).values()
        ]
        days = [times.to_datetime(bound).date() for bound in bounds if bound is not None]
        yield f"Times run from {min(days)} to {max(days)}"
    if untimed_count:
        yield f"Rows with no time: {untimed_count:,}; they count as happening now, in row order"


def _merge_with_stored(
    connection: Connection, updates: list[dict[str, Any]]
) -> list[catalog.ItemRecord]:
    items = catalog.get_items(connection, [update["item_id"] for update in updates])
    for update in updates:
        item_id = update["item_id"]
        items[item_id] = apply_item_update(
            items.get(item_id) or catalog.ItemRecord(item_id), update
        )
    return list(items.values())


def _check_attribute_sizes(items: list[catalog.ItemRecord]) -> None:
    """Raise `SourceError` if an item's merged attributes exceed `MAX_ATTRIBUTE_BYTES`."""
    for item in items:
        if len(json.dumps(item.attributes, ensure_ascii=False).encode()) > MAX_ATTRIBUTE_BYTES:
            raise SourceError(
                t"item {item.item_id!r} would have more than {MAX_ATTRIBUTE_BYTES // 1024} KiB "
                t"of attributes: leave a column out with {ImportOption('ignore', 'NAME')}"
            )
