"""The single row of counters and watermarks that processes poll for changes."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select, update

from pgcn.store.schema import events, state


class StoreState(NamedTuple):
    last_event: int
    revision: int  # set on changed items and aggregates, so that workers load only those
    edits: int  # counts the changes to training data that are not new events
    aggregated_through: int  # the id of the last event that the aggregates include
    events: int  # up to `aggregated_through`
    users: int  # up to `aggregated_through`
    failed_runs: int
    run_requested: bool
    pinned_version: int | None


_READ = select(
    select(func.coalesce(func.max(events.c.id), 0)).scalar_subquery(),
    *(state.c[name] for name in StoreState._fields[1:]),
)


def read_state(connection: Connection) -> StoreState:
    """Return the state row, with the id of the last event."""
    return StoreState(*connection.execute(_READ).one())


def set_state(connection: Connection, **values: object) -> None:
    """Set the columns in `values`."""
    connection.execute(update(state).values(**values))


def increment_counter(connection: Connection, counter: str, amount: int = 1) -> int:
    """Add `amount` to the column `counter`, and return its new value."""
    column = state.c[counter]
    statement = update(state).values({column: column + amount}).returning(column)
    return int(connection.execute(statement).scalar_one())
