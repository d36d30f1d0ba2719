"""The history of each placement's options."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select
from xxhash import xxh3_64_hexdigest

from pgcn.errors import NotFound
from pgcn.store.schema import placement_revisions

MAX_REVISIONS = 100  # of one placement

_COLUMNS = placement_revisions.c
_SELECT_REVISIONS = select(_COLUMNS.revision, _COLUMNS.options, _COLUMNS.saved_at, _COLUMNS.note)


class Revision(NamedTuple):
    revision: int  # counted from 1
    options: dict[str, Any]
    saved_at: int
    note: str | None  # the origin of `options`, if they were restored, copied or adopted


def compute_etag(options: Mapping[str, Any]) -> str:
    """Return the unquoted entity tag of `options`. Equal options have equal tags."""
    return xxh3_64_hexdigest(json.dumps(options, sort_keys=True).encode())


def append_revision(
    connection: Connection, name: str, options: dict[str, Any], saved_at: int, note: str | None
) -> None:
    """Add the next revision of the placement `name`, and keep only the last `MAX_REVISIONS`."""
    is_own = _COLUMNS.placement == name
    revision = (connection.scalar(select(func.max(_COLUMNS.revision)).where(is_own)) or 0) + 1
    row = Revision(revision, options, saved_at, note)._asdict()
    connection.execute(insert(placement_revisions).values(placement=name, **row))
    is_expired = _COLUMNS.revision <= revision - MAX_REVISIONS
    connection.execute(delete(placement_revisions).where(is_own, is_expired))


def list_revisions(connection: Connection, name: str) -> list[Revision]:
    """Return the revisions of the placement `name`, newest first."""
    query = _SELECT_REVISIONS.where(_COLUMNS.placement == name).order_by(_COLUMNS.revision.desc())
    return [Revision(*row) for row in connection.execute(query)]


def get_revision(connection: Connection, name: str, revision: int) -> Revision:
    """Return one revision, or raise `NotFound`."""
    for candidate in list_revisions(connection, name):
        if candidate.revision == revision:
            return candidate
    raise NotFound(f"placement {name!r} has no revision {revision}")


def find_options(connection: Connection, name: str, etag: str) -> dict[str, Any] | None:
    """Return the options that had `etag`, or None if the history does not have them."""
    history = (revision.options for revision in list_revisions(connection, name))
    return next((options for options in history if compute_etag(options) == etag), None)


def delete_revisions(connection: Connection, name: str) -> None:
    """Delete the history of the placement `name`."""
    connection.execute(delete(placement_revisions).where(_COLUMNS.placement == name))
