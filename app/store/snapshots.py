"""Snapshot files and user vectors, written and deleted in batches so that no writer is blocked."""

from collections.abc import Sequence
from itertools import count
from typing import IO

import numpy as np
from sqlalchemy import Connection, Table, delete, insert, select

from pgcn.model.arrays import Floats
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.store.database import Store
from pgcn.store.query import Query
from pgcn.store.registry import RunStatus
from pgcn.store.schema import runs, snapshot_chunks, user_vectors

_CHUNK_BYTES = 1 << 20
_VECTORS_PER_TRANSACTION = 2000

_EXISTING_USERS = Query("""
    SELECT given.value FROM {texts} AS given
    WHERE EXISTS (SELECT 1 FROM events WHERE user_id = given.value AND id + 0 <= :last_event)
""")
_VECTORS = Query("""
    SELECT user_id, vector FROM {texts} AS given CROSS JOIN user_vectors
    WHERE version = :version AND user_id = given.value
""")
_DELETE_ORPHANED_VECTORS = Query("""
    DELETE FROM user_vectors WHERE version IN (SELECT version FROM runs) AND user_id IN (
        SELECT given.value FROM {texts} AS given
        WHERE NOT EXISTS (SELECT 1 FROM events WHERE events.user_id = given.value))
""")


def upload_snapshot(store: Store, version: int, file: IO[bytes]) -> None:
    """Store `file` as the snapshot of `version`, one chunk per transaction."""
    for position, content in enumerate(iter(lambda: file.read(_CHUNK_BYTES), b"")):
        with store.write() as connection:
            chunk = {"version": version, "position": position, "content": content}
            connection.execute(insert(snapshot_chunks), chunk)


def download_snapshot(store: Store, version: int, file: IO[bytes]) -> None:
    """Write the snapshot of `version` to `file`."""
    chunks = select(snapshot_chunks.c.content).where(snapshot_chunks.c.version == version)
    for position in count():
        with store.read() as connection:
            content = connection.scalar(chunks.where(snapshot_chunks.c.position == position))
        if content is None:
            return
        file.write(content)


def save_user_vectors(
    store: Store, version: int, user_ids: Vocabulary, vectors: Floats, last_event: int
) -> None:
    """Store the vectors, except those of users who were erased or merged during training.

    Args:
        vectors: Shape (len(user_ids), dimension).
        last_event: The id of the last event that the run read.
    """
    for start in range(0, len(user_ids), _VECTORS_PER_TRANSACTION):
        rows = range(start, min(start + _VECTORS_PER_TRANSACTION, len(user_ids)))
        block = {user_ids.get_id(row): vectors[row].astype("<f4").tobytes() for row in rows}
        with store.write() as connection:
            present = _EXISTING_USERS.execute_with_list(
                connection, list(block), last_event=last_event
            ).scalars()
            if vector_rows := [(version, user_id, block[user_id]) for user_id in present]:
                target = "user_vectors (version, user_id, vector)"
                store.dialect.insert_rows(connection, target, vector_rows)


def load_user_vectors(
    connection: Connection, version: int, user_ids: Sequence[str]
) -> dict[str, Floats]:
    """Return the stored vector of each of `user_ids` that has one."""
    rows = _VECTORS.execute_with_list(connection, user_ids, version=version)
    return {row.user_id: np.frombuffer(row.vector, "<f4") for row in rows}


def delete_orphaned_vectors(connection: Connection, user_ids: Sequence[str]) -> None:
    """Delete the vectors of the `user_ids` that have no events left."""
    _DELETE_ORPHANED_VECTORS.execute_with_list(connection, user_ids)


def remove_unused(store: Store) -> None:
    """Delete the chunks and vectors that belong to no published or running model."""
    _remove_unused_rows(store, snapshot_chunks, "position", 8)
    _remove_unused_rows(store, user_vectors, "user_id", _VECTORS_PER_TRANSACTION)


def _remove_unused_rows(store: Store, table: Table, key: str, batch_size: int) -> None:
    in_use = select(runs.c.version).where(
        runs.c.status.in_([RunStatus.PUBLISHED, RunStatus.RUNNING])
    )
    with store.read() as connection:
        query = select(table.c.version).where(table.c.version.not_in(in_use)).distinct()
        unused = connection.scalars(query).all()
    for version in unused:
        matches_version = table.c.version == version
        batch_keys = select(table.c[key]).where(matches_version).limit(batch_size)
        deleted_count = batch_size
        while deleted_count == batch_size:
            with store.write() as connection:
                statement = delete(table).where(matches_version, table.c[key].in_(batch_keys))
                deleted_count = connection.execute(statement).rowcount
