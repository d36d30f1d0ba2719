"""Helpers that the commands share."""

from pgcn.settings import Settings
from pgcn.store.database import Store


def open_store(settings: Settings) -> Store:
    """Open the configured store, and create or migrate its schema."""
    store = Store(settings.database_url.get_secret_value())
    store.migrate()
    return store
