"""Context and user attributes, from HTTP to the pipeline's input."""

import json

import numpy as np
import pytest

from pgcn.model.data.contexts import encode_contexts
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.store.state import read_state
from tests.app.api.test_segment import build_identify, build_view, post_batch

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

VIEW = {"user_id": "ann", "item_id": "tea", "timestamp": 1_700_000_000}
CONTEXT = {"city": "Zürich\0", "floor": 3, "is_new": True, "score": 0.5}
INVALID_OBJECTS = [
    ({"city": {"name": "Bern"}}, "must be flat, and 'city'"),
    ({"tags": ["a"]}, "must be flat, and 'tags'"),
    ({"n": 10**400}, "within ±1e18"),
    ({"n": float("nan")}, "within ±1e18"),
    ({str(n): n for n in range(33)}, "at most 32 fields"),
    ({"x" * 65: 1}, "names of 1 to 64"),
    ({"": 1}, "names of 1 to 64"),
    ({"city": "\ud800"}, "lone surrogates"),
    ({"city": "x" * 2048}, "at most 2 KiB"),
    ([1], "valid dictionary"),
]


def put_user(api, user_id, **attributes):
    response = api.put("/users", json=[{"user_id": user_id, "attributes": attributes}])
    assert response.json() == {"upserted": 1}


def get_contexts(api, user_id):
    events = api.get(f"/users/{user_id}/interactions").json()["interactions"]
    return [event.get("context") for event in events]


def test_context_is_stored_and_is_not_part_of_an_events_identity(api):
    events = [VIEW | {"context": CONTEXT | {"absent": None}}, VIEW | {"context": {"city": "Bern"}}]
    events += [VIEW | {"timestamp": 1, "event_id": "e", "context": c} for c in ({}, CONTEXT, None)]
    assert api.post("/interactions", json=events).json() == {"accepted": 2, "duplicates": 3}
    assert get_contexts(api, "ann") == [CONTEXT, None]


@sqlite_only
def test_every_route_refuses_an_invalid_object(api):
    for value, reason in INVALID_OBJECTS:
        requests = [
            ("POST", "/interactions", VIEW | {"context": value}),
            ("POST", "/recommendations", {"context": value}),
            ("PUT", "/placements/home", {"context": value}),
            (
                "PUT",
                "/users",
                [{"user_id": u, "attributes": a} for u, a in [("ann", CONTEXT), ("bob", value)]],
            ),
        ]
        headers = {"Content-Type": "application/json"}
        responses = [
            api.request(method, path, content=json.dumps(body), headers=headers)
            for method, path, body in requests
        ]
        for response in (*responses, api.get("/popular", params={"context": json.dumps(value)})):
            assert response.status_code == 422
            assert reason in response.json()["detail"]
    assert api.get("/users/ann").status_code == 404


def test_put_replaces_attributes_and_erasure_removes_them(api):
    put_user(api, "a/b", **CONTEXT)
    assert api.get("/users/a%2Fb").json() == {"user_id": "a/b", "attributes": CONTEXT}
    put_user(api, "a/b", lang="de")
    assert api.get("/users/a%2Fb").json()["attributes"] == {"lang": "de"}
    api.delete("/users/a%2Fb")
    assert api.get("/users/a%2Fb").status_code == 404

    api.post("/interactions", json=VIEW)
    put_user(api, "ann", lang="de")
    put_user(api, "ann")
    assert api.get("/users/ann").json() == {"user_id": "ann", "attributes": {}}
    assert api.put("/users", json=[]).json() == {"upserted": 0}


def test_only_a_change_to_a_user_with_events_counts_as_an_edit(api, store):
    api.post("/interactions", json=VIEW)
    edit_counts = []
    for user_id, value in [("bob", 1), ("ann", 1), ("ann", 1), ("ann", True)]:
        put_user(api, user_id, plan=value)
        with store.read() as connection:
            edit_counts.append(read_state(connection).edits)
    assert edit_counts == [0, 1, 1, 2]


def test_a_merge_adds_the_visitors_attributes_that_fit(api):
    put_user(api, "ann", lang="de")
    for attributes in ({"lang": "fr", "plan": "plus"}, {str(n): n for n in range(32)}):
        put_user(api, "visitor", **attributes)
        api.post("/users/ann/merge", json={"from_user_id": "visitor"})
        assert api.get("/users/ann").json()["attributes"] == {"lang": "de", "plan": "plus"}
        assert api.get("/users/visitor").status_code == 404


def test_an_anonymous_sign_in_does_not_move_an_accounts_attributes(api):
    put_user(api, "ann", lang="de")
    post_batch(api, build_view("ann", "tea"), build_identify("ann", "bob"))
    assert api.get("/users/ann").json()["attributes"] == {"lang": "de"}
    assert api.get("/users/bob").json()["attributes"] == {}


@sqlite_only
def test_segment_stores_only_the_locale_and_the_device_type(api):
    context = {"ip": "192.0.2.1", "locale": "de-CH", "device": {"id": "B53", "type": "ios"}}
    contexts = [context, {"locale": ["de"]}, {"device": "phone"}, "text"]
    post_batch(api, *(build_view("ann", "tea", context=value) for value in contexts))
    assert get_contexts(api, "ann") == [None] * 3 + [{"device_type": "ios", "locale": "de-CH"}]


def test_every_list_passes_its_context_and_user_to_the_pipeline(api, monkeypatch):
    fields, found, build_queries = ["context.city", "user.lang"], [], Pipeline.build_queries

    def record_contexts(pipeline, request, user_ids, source, timestamps):
        found.extend(source.read_contexts(user_ids, request.context, fields))
        return build_queries(pipeline, request, user_ids, source, timestamps)

    api.post("/interactions", json=VIEW)
    put_user(api, "ann", lang="de")
    api.put("/placements/home", json={"context": {"city": "Basel"}})
    monkeypatch.setattr(Pipeline, "build_queries", record_contexts)
    context = {"city": "Bern"}
    for path in ("/popular", "/items/tea/similar", "/items/tea/bought-together"):
        api.get(path, params={"context": json.dumps(context)})
    for path in ("/users/ann/recommendations", "/users/ann/buy-again"):
        api.get(path, params={"context": json.dumps(context)})
    api.post("/recommendations", json={"user_id": "ann", "context": context, "placement": "home"})
    api.get("/popular", params={"placement": "home"})

    expected = [{"context.city": "Bern"}] * 3 + [{"context.city": "Bern", "user.lang": "de"}] * 3
    assert np.array_equal(found, encode_contexts(fields, [*expected, {"context.city": "Basel"}]))
