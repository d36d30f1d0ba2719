"""The record of each event import, and undoing an import."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from pgcn import times
from pgcn.errors import Conflict, NotFound
from pgcn.store import registry, schema
from pgcn.store.database import Store
from pgcn.store.events import event_log
from pgcn.store.schema import imports
from pgcn.store.state import read_state
from pgcn.validation import Event

_HEARTBEAT_TIMEOUT = 60 * times.SECOND


class ImportStatus(StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # its process died, while importing or undoing
    UNDOING = "undoing"
    UNDONE = "undone"


class ImportRecord(NamedTuple):
    number: int
    name: str
    status: str
    started_at: int
    updated_at: int
    rows: int  # the total number to import
    accepted: int
    duplicates: int
    removed: int  # by an undo
    after_event: int  # the ids of its events are above this one
    last_event: int
    reason: str | None  # why it failed

    @property
    def progress(self) -> float:
        """The completed fraction of the import or its undo, from 0 to 1."""
        if self.status == ImportStatus.UNDOING:
            return self.removed / (self.accepted or 1)
        return (self.accepted + self.duplicates) / self.rows if self.rows else 1.0


def begin_import(connection: Connection, name: str, rows: int) -> int:
    """Record a running import of `rows` rows, and return its number."""
    now, last_event = times.now(), read_state(connection).last_event
    record = ImportRecord(
        0, name, ImportStatus.RUNNING, now, now, rows, 0, 0, 0, last_event, last_event, None
    )
    fields = {name: value for name, value in record._asdict().items() if name != "number"}
    return int(connection.scalars(insert(imports).values(fields).returning(imports.c.number)).one())


def append_batch(
    connection: Connection, number: int, batch: Sequence[Event], skip_conflicts: bool = False
) -> event_log.AppendResult:
    """Like `event_log.append_batches`, for one batch. Raises `Conflict` after an undo."""
    record = _load_record(connection, number)
    if record.status != ImportStatus.RUNNING:
        raise Conflict(f"import {number} was undone while it ran")
    (result,) = event_log.append_batches(connection, [batch], [0] if skip_conflicts else [], number)
    _update_record(
        connection,
        number,
        accepted=record.accepted + result.receipt.accepted,
        duplicates=record.duplicates + result.receipt.duplicates,
        last_event=max(record.last_event, read_state(connection).last_event),
    )
    return result


def finish_import(connection: Connection, number: int, failure: str | None = None) -> None:
    """Mark a running import as done, or as failed with the reason `failure`."""
    if _load_record(connection, number).status == ImportStatus.RUNNING:
        _update_record(
            connection,
            number,
            status=ImportStatus.FAILED if failure else ImportStatus.DONE,
            reason=failure,
        )


def get_import(connection: Connection, number: int) -> ImportRecord:
    """Return the import, or raise `NotFound`."""
    return _mark_if_interrupted(_load_record(connection, number))


def list_imports(connection: Connection, limit: int | None = None) -> list[ImportRecord]:
    """Return up to `limit` imports, newest first."""
    rows = connection.execute(select(imports).order_by(imports.c.number.desc()).limit(limit))
    return [_mark_if_interrupted(ImportRecord(*row)) for row in rows]


def undo_import(
    store: Store, number: int, on_progress: Callable[[float], None] = lambda _fraction: None
) -> int:
    """Delete the import's events and return their count. An interrupted undo can be repeated.

    Models trained on them are excluded from warm starts, and a new run is requested.
    """
    with store.write() as connection:
        record = _load_record(connection, number)
        if record.status == ImportStatus.UNDONE:
            return 0
        _update_record(connection, number, status=ImportStatus.UNDOING)

    belongs_to_import, removed = schema.events.c.import_number == number, 0
    for ids in event_log.iterate_id_batches(
        store, belongs_to_import, record.after_event, record.last_event
    ):
        with store.write() as connection:
            removed += (count := event_log.delete_events(connection, ids))
            _update_record(connection, number, removed=imports.c.removed + count)
            registry.mark_outdated(connection, record.after_event)
        on_progress(removed / record.accepted)

    with store.write() as connection:
        _update_record(connection, number, status=ImportStatus.UNDONE)
        if record.accepted:
            registry.request_run(connection)
    return removed


def _load_record(connection: Connection, number: int) -> ImportRecord:
    if row := connection.execute(select(imports).where(imports.c.number == number)).first():
        return ImportRecord(*row)
    raise NotFound(f"there is no import {number}")


def _mark_if_interrupted(record: ImportRecord) -> ImportRecord:
    is_stale = times.now() - record.updated_at > _HEARTBEAT_TIMEOUT
    if is_stale and record.status in (ImportStatus.RUNNING, ImportStatus.UNDOING):
        return record._replace(status=ImportStatus.INTERRUPTED)
    return record


def _update_record(connection: Connection, number: int, **fields: object) -> None:
    statement = update(imports).where(imports.c.number == number)
    connection.execute(statement.values(updated_at=times.now(), **fields))
