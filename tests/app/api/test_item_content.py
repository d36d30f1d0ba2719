"""An item's description, url, image_url and embedding, through the API."""

import json

import numpy as np
import pytest

from pgcn.model.ranking.serving_model import ServingModel
from pgcn.store import catalog
from pgcn.store.state import read_state
from tests.shop import get_item_ids, train_and_publish

TEXTS = {"description": "<p>Boils water</p>", "url": "/kettle", "image_url": "https://a.example/k"}
KETTLE = {"item_id": "kettle", **TEXTS, "embedding": [0.1, -2, 3e-7]}
DEFAULTS = {"title": None, "categories": [], "available": True, "attributes": {}}


def test_fields_survive_partial_updates_until_cleared(api):
    api.put("/items", json=[KETTLE])
    api.put("/items", json=[{"item_id": "kettle", "available": True}])
    assert api.patch("/items/kettle", json={"title": None}).json() == DEFAULTS | KETTLE
    listed = api.get("/popular", params={"fields": list(TEXTS), "filter": "url = '/kettle'"})
    assert listed.json()["items"][0]["attributes"] == TEXTS
    api.patch("/items/kettle", json=dict.fromkeys(TEXTS) | {"embedding": []})
    assert api.get("/items/kettle").json() == DEFAULTS | {"item_id": "kettle"}


def test_attributes_with_the_names_of_fields_keep_working(api):
    api.put("/items", json=[{"item_id": "kettle", "attributes": TEXTS}])
    assert api.get("/items/kettle").json()["attributes"] == TEXTS
    options = {"fields": list(TEXTS), "filter": "url = '/kettle' AND description != ''"}
    assert api.get("/popular", params=options).json()["items"][0]["attributes"] == TEXTS
    api.patch("/items/kettle", json={"description": "New"})
    assert api.get("/popular", params=options).json()["items"][0]["attributes"] == TEXTS | {
        "description": "New"
    }


def test_invalid_content_rejects_its_batch(api):
    api.put("/items", json=[KETTLE])
    for field, value, expected in [
        ("embedding", [1, 2], "'cup' has width 2, and that of item 'kettle' has width 3"),
        ("embedding", [0] * 4097, "at most 4096 numbers"),
        ("embedding", [1, 2, 1e39], "finite"),
        ("embedding", [1, 2, 10**400], ""),
        ("embedding", [1, 2, float("nan")], ""),
        ("embedding", [1, True, "3"], "array of numbers"),
        ("description", "x" * 65_537, "at most 65536 characters"),
        ("url", "\x00", "NUL"),
    ]:
        body = json.dumps([{"item_id": "kettle", "url": None}, {"item_id": "cup", field: value}])
        response = api.put("/items", content=body, headers={"content-type": "application/json"})
        assert response.status_code == 422
        assert expected in response.json()["detail"]
    assert api.get("/items/kettle").json() == DEFAULTS | KETTLE
    assert api.get("/items/cup").status_code == 404


def test_width_can_change_once_no_other_item_has_the_old_one(api):
    api.put("/items", json=[KETTLE, KETTLE | {"item_id": "cup"}])
    assert api.patch("/items/cup", json={"embedding": [1]}).status_code == 422
    api.patch("/items/kettle", json={"embedding": None})
    assert api.patch("/items/cup", json={"embedding": [1]}).json()["embedding"] == [1]


def test_only_changes_that_the_model_reads_request_a_run(api, store):
    def count_edits(**change):
        api.put("/items", json=[KETTLE | change])
        with store.read() as connection:
            return read_state(connection).edits

    assert count_edits() == count_edits(url="/new", description="<i>Boils</i> water") == 1
    assert count_edits(description="Boils milk") == 2
    assert count_edits(description="Boils milk", embedding=[1, 2, 3]) == 3


@pytest.mark.parametrize(
    ("database_url", "field"),
    [("sqlite", "description"), ("postgresql", "embedding")],
    indirect=["database_url"],
)
def test_new_item_gets_similar_items_from_its_content(store, settings, start_api, field):
    random, api = np.random.default_rng(0), start_api()
    groups = [[random.bytes(4).hex() for _ in range(20)] for _ in range(4)]

    def build_item(item_id, group):
        embedding = np.eye(8)[group] + random.normal(0, 0.1, 8)
        content = {"description": f"<p>About topic{group}</p>", "embedding": embedding.tolist()}
        return {"item_id": item_id, field: content[field]}

    items = [build_item(item_id, group) for group, ids in enumerate(groups) for item_id in ids]
    api.put("/items", json=[*items, build_item("before-training", 1)])
    events = [
        {"user_id": str(user), "item_id": item_id, "timestamp": 1_700_000_000 + 60 * position}
        for user in range(120)
        for position, item_id in enumerate(random.permutation(groups[user % 4])[:8])
    ]
    api.post("/interactions", json=events)
    train_and_publish(store, settings)
    api.put("/items", json=[build_item("after-training", 2)])
    for item_id, group in ("before-training", 1), ("after-training", 2):
        similar = get_item_ids(api.get(f"/items/{item_id}/similar"))
        assert len(set(similar) & set(groups[group])) == 10

    serving_model = api.app.service.recommender.ranker.model
    for model, expected in (serving_model, ["after-training"]), (ServingModel(), []):
        with store.read() as connection:
            (loaded,) = catalog.iterate_changed_items(connection, 0, model)
        assert [item.item_id for item in loaded if getattr(item, field)] == expected
