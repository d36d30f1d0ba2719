"""Resent events do not undo an erasure or a merge."""

import sqlite3
import time
from contextlib import closing

import pytest

from pgcn.store import schema
from pgcn.store.database import Store
from pgcn.store.events import event_log, users
from tests.shop import add_events

VISITOR = {"user_id": "visitor-5f2c", "item_id": "tea"}
RETRIABLE = [
    VISITOR | {"timestamp": 1000},
    VISITOR | {"timestamp": 2000, "event_id": "timed"},
    VISITOR | {"event_id": "untimed"},
    VISITOR | {"timestamp": int(time.time()) + 20 * 3600},
]


def list_event_user_ids(store):
    return [event.user_id for page in event_log.iterate_pages(store) for event in page]


def dump_tables(store):
    with store.read() as connection:
        tables = schema.metadata.tables.values()
        return repr([connection.execute(table.select()).all() for table in tables])


def test_erased_users_old_events_are_dropped_and_new_ones_accepted(store):
    add_events(store, RETRIABLE)
    exported = [event.as_json() for page in event_log.iterate_pages(store) for event in page]
    users.erase_user(store, "visitor-5f2c")
    never_stored = VISITOR | {"timestamp": time.time() - 60}
    assert add_events(store, [*RETRIABLE, *exported, never_stored]) == (0, 9)
    assert "5f2c" not in dump_tables(store)
    new = [VISITOR, VISITOR | {"event_id": "new"}, VISITOR | {"timestamp": int(time.time())}]
    assert add_events(store, new) == (3, 0)


def test_merge_redirects_old_events_but_not_new_ones(store):
    add_events(store, RETRIABLE)
    users.merge_users(store, "visitor-5f2c", "ann")
    assert add_events(store, RETRIABLE) == (0, 4)
    assert "5f2c" not in dump_tables(store)
    add_events(store, [VISITOR | {"timestamp": 3000}, VISITOR])
    assert list_event_user_ids(store) == ["ann"] * 5 + ["visitor-5f2c"]


def test_retries_follow_a_second_merge_and_an_erasure(store):
    add_events(store, RETRIABLE)
    users.merge_users(store, "visitor-5f2c", "old-account")
    users.merge_users(store, "old-account", "new-account")
    assert add_events(store, RETRIABLE) == (0, 4)
    users.erase_user(store, "new-account")
    assert add_events(store, RETRIABLE) == (0, 4)
    assert "account" not in dump_tables(store)


def test_shared_device_events_go_to_their_own_accounts(store):
    ann_event, bob_event = VISITOR | {"timestamp": 1000}, VISITOR | {"event_id": "later"}
    for event, account in ((ann_event, "ann"), (bob_event, "bob")):
        add_events(store, [event])
        users.merge_users(store, "visitor-5f2c", account)
    assert add_events(store, [ann_event, bob_event]) == (0, 2)
    assert list_event_user_ids(store) == ["ann", "bob"]


def test_repeated_merge_stores_one_tombstone(store):
    for _ in range(3):
        users.merge_users(store, "visitor-5f2c", "ann")
    with store.read() as connection:
        assert len(connection.execute(schema.tombstones.select()).all()) == 1


@pytest.mark.parametrize("user_with_event_id", ["ann", "visitor-5f2c"])
def test_merge_keeps_the_duplicate_with_an_event_id(store, user_with_event_id):
    duplicates = [
        VISITOR
        | {"user_id": user, "timestamp": 5, "event_id": "e" if user == user_with_event_id else None}
        for user in ("visitor-5f2c", "ann")
    ]
    add_events(store, duplicates)
    assert users.merge_users(store, "visitor-5f2c", "ann") == 0
    assert add_events(store, duplicates) == (0, 2)
    assert [event.event_id for page in event_log.iterate_pages(store) for event in page] == ["e"]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_scrub_blocked_by_a_backup_completes_after_a_restart(store, database_url):
    def is_id_on_disk():
        return any(b"5f2c" in path.read_bytes() for path in store.file.parent.glob("pgcn.db*"))

    add_events(store, RETRIABLE)
    with closing(sqlite3.connect(store.file, isolation_level=None)) as backup:
        backup.executescript("BEGIN; SELECT count(*) FROM events")
        users.erase_user(store, "visitor-5f2c")
        backup.execute("COMMIT")
        with closing(Store(database_url)) as restarted:
            assert is_id_on_disk()
            restarted.scrub()
            assert not is_id_on_disk()
