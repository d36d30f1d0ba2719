from tests.processes import wait_until
from tests.shop import get_item_ids

KETTLE = {
    "item_id": "kettle",
    "title": "Kettle",
    "categories": ["kitchen"],
    "available": True,
    "attributes": {"litres": 1.5, "note": "\x00", "serial": 10**30},
}


def test_an_omitted_field_keeps_its_value(api):
    api.put("/items", json=[KETTLE, {"item_id": "kettle", "title": "Steel kettle"}])
    api.put("/items", json=[{"item_id": "kettle", "available": False}])
    assert api.get("/items/kettle").json() == KETTLE | {"title": "Steel kettle", "available": False}


def test_deleted_item_is_excluded_until_put_again(api):
    api.post("/interactions", json={"user_id": "ann", "item_id": "kettle"})
    assert api.delete("/items/kettle").status_code == 204
    api.post("/interactions", json={"user_id": "bob", "item_id": "kettle"})
    assert get_item_ids(api.get("/popular")) == []
    assert api.get("/items/kettle").status_code == 404
    assert api.patch("/items/kettle", json={"available": True}).status_code == 404
    assert len(api.get("/users/ann/interactions").json()["interactions"]) == 1
    api.put("/items", json=[{"item_id": "kettle"}])
    assert get_item_ids(api.get("/popular")) == ["kettle"]


def test_invalid_item_is_reported_and_rejects_its_batch(api):
    invalid_fields = [
        ("titel", "x"),
        ("title", "\x00"),
        ("available", "no"),
        ("categories", "kitchen"),
    ]
    for field, value in [*invalid_fields, ("attributes", {"text": "x" * 70_000})]:
        response = api.put("/items", json=[KETTLE, {"item_id": "cup", field: value}])
        assert (response.status_code, response.json()["index"], response.json()["field"]) == (
            422,
            1,
            field,
        )
    assert api.put("/items", json=[KETTLE] * 10_001).status_code == 422
    assert api.get("/items/kettle").status_code == 404


def test_a_change_of_category_reaches_another_worker_within_five_seconds(start_api):
    first, second = start_api(), start_api()
    first.put("/items", json=[KETTLE])
    wait_until(
        lambda: get_item_ids(second.get("/popular?category=kitchen")) == ["kettle"], timeout=5
    )
    first.patch("/items/kettle", json={"categories": ["sale", "home"]})
    wait_until(lambda: get_item_ids(second.get("/popular?category=kitchen")) == [], timeout=5)
    assert get_item_ids(second.get("/popular?category=sale&category=home")) == ["kettle"]
