"""Which events were sent anonymously, and the dashboard's sessions."""

from hashlib import blake2b

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
IS_FROM_TRACKER = "event_id LIKE 'segment:%' AND import_number IS NULL"


def upgrade() -> None:
    op.add_column("events", sa.Column("is_anonymous", sa.Boolean))
    op.add_column("departures", sa.Column("is_anonymous", sa.Boolean))
    op.create_table(
        "sessions",
        sa.Column("id", NAME, primary_key=True),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
    )
    _mark_anonymous_events(op.get_bind())


def _mark_anonymous_events(connection: sa.Connection) -> None:
    """Mark a tracker's events whose user_id was an anonymousId, and never an account."""
    digests = set(connection.scalars(sa.text("SELECT digest FROM identities")))
    if not digests:
        return
    salt = bytes.fromhex(connection.scalars(sa.text("SELECT salt FROM state")).one())

    def has_role(role: str, user_id: str) -> bool:
        key = f"{role}\n{user_id}".encode()
        return blake2b(key, digest_size=12, salt=salt).hexdigest() in digests

    candidates = sa.text(f"""
        SELECT user_id FROM events WHERE {IS_FROM_TRACKER}
        EXCEPT SELECT merged_into FROM departures
    """)
    visitors = [
        {"user_id": user_id}
        for user_id in connection.scalars(candidates)
        if has_role("visitor", user_id) and not has_role("account", user_id)
    ]
    if visitors:
        mark = (
            f"UPDATE events SET is_anonymous = TRUE WHERE user_id = :user_id AND {IS_FROM_TRACKER}"
        )
        connection.execute(sa.text(mark), visitors)
