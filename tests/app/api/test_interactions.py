import json
import time
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from pgcn.validation import parse_events
from tests.shop import get_item_ids

VIEW = {"user_id": "ann", "item_id": "tea"}
JSON_HEADERS = {"Content-Type": "application/json"}


def get_history(api, user_id="ann", **params):
    response = api.get(f"/users/{quote(user_id, safe='')}/interactions", params=params)
    return response.json()["interactions"]


def test_posted_event_round_trips(api):
    event = VIEW | {
        "type": "Purchase",
        "timestamp": "2026-03-01T11:00:00+01:00",
        "value": 2,
        "event_id": "o/1",
    }
    response = api.post("/interactions", json=event)
    assert (response.status_code, response.json()) == (201, {"accepted": 1, "duplicates": 0})
    assert get_history(api) == [event | {"type": "purchase", "timestamp": "2026-03-01T10:00:00Z"}]


def test_equivalent_timestamp_formats_are_deduplicated(api):
    timestamps = [
        1772359200,
        1772359200000,
        1772359200.0,
        "1772359200",
        "2026-03-01 10:00",
        "2026-03-01T10:00:00Z",
    ]
    response = api.post(
        "/interactions", json=[VIEW | {"timestamp": timestamp} for timestamp in timestamps]
    )
    assert response.json() == {"accepted": 1, "duplicates": 5}


def test_compact_date_is_parsed_and_type_is_normalized(api):
    api.post("/interactions", json=VIEW | {"timestamp": "20260301", "type": " Cart "})
    assert (get_history(api)[0]["timestamp"], get_history(api)[0]["type"]) == (
        "2026-03-01T00:00:00Z",
        "cart",
    )


def test_unknown_field_errors_are_capped():
    with pytest.raises(ValidationError) as raised:
        parse_events([VIEW | dict.fromkeys(map(str, range(100_000)))])
    assert raised.value.error_count() == 18


def test_integer_id_equals_its_string_and_leading_zeros_differ(api):
    api.post("/interactions", json=[{"user_id": u, "item_id": "tea"} for u in (7, "7", "007")])
    assert (len(get_history(api, "7")), len(get_history(api, "007"))) == (2, 1)


INVALID_FIELDS = [
    ("user_id", ""),
    ("user_id", "x" * 257),
    ("user_id", "line\n"),
    ("user_id", "\x00"),
    ("user_id", "\ud800"),
    ("item_id", 1.10),
    ("item_id", True),
    ("item_id", None),
    ("type", ""),
    ("timestamp", "03/04/2024"),
    ("timestamp", time.time() + 3 * 86_400),
    ("timestamp", -1),
    ("timestamp", 10**400),
    ("timestamp", float("nan")),
    ("timestamp", []),
    ("value", -1),
    ("value", 10**400),
    ("value", float("inf")),
    ("value", True),
    ("event_id", ""),
    ("timestmap", 5),
]


def test_invalid_event_is_reported_and_rejects_its_batch(api):
    for field, value in INVALID_FIELDS:
        body = json.dumps([VIEW, VIEW | {field: value}])
        response = api.post("/interactions", content=body, headers=JSON_HEADERS)
        assert response.status_code == 422, (field, value)
        assert response.json()["detail"].startswith(f"index 1, {field}: ")
        assert (response.json()["index"], response.json()["field"]) == (1, field)
    assert get_history(api) == []


def test_malformed_body_is_rejected(api):
    bodies = [
        b"",
        b"{",
        b"5",
        b"[5]",
        b"\xff\xfe\xfa",
        b"[" * 100_000,
        b"1" * 5000,
        b'{"\\ud800": 1}',
    ]
    for method, path in [
        ("POST", "/interactions"),
        ("PUT", "/items"),
        ("POST", "/recommendations"),
    ]:
        for body in bodies:
            response = api.request(method, path, content=body, headers=JSON_HEADERS)
            assert response.status_code in (400, 422), (path, body[:20])
            assert response.json()["detail"]


def test_reused_event_id_is_a_conflict(api):
    event_with_id = VIEW | {"event_id": "order-1"}
    api.post("/interactions", json=event_with_id)
    assert api.post("/interactions", json=event_with_id).json() == {"accepted": 0, "duplicates": 1}
    response = api.post("/interactions", json=[VIEW, event_with_id | {"item_id": "cup"}])
    assert (response.status_code, response.json()["index"]) == (409, 1)
    assert len(get_history(api)) == 1


def test_an_idempotency_key_makes_a_retry_safe(api):
    def post_with_key(key, events):
        return api.post("/interactions", json=events, headers={"Idempotency-Key": key})

    assert post_with_key("a", [VIEW, VIEW]).json() == {"accepted": 2, "duplicates": 0}
    assert post_with_key("a", [VIEW, VIEW]).json() == {"accepted": 0, "duplicates": 2}
    assert post_with_key("b", [VIEW]).json() == {"accepted": 1, "duplicates": 0}
    assert post_with_key("b", [VIEW | {"item_id": "cup"}]).status_code == 409


def test_batch_is_limited_to_ten_thousand_events(api):
    assert api.post("/interactions", json=[VIEW] * 10_001).status_code == 413
    assert api.post("/interactions", json=[VIEW] * 10_000).json()["accepted"] == 10_000
    assert len(get_history(api)) == 100
    assert len(get_history(api, offset=9_990)) == 10


def test_the_longest_ids_fit_in_every_index(api):
    user, item, name = (
        "".join(chr(0x20000 + (n * step) % 40_000) for n in range(256))
        for step in (7919, 104_729, 611)
    )
    event = {"user_id": user, "item_id": item, "event_id": name, "type": name[:64]}
    assert api.post("/interactions", json=event).status_code == 201
    assert get_item_ids(api.get("/popular")) == [item]


any_id = st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1, max_size=12)
special_character_id = st.sampled_from(
    ["a/similar", "a%2Fb", "50% off?", "#1 + 2", " x ", "a/../b", "'; --"]
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given((any_id | special_character_id).filter(lambda name: name not in (".", "..")))
def test_ids_are_opaque_in_every_url(api, name):
    encoded = quote(name, safe="")
    api.post("/interactions", json={"user_id": name, "item_id": name})
    assert get_history(api, name)[0]["item_id"] == name
    assert api.get(f"/items/{encoded}").json()["item_id"] == name
    assert name not in get_item_ids(api.get(f"/users/{encoded}/recommendations?k=500"))
    assert name not in get_item_ids(api.get(f"/items/{encoded}/similar?k=500"))
    assert name in get_item_ids(api.get("/popular?k=500"))
    assert name not in get_item_ids(
        api.get(f"/users/nobody/recommendations?k=500&exclude={encoded}")
    )
