from dataclasses import replace
from functools import partial

import pytest
from sqlalchemy import update

from pgcn.model.data.snapshot import FORMAT_VERSION
from pgcn.serving.snapshot_cache import SnapshotCache
from pgcn.store import registry, schema
from tests.processes import wait_until
from tests.shop import get_item_ids, train_and_publish


@pytest.fixture
def publish(shop, settings, shop_model, monkeypatch):
    """Publishes the shop's model again, as a snapshot with a digest of its own."""

    def another(format, *_):
        another.count += 1
        metrics = shop_model.snapshot.metrics | {"copy": another.count}
        return replace(
            shop_model, snapshot=replace(shop_model.snapshot, metrics=metrics, format=format)
        )

    another.count = 0

    def publish(format=FORMAT_VERSION, **changes):
        monkeypatch.setattr("pgcn.training.run.train_model", partial(another, format))
        return train_and_publish(shop, settings.model_copy(update=changes))

    return publish


def get_serving_version(api):
    return api.get("/users/user-0/recommendations").json()["model_version"]


def test_a_new_model_serves_within_five_seconds_unless_one_is_pinned(shop_api, publish):
    publish()
    wait_until(lambda: get_serving_version(shop_api) == 2, timeout=5)
    assert shop_api.post("/models/1/pin").json()["pinned_version"] == 1
    publish()
    assert shop_api.get("/models").json()["serving_version"] == get_serving_version(shop_api) == 1
    assert shop_api.delete("/models/2/pin").status_code == 409
    assert shop_api.post("/models/9/pin").status_code == 404
    shop_api.delete("/models/1/pin")
    assert get_serving_version(shop_api) == 3


def test_derived_data_is_bounded_and_the_pinned_model_is_kept(
    shop, shop_api, publish, settings, monkeypatch
):
    monkeypatch.setattr(registry, "MAX_RUN_RECORDS", 4)
    shop_api.post("/models/1/pin")
    for _ in range(7):
        publish(keep_models=2)
    listed = {run["version"]: run["status"] for run in shop_api.get("/models").json()["models"]}
    assert listed == {8: "published", 7: "published", 6: "retired", 5: "retired", 1: "published"}
    assert shop_api.post("/models/6/pin").status_code == 409
    shop_api.delete("/models/1/pin")
    with shop.read() as connection:
        assert {row.version for row in connection.execute(schema.snapshot_chunks.select())} == {
            1,
            7,
            8,
        }
    assert len(list(settings.cache_dir.rglob("*.safetensors"))) == 1


def test_a_corrupt_snapshot_is_passed_over(shop, publish, start_api):
    publish()
    chunks = schema.snapshot_chunks
    with shop.write() as connection:
        connection.execute(update(chunks).where(chunks.c.version == 2).values(content=b"junk"))
    api = start_api()
    assert get_serving_version(api) == 1
    assert api.get("/readyz").status_code == 200


def test_a_snapshot_in_a_newer_format_is_passed_over(publish, start_api):
    publish(FORMAT_VERSION + 1)
    assert get_serving_version(start_api()) == 1


def test_a_model_that_cannot_be_cached_holds_up_nothing_else(shop_api, publish, settings):
    settings.cache_dir.rename(settings.cache_dir.with_name("moved"))
    settings.cache_dir.touch()
    publish(cold_interval=0, cache_dir=settings.cache_dir.with_name("other"))
    assert shop_api.patch("/items/tea-1", json={"available": False}).status_code == 200
    assert "tea-1" not in get_item_ids(shop_api.get("/popular?k=500"))
    assert (get_serving_version(shop_api), shop_api.get("/readyz").status_code) == (1, 503)
    settings.cache_dir.unlink()
    wait_until(
        lambda: get_serving_version(shop_api) == 2 and shop_api.get("/readyz").is_success, timeout=5
    )


def test_a_damaged_cache_file_is_fetched_again(shop, settings, start_api):
    SnapshotCache(shop, settings.cache_dir).open_serving()
    next(settings.cache_dir.rglob("*.safetensors")).write_bytes(b"half a file")
    api = start_api()
    assert get_serving_version(api) == 1
    assert len(get_item_ids(api.get("/users/user-0/recommendations"))) == 10
