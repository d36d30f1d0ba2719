"""Trainer heartbeats. The live trainer that started last determines the training settings."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from pgcn import times
from pgcn.store.dialects import get_dialect
from pgcn.store.schema import trainers

HEARTBEAT_INTERVAL_SECONDS = 3
_HEARTBEAT_TIMEOUT = 15 * times.SECOND


class TrainerRecord(NamedTuple):
    name: str
    settings: str  # a digest
    started_at: int


def send_heartbeat(connection: Connection, trainer: TrainerRecord) -> None:
    """Record that `trainer` is alive, and delete the records that are over a day old."""
    now = times.now()
    insert = get_dialect(connection).upsert(trainers).values(**trainer._asdict(), seen_at=now)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_={"seen_at": now}))
    connection.execute(delete(trainers).where(trainers.c.seen_at < now - times.DAY))


def deregister_trainer(connection: Connection, trainer: TrainerRecord) -> None:
    """Delete the record of `trainer`."""
    connection.execute(delete(trainers).where(trainers.c.name == trainer.name))


def list_live_trainers(connection: Connection) -> list[TrainerRecord]:
    """Return the trainers with a recent heartbeat, the last started first."""
    query = (
        select(*(trainers.c[name] for name in TrainerRecord._fields))
        .where(trainers.c.seen_at > times.now() - _HEARTBEAT_TIMEOUT)
        .order_by(trainers.c.started_at.desc(), trainers.c.name)
    )
    return [TrainerRecord(*row) for row in connection.execute(query)]
