"""Placements: list options saved under a name. Callers validate the options."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from unicodedata import normalize

from sqlalchemy import Connection, delete, func, insert, select, update

from pgcn import times
from pgcn.errors import Conflict, NotFound, PreconditionFailed, UserError
from pgcn.store.analytics import placement_revisions, report_keys
from pgcn.store.schema import experiments, placements, state
from pgcn.store.state import increment_counter, read_state, set_state

MAX_PLACEMENTS = 500  # Each is in every worker's memory, and a label of Prometheus metrics.

_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


class PlacementRecord(NamedTuple):
    name: str
    options: dict[str, Any]  # as JSON, with `strategy`
    updated_at: int

    @property
    def etag(self) -> str:
        return placement_revisions.compute_etag(self.options)


def normalize_name(name: str) -> str:
    """Return `name` in NFC, without invisible characters and with single, inner spaces only."""
    return " ".join(normalize("NFC", _INVISIBLE_CHARACTERS.sub("", name)).split())


def upsert_placement(
    connection: Connection, name: str, options: dict[str, Any], note: str | None = None
) -> PlacementRecord:
    """Create or replace a placement, and add a revision to its history if `options` differ.

    Args:
        note: The origin of `options`, for the history.

    Raises:
        UserError: A new placement exceeds `MAX_PLACEMENTS`, or its `name` is not normalized.
    """
    record, previous = PlacementRecord(name, options, times.now()), find_placement(connection, name)
    if previous and previous.etag == record.etag:
        return previous
    if previous:
        statement = update(placements).where(placements.c.name == name)
        connection.execute(statement.values(options=options, updated_at=record.updated_at))
    else:
        _validate_new_placement(connection, name)
        connection.execute(insert(placements).values(record._asdict()))
    placement_revisions.append_revision(connection, name, options, record.updated_at, note)
    # Attribution starts at the first placement: no earlier event can refer to a logged list.
    start = func.coalesce(state.c.attributed_through, read_state(connection).last_event)
    set_state(connection, attributed_through=start)
    increment_edit_count(connection)
    return record


def _validate_new_placement(connection: Connection, name: str) -> None:
    if name != normalize_name(name):
        raise UserError(
            f"the name {name!r} has extra spaces or invisible characters: "
            f"use {normalize_name(name) or 'home'!r}"
        )
    if connection.scalars(select(func.count(placements.c.name))).one() >= MAX_PLACEMENTS:
        raise UserError(f"there can be at most {MAX_PLACEMENTS} placements: delete one first")


def restore_revision(connection: Connection, name: str, revision: int) -> PlacementRecord:
    """Save the options of an earlier `revision` as the newest one."""
    options = placement_revisions.get_revision(connection, name, revision).options
    return upsert_placement(connection, name, options, f"restored from revision {revision}")


def copy_placement(
    connection: Connection, name: str, target: str, revision: int | None = None
) -> PlacementRecord:
    """Create the placement `target` from `revision` of `name`, by default the newest.

    Raises:
        Conflict: `target` exists.
    """
    options = get_placement(connection, name).options
    if revision is not None:
        options = placement_revisions.get_revision(connection, name, revision).options
    if find_placement(connection, target):
        raise Conflict(f"there is already a placement {target!r}: choose another name")
    return upsert_placement(connection, target, options, f"copied from “{name}”")


def require_etag(connection: Connection, name: str, etags: Sequence[str]) -> None:
    """Raise `PreconditionFailed`, with the changes, unless the placement has one of `etags`.

    The tag `*` matches any existing placement. Call this in the transaction that writes.
    """
    if not (current := find_placement(connection, name)):
        raise PreconditionFailed(f"placement {name!r} has been deleted, or never existed")
    if current.etag in etags or "*" in etags:
        return
    message = f"placement {name!r} has changed since it was read"
    if (before := placement_revisions.find_options(connection, name, etags[0])) is not None:
        message += ": " + "; ".join(
            f"{option} from {_format_option(before, option)} "
            f"to {_format_option(current.options, option)}"
            for option in before | current.options
            if before.get(option) != current.options.get(option)
        )
    raise PreconditionFailed(message)


def _format_option(options: dict[str, Any], name: str) -> str:
    return json.dumps(options[name], ensure_ascii=False) if name in options else "the default"


def require_absent(connection: Connection, name: str) -> None:
    """Raise `PreconditionFailed` if the placement `name` exists."""
    if find_placement(connection, name):
        raise PreconditionFailed(f"there is already a placement {name!r}")


def find_placement(connection: Connection, name: str) -> PlacementRecord | None:
    """Return the placement, or None."""
    row = connection.execute(select(placements).where(placements.c.name == name)).first()
    return PlacementRecord(*row) if row else None


def get_placement(connection: Connection, name: str) -> PlacementRecord:
    """Return the placement, or raise `NotFound`."""
    if record := find_placement(connection, name):
        return record
    raise build_not_found_error(name)


def build_not_found_error(name: str) -> NotFound:
    """Return the error for a placement that does not exist."""
    return NotFound(f"there is no placement {name!r}")


def list_placements(connection: Connection) -> list[PlacementRecord]:
    """Return all placements, ordered by name."""
    rows = connection.execute(select(placements).order_by(placements.c.name))
    return [PlacementRecord(*row) for row in rows]


def delete_placement(connection: Connection, name: str) -> None:
    """Delete a placement that has no running experiment, with its history but not its totals."""
    require_no_experiment(connection, name)
    if not connection.execute(delete(placements).where(placements.c.name == name)).rowcount:
        raise build_not_found_error(name)
    placement_revisions.delete_revisions(connection, name)
    report_keys.retire_report_key(connection, name)
    increment_edit_count(connection)


def require_no_experiment(connection: Connection, name: str) -> None:
    """Raise `Conflict` if an experiment is running on the placement `name`."""
    is_running = experiments.c.placement == name, experiments.c.stopped_at.is_(None)
    if running := connection.scalar(select(experiments.c.name).where(*is_running)):
        raise Conflict(f"experiment {running!r} is running on placement {name!r}: stop it first")


def increment_edit_count(connection: Connection) -> None:
    """Make every worker reload the placements and experiments."""
    increment_counter(connection, "placement_edits")


def get_edit_count(connection: Connection) -> int:
    """Return the number of edits to placements and experiments."""
    return int(connection.scalars(select(state.c.placement_edits)).one())
