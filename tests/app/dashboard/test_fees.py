from pgcn.analytics.fees import find_likely_fees
from tests.app.dashboard.helpers import extract_text
from tests.shop import START_TIME, get_item_ids

TITLES = {
    "0": "Next Day Carriage",
    "1": "DOTCOM POSTAGE",
    "2": "FRENCH CARRIAGE LANTERN",
    "3": "VINTAGE POST OFFICE CABINET",
    "4": "Packing cubes",
}


def build_events():
    """Each order has one product and the line `x`. Twenty users once paid the unviewed `y`."""
    events = []
    for user in range(60):
        for order in range(4):
            common = {"user_id": user, "timestamp": START_TIME + 86_400 * order}
            product_id = (user + order) % 12
            events += [common | {"item_id": item_id} for item_id in (product_id, "x")]
            lines = [product_id, "x", *(["y"] if user < 20 and not order else [])]
            events += [common | {"item_id": item_id, "type": "order"} for item_id in lines]
    return events


def test_fees_are_detected_by_title_and_behavior_and_can_be_withdrawn(api, store):
    api.put("/items", json=[{"item_id": key, "title": title} for key, title in TITLES.items()])
    assert "Likely fees" not in api.get("/").text
    assert api.post("/interactions", json=build_events()).is_success
    with store.read() as connection:
        assert [(fee.item_id, *fee[2:]) for fee in find_likely_fees(connection)] == [
            ("x", False, False, 1),
            ("0", True, False, None),
            ("1", True, False, None),
            ("y", False, True, None),
        ]

    assert "in 100% of its buyers’ later orders" in extract_text(api.get("/"))
    for action, is_listed in (("withdraw", False), ("restore", True)):
        url = f"/dashboard/fees/{action}?id=x"
        assert f"POST {url}" in api.get("/").text
        assert api.post(url).status_code == 204
        assert ("x" in get_item_ids(api.get("/users/1/buy-again"))) == is_listed
