"""Every interface returns the same recommendations."""

import json
import re
from dataclasses import replace
from operator import itemgetter
from unittest.mock import ANY

import pyarrow as pa
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

import pgcn as library
from pgcn.cli.main import cli
from pgcn.files.importing import import_events, import_items
from pgcn.files.recommendations import export_recommendations
from pgcn.files.rows import ImportReport
from pgcn.library.inputs import MemoryStore
from pgcn.model.data.dataset import SECOND
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.evaluation.pipeline_recommender import SplitRanker
from pgcn.model.evaluation.splits import leave_last_out
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes.contract import TrainingResult
from pgcn.serving.recommender import Recommender
from tests.shop import (
    START_TIME,
    build_shop_events,
    build_shop_items,
    get_item_ids,
    train_and_publish,
)

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

USERS = 40
OPTIONS = [
    {},
    {"k": 25, "offset": 2, "exclude": ["tea-2"], "exclude_seen": False, "explain": True},
    {"category": ["tea", "toys"], "at": START_TIME + 41_000},
    {
        "filter": "price < 9",
        "boost": [{"filter": "brand = 'b'", "factor": 50}],
        "fields": ["price"],
    },
    {"max_per": {"brand": 2}, "pin": [{"item_id": "books-1", "position": 2}]},
    {"strategy": "popular"},
    {"novelty": 0.3, "diversity": 0.3},
]


def build_table(rows):
    return pa.Table.from_struct_array(pa.array(rows))


def build_event(user, item, event_type, seconds, **details):
    return {
        "user_id": user,
        "item_id": item,
        "type": event_type,
        "timestamp": START_TIME + seconds,
        **details,
    }


def train_service_and_library(store, settings, events, items):
    import_events(store, library.source(events), ImportReport())
    import_items(store, library.source(items), ImportReport())
    train_and_publish(store, settings.model_copy(update={"epochs": 2}))
    return library.fit(events, items, epochs=2)


def approximate_items(listed):
    """Add a tolerance to scores, because the compared requests run at slightly different times."""
    rounded = {"score": lambda score: score and pytest.approx(score, abs=1e-4)}
    rounded["because"] = lambda reasons: [reason | {"weight": ANY} for reason in reasons]
    return [item | {k: rounded[k](item[k]) for k in item.keys() & rounded} for item in listed]


def test_api_dashboard_export_evaluation_and_library_agree(store, settings, start_api, tmp_path):
    events = build_table(build_shop_events(USERS))
    dataset, user_ids = MemoryStore.read(events, None, progress=False).build_dataset()
    split = leave_last_out(dataset.events)
    model = train_service_and_library(
        store, settings, events.filter(split.is_training), build_table(build_shop_items())
    )
    api = start_api()

    recommender = Recommender(store, settings)
    recommender.refresh()
    export_recommendations(recommender.ranker, tmp_path / "lists.parquet", RecommendationRequest())
    exported = parquet.read_table(tmp_path / "lists.parquet").to_pylist()
    assert model.recommend_all().to_pylist() == approximate_items(exported)
    for user in ("user-0", "user-7"):
        expected = get_item_ids(api.get(f"/users/{user}/recommendations"))
        assert [item["item_id"] for item in model.recommend(user)] == expected
        assert [row["item_id"] for row in exported if row["user_id"] == user] == expected
        page = api.get("/dashboard/user", params={"id": user}).text
        displayed_ids = re.findall(
            r"<li [^>]*data-reason-ids.*?/dashboard/item\?id=([\w-]+)", page, re.S
        )
        assert displayed_ids == expected

    snapshot = recommender.ranker.model.snapshot
    assert snapshot.items.get_ids() == dataset.items.get_ids()
    visible = replace(dataset, events=dataset.events.take(split.is_training))
    ranks = SplitRanker(TrainingResult(snapshot).load_model(), visible, FeedbackConfig()).rank(
        split.cases
    )
    timestamps = split.cases.events.time[split.cases.target] // SECOND
    assert len(ranks) == USERS
    for user, request_time, rows in zip(ranks.user, timestamps, ranks.top_items, strict=True):
        expected = get_item_ids(
            api.get(f"/users/{user_ids.get_id(user)}/recommendations?at={request_time}")
        )
        assert list(map(dataset.items.get_id, rows)) == expected


def test_library_matches_api_for_every_list_and_option(store, settings, start_api):
    events = [
        *({"type": "purchase"} | row for row in build_shop_events(USERS) * 2),
        build_event("user-0", "tea-3", "dislike", 500),
        build_event("user-0", "toys-3", "impression", 510),
        build_event("onlooker", "only shown", "impression", 520),
        build_event("user-1", "tools-1", "rating", 2000, value=1),
        build_event("user-2", "tools-1", "rating", 2600, value=5),
        *(build_event("user-1", f"tea-{n}", "purchase", 3000 + n, order_id="o1") for n in range(3)),
        *(build_event("user-2", f"tea-{n}", "view", 3000 + n, order_id="o2") for n in range(3)),
        build_event("user-1", "tea-0", "return", 4000),
    ]
    items = [
        item | {"price": n % 15, "brand": "abcdefg"[n % 7], "available": n != 5}
        for n, item in enumerate([*build_shop_items(), {"item_id": "new", "title": "Tea no. 99"}])
    ]
    model, api = (
        train_service_and_library(store, settings, build_table(events), build_table(items)),
        start_api(),
    )

    for options in OPTIONS:
        in_url = options | {
            n: json.dumps(options[n]) for n in {"boost", "pin", "max_per"} & set(options)
        }
        for path, listed in {
            "/users/user-0/recommendations": model.recommend("user-0", **options),
            "/users/user-2/recommendations": model.recommend("user-2", **options),
            "/users/onlooker/recommendations": model.recommend("onlooker", **options),
            "/users/user-1/buy-again": model.buy_again("user-1", **options),
            "/users/user-2/recently-viewed": model.recently_viewed("user-2", **options),
            "/items/new/similar": model.similar("new", **options),
            "/items/tea-1/bought-together": model.bought_together("tea-1", **options),
            "/popular": model.popular(**options),
        }.items():
            reply = api.get(path, params=in_url).json()
            assert (listed, listed.next) == (
                approximate_items(reply["items"]),
                reply.get("next"),
            ), (
                path,
                options,
            )
        for subject in (
            {"history": ["tea-1", "toys-2"]},
            {"basket": ["tea-1", "tea-2"], "user_id": "user-0"},
            {"user_id": "user-1", "candidates": ["toys-1", "tea-9", "unknown", "books-2"]},
        ):
            reply = api.post("/recommendations", json=subject | options).json()
            assert model.recommend(**subject, **options) == approximate_items(reply["items"])
    controls = {"rotation": 1, "explore": 2, "min_score": 0, "at": START_TIME + 600, "k": 20}
    controls["category"] = "toys"
    listed = model.recommend("user-0", **controls)
    reply = api.get("/users/user-0/recommendations", params=controls).json()
    assert listed == approximate_items(reply["items"])
    assert listed != model.recommend("user-0", **controls | {"rotation": 0})
    with pytest.raises(library.UserError, match="rotation: needs a user_id"):
        model.popular(rotation=1)
    # Users with similar histories nearly tie, so their order is not compared.
    library_users, served = (
        model.audience("tea-1"),
        api.get("/items/tea-1/audience").json()["users"],
    )
    assert sorted(library_users, key=itemgetter("user_id")) == approximate_items(
        sorted(served, key=itemgetter("user_id"))
    )
    assert library_users == sorted(library_users, key=lambda user: -user["score"]) != []
    buy_again_rows = model.recommend_all(
        users=["user-1"], buy_again=True, fields="price", k=600
    ).to_pylist()
    assert [(row["item_id"], json.loads(row["attributes"])) for row in buy_again_rows] == [
        (item["item_id"], item["attributes"]) for item in model.buy_again("user-1", fields="price")
    ]
    assert "onlooker" in model.recommend_all()["user_id"].to_pylist()


def test_library_evaluation_matches_cli(store, database_url, monkeypatch):
    events = build_table(build_shop_events(USERS))
    import_events(store, library.source(events), ImportReport())
    monkeypatch.setenv("PGCN_DATABASE_URL", database_url)
    monkeypatch.setenv("PGCN_EPOCHS", "1")
    output = CliRunner().invoke(cli, ["evaluate", "--json"]).stdout
    assert library.evaluate(events, epochs=1) == json.loads(output)
