"""The dashboard's active sessions, shared by all workers and replicas."""

from collections.abc import Collection

from sqlalchemy import delete, insert, select

from pgcn import times
from pgcn.store.database import Store
from pgcn.store.schema import sessions


def insert_session(store: Store, session_id: str, expires_at: int) -> None:
    """Store a session, and delete the expired ones."""
    with store.write() as connection:
        connection.execute(delete(sessions).where(sessions.c.expires_at <= times.now()))
        connection.execute(insert(sessions).values(id=session_id, expires_at=expires_at))


def has_active_session(store: Store, session_ids: Collection[str]) -> bool:
    """Return whether any of `session_ids` is stored and has not expired."""
    is_active = sessions.c.id.in_(session_ids), sessions.c.expires_at > times.now()
    with store.read() as connection:
        return connection.scalar(select(sessions.c.id).where(*is_active).limit(1)) is not None


def delete_sessions(store: Store, session_ids: Collection[str]) -> list[str]:
    """Delete `session_ids`, and return those that this store had."""
    query = delete(sessions).where(sessions.c.id.in_(session_ids)).returning(sessions.c.id)
    with store.write() as connection:
        return list(connection.scalars(query))
