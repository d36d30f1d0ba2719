import time

import numpy as np
import pytest
from pyarrow import parquet

from pgcn.errors import UserError
from pgcn.files.vectors import export_vectors
from pgcn.model.errors import ModelRejected, NotEnoughData
from pgcn.store import catalog, registry
from pgcn.store.events import users
from pgcn.store.snapshots import load_user_vectors
from pgcn.training.run import TrainingLockLost, run_training
from pgcn.training.window import load_training_dataset
from tests.shop import START_TIME, add_events, build_shop_events, get_item_ids, train_and_publish


@pytest.mark.parametrize("recipe", ["live", "pgcn-c", "pgcn-a"])
def test_exported_vectors_reproduce_served_scores(store, settings, start_api, tmp_path, recipe):
    add_events(store, build_shop_events(users=24))
    train_and_publish(store, settings.model_copy(update={"recipe": recipe}))
    add_events(store, [{"user_id": user, "item_id": "tea-3"} for user in ("newcomer", "user-1")])
    export_vectors(store, settings, tmp_path / "out")
    user_vectors, item_vectors = (
        dict(zip(*parquet.read_table(tmp_path / "out" / name).to_pydict().values(), strict=True))
        for name in ("users.parquet", "items.parquet")
    )
    assert len(user_vectors) == 25
    api = start_api()
    for user_id in ("user-0", "user-1", "newcomer"):
        items = api.get(f"/users/{user_id}/recommendations").json()["items"]
        logits = np.array([item_vectors[item["item_id"]] for item in items]) @ user_vectors[user_id]
        assert [item["score"] for item in items] == pytest.approx(
            1 / (1 + np.exp(-logits)), rel=1e-4
        )


@pytest.mark.parametrize(
    "pairs",
    [[], [("a", "x")], [("a", "x"), ("b", "x"), ("a", "x")], [("a", "x"), ("b", "y"), ("c", "z")]],
    ids=["no events", "one event", "one item", "no user with two events"],
)
def test_insufficient_data_is_reported_and_fallback_lists_are_served(store, settings, api, pairs):
    api.post("/interactions", json=[{"user_id": user, "item_id": item} for user, item in pairs])
    with pytest.raises(NotEnoughData) as raised:
        train_and_publish(store, settings)
    assert api.get("/models").json()["reason"] == str(raised.value)
    assert set(get_item_ids(api.get("/users/new/recommendations"))) == {item for _, item in pairs}


def test_one_user_is_sufficient_and_waiting_runs_reuse_their_version(store, settings, start_api):
    with pytest.raises(NotEnoughData):
        train_and_publish(store, settings)
    add_events(store, build_shop_events(users=1))
    assert train_and_publish(store, settings).version == 1
    api = start_api()
    assert get_item_ids(api.get("/users/user-0/recommendations")) == []
    assert len(get_item_ids(api.get("/users/user-0/recommendations?exclude_seen=false"))) == 6


@pytest.mark.parametrize(
    ("error", "status"),
    [(ModelRejected("it lost"), "rejected"), (MemoryError("it lost"), "failed")],
)
def test_failed_run_is_recorded_and_the_previous_model_serves(
    shop, settings, shop_api, monkeypatch, error, status
):
    def fail(*_):
        raise error

    monkeypatch.setattr("pgcn.training.run.train_model", fail)
    with pytest.raises(type(error)):
        train_and_publish(shop, settings)
    models = shop_api.get("/models").json()
    assert (models["serving_version"], models["models"][0]["status"]) == (1, status)
    assert "it lost" in models["models"][0]["reason"]
    assert "pgcn_training_failures_total 1.0" in shop_api.get("/metrics").text


@pytest.mark.parametrize("is_loss_detected", [True, False])
def test_run_that_lost_its_lock_does_not_publish(
    shop, settings, shop_model, monkeypatch, is_loss_detected
):
    def lose_lock(*_):
        if not is_loss_detected:
            with shop.write() as connection:
                registry.begin_run(connection, "live", "", 0, 0)
        return shop_model

    monkeypatch.setattr("pgcn.training.run.train_model", lose_lock)
    with pytest.raises(TrainingLockLost):
        run_training(shop, settings, lambda: not is_loss_detected)
    with shop.read() as connection:
        assert [version for version, _ in registry.list_servable(connection)] == [1]


def test_user_erased_during_a_run_gets_no_vector(store, settings):
    add_events(store, build_shop_events(users=12))
    paper = settings.model_copy(update={"recipe": "pgcn-c"})
    train_and_publish(store, paper, on_progress=lambda _: users.erase_user(store, "user-0"))
    with store.read() as connection:
        assert list(load_user_vectors(connection, 1, ["user-0", "user-1"])) == ["user-1"]


def test_window_limits_events_and_insufficient_memory_is_rejected(store, settings, monkeypatch):
    add_events(store, build_shop_events())
    add_events(
        store, [{"user_id": "ann", "item_id": "tea-1", "timestamp": START_TIME + 30 * 86_400}]
    )
    windowed = settings.model_copy(update={"training_window_days": 7})
    assert len(load_training_dataset(store, windowed).log.events) == 1
    monkeypatch.setattr("pgcn.training.resources.get_memory_limit", lambda: 1 << 20)
    with pytest.raises(UserError, match="PGCN_TRAINING_WINDOW_DAYS"):
        train_and_publish(store, settings)


def test_serving_model_is_the_warm_start_until_a_cold_run_is_due(
    shop, settings, shop_model, monkeypatch
):
    warm_starts = []

    def record_warm_start(_log, _config, start, _on_progress):
        warm_starts.append(start)
        return shop_model

    monkeypatch.setattr("pgcn.training.run.train_model", record_warm_start)
    add_events(shop, [{"user_id": "ann", "item_id": "tea-1"}])
    users.erase_user(shop, "user-0")
    train_and_publish(shop, settings)
    train_and_publish(shop, settings, cold=True)
    train_and_publish(shop, settings.model_copy(update={"cold_interval": 0}))
    assert warm_starts[0].known_event_count == len(build_shop_events()) - 6
    assert warm_starts[1:] == [None, None]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_memory_estimate_covers_a_catalog_with_many_tags(store, settings, pgcn, monkeypatch):
    add_events(store, build_shop_events())
    add_events(
        store, [{"user_id": n // 5, "item_id": n, "timestamp": START_TIME + n} for n in range(5000)]
    )
    tagged = [
        {"item_id": str(n), "categories": [f"{n}/{t}" for t in range(100)]} for n in range(5000)
    ]
    with store.write() as connection:
        catalog.upsert_items(connection, tagged)
    run = pgcn.start("train", epochs=1)
    peak = 0
    while run.poll() is None:
        peak = max(peak, run.memory_info().rss)
        time.sleep(0.02)
    assert run.returncode == 0, run.log.read_text()
    monkeypatch.setattr("pgcn.training.resources.get_memory_limit", lambda: peak)
    with pytest.raises(UserError, match="needs about"):
        load_training_dataset(store, settings)
