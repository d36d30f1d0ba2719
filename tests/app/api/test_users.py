import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select

from pgcn.store import schema
from tests.processes import wait_until
from tests.shop import add_events, build_shop_events, get_item_ids, train_and_publish

SECRET = "erase-me@example.com"


def test_merging_gives_the_account_the_visitors_history(shop_api):
    shop_api.post("/interactions", json={"user_id": "visitor", "item_id": "tea-3"})
    expected = get_item_ids(shop_api.get("/users/visitor/recommendations"))
    assert shop_api.post("/users/ann/merge", json={"from_user_id": "visitor"}).json() == {
        "moved": 1
    }
    assert shop_api.post("/users/ann/merge", json={"from_user_id": "ann"}).json() == {"moved": 0}
    assert get_item_ids(shop_api.get("/users/ann/recommendations")) == expected
    assert shop_api.get("/users/visitor/interactions").json() == {"interactions": []}


@pytest.mark.parametrize("recipe", ["live", "pgcn-c"])
def test_erasure_is_immediate_under_pinned_model(store, settings, api, tmp_path, recipe):
    add_events(
        store,
        build_shop_events(users=12)
        + [event | {"user_id": SECRET} for event in build_shop_events(1)],
    )
    api.put("/users", json=[{"user_id": SECRET, "attributes": {"email": SECRET}}])
    train_and_publish(store, settings.model_copy(update={"recipe": recipe}))
    api.post("/models/1/pin")
    assert api.get(f"/users/{SECRET}/recommendations").json()["items"][0]["source"] == "pgcn"

    assert api.delete(f"/users/{SECRET}").json() == {"erased": 6}
    assert api.get(f"/users/{SECRET}/recommendations").json()["items"][0]["source"] == "popular"
    with store.read() as connection:
        for table in schema.metadata.sorted_tables:
            assert SECRET not in str(connection.execute(select(table)).all())
    for file in filter(
        lambda path: path.is_file() and "-shm" not in path.name, tmp_path.rglob("*")
    ):
        assert SECRET.encode() not in file.read_bytes(), file


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_erasure_does_not_block_on_backup_and_completes_after_it(store, api):
    api.post("/interactions", json={"user_id": SECRET, "item_id": "tea"})
    files = [store.file, store.file.with_name("pgcn.db-wal")]
    with closing(sqlite3.connect(store.file, isolation_level=None)) as backup:
        backup.execute("BEGIN").execute("SELECT * FROM events").fetchall()
        assert api.delete(f"/users/{SECRET}").elapsed.total_seconds() < 3
    wait_until(lambda: not any(SECRET.encode() in file.read_bytes() for file in files), timeout=5)
