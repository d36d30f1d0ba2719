"""Reporting, skipping and counting invalid events."""

from pgcn.store.events import ingestion_errors
from tests.processes import wait_until

VIEW = {"user_id": "ann", "item_id": "tea"}
MIXED_BATCH = [VIEW, {"user_id": "ann"}, VIEW | {"price": -1}, 7, VIEW | {"colour": "red"}, VIEW]
EXPECTED_ERRORS = [(1, "item_id"), (2, "price"), (3, None), (4, "colour")]


def get_rejections(response):
    return [(rejection["index"], rejection["field"]) for rejection in response.json()["rejected"]]


def get_stored_events(api):
    return api.get("/users/ann/interactions").json()["interactions"]


def test_rejected_batch_reports_invalid_events_up_to_limit(api):
    response = api.post("/interactions", json=MIXED_BATCH)
    assert (response.status_code, get_rejections(response)) == (422, EXPECTED_ERRORS)
    assert (response.json()["index"], response.json()["field"]) == EXPECTED_ERRORS[0]
    large_response = api.post("/interactions", json=[{}] * 300)
    assert len(get_rejections(large_response)) == 100
    assert large_response.json()["detail"].endswith("and 295 more")
    assert get_stored_events(api) == []


def test_skip_stores_valid_events_and_retry_adds_only_corrected_ones(api):
    options = {"params": {"on_error": "skip"}, "headers": {"Idempotency-Key": "k"}}
    response = api.post("/interactions", json=MIXED_BATCH, **options)
    assert (response.status_code, response.json()["accepted"], get_rejections(response)) == (
        201,
        2,
        EXPECTED_ERRORS,
    )
    retry = api.post("/interactions", json=[VIEW] * 6, **options)
    assert retry.json() == {"accepted": 4, "duplicates": 2, "rejected": []}
    assert api.post("/interactions?on_error=ignore", json=VIEW).status_code == 422


def test_reused_event_id_is_reported_or_skipped(api):
    lines = [VIEW | {"item_id": item, "event_id": "order-1"} for item in "abc"]
    rejected = api.post("/interactions", json=lines)
    assert (rejected.status_code, get_rejections(rejected)) == (
        409,
        [(1, "event_id"), (2, "event_id")],
    )
    skipped = api.post("/interactions?on_error=skip", json=[{}, *lines])
    assert get_rejections(skipped) == [(0, "user_id"), (2, "event_id"), (3, "event_id")]
    assert (skipped.json()["accepted"], skipped.json()["duplicates"]) == (1, 0)


def test_event_details_round_trip_and_are_size_limited(api):
    details = {"price": 9.99, "order_id": "7", "recommendation_id": "r"}
    details["properties"] = {"größe": [10**30, None], "nul": "\0"}
    assert api.post("/interactions", json=VIEW | details).status_code == 201
    assert details.items() <= get_stored_events(api)[0].items()
    for properties in ({"text": "x" * 9000}, [1], "{}"):
        response = api.post("/interactions", json=VIEW | {"properties": properties})
        assert get_rejections(response) == [(0, "properties")]


def test_rejected_events_and_unknown_types_are_counted_across_workers(store, start_api):
    api, other = start_api(), start_api(event_weights={"haggle": 2})
    api.post("/interactions", json=MIXED_BATCH[:2])
    api.post("/interactions", content="{", headers={"Content-Type": "application/json"})
    api.post("/interactions", json=[VIEW | {"type": t} for t in ("purchse", "haggle", "purchase")])
    api.post("/interactions?on_error=skip", json=[VIEW | {"x": 1}, VIEW | {"y": 1}])
    line = 'pgcn_rejected_events_total{outcome="skipped",reason="unknown field"} 2.0'
    wait_until(lambda: line in other.get("/metrics").text)
    with store.read() as connection:
        assert {row[1:] for row in ingestion_errors.list_daily_counts(connection)} == {
            ("refused", "missing item_id", 1),
            ("refused", "in a batch with a bad event", 1),
            ("refused", "not JSON", 1),
            ("skipped", "unknown field", 2),
        }

    def get_unknown_type_lines():
        lines = other.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith("pgcn_unknown_type_events")]

    assert wait_until(get_unknown_type_lines) == ['pgcn_unknown_type_events{type="purchse"} 1.0']
