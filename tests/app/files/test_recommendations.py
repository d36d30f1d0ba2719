import json

import pytest
from pyarrow import parquet

from pgcn.errors import UserError
from pgcn.files import recommendations
from pgcn.files.recommendations import export_recommendations
from pgcn.files.user_lists import read_user_ids
from pgcn.options import ListOptions
from pgcn.store.events import aggregates
from tests.shop import add_events, build_priced_items, build_shop_events, train_and_publish


def test_exported_recommendations_match_api(store, settings, start_api, tmp_path, monkeypatch):
    monkeypatch.setattr(recommendations, "_ROWS_PER_BLOCK", 200)
    add_events(store, build_shop_events(40))
    train_and_publish(store, settings)
    add_events(
        store,
        [
            {"user_id": "new", "item_id": "unknown to the model"},
            {"user_id": "user-0", "item_id": "tea-3", "type": "dislike"},
            *({"user_id": "heavy", "item_id": f"tea-{n // 60}"} for n in range(600)),
        ],
    )
    aggregates.aggregate_new_events(store)
    api = start_api()
    api.put("/items", json=[*build_priced_items(), {"item_id": "tea-1", "available": False}])

    rules = {
        "filter": "price >= 3 AND age_days >= 0",
        "boost": '[{"filter": "category = \'toys\'", "factor": 30}]',
        "max_per": "category:3",
        "pin": '[{"item_id": "tea-3", "position": 2}]',
    }
    varied = {"novelty": 0.3, "diversity": 0.3, "rotation": 0.3, "explore": 2}
    for options in ({}, {"k": 20, "category": ["tea"], "exclude_seen": False}, rules, varied):
        path = tmp_path / "lists.parquet"
        ranker = api.app.service.recommender.ranker
        export_recommendations(ranker, path, ListOptions(**options).build_request())
        expected = [
            {
                "user_id": user_id,
                "rank": rank,
                "item_id": item["item_id"],
                "score": item["score"] and pytest.approx(item["score"], abs=1e-5),
                "source": item["source"],
            }
            for user_id in sorted(["new", "heavy", *(f"user-{n}" for n in range(40))])
            for reply in [api.get(f"/users/{user_id}/recommendations", params=options)]
            for rank, item in enumerate(reply.json()["items"], 1)
        ]
        assert {row["source"] for row in expected} >= {"pgcn", "popular"}
        assert parquet.read_table(path).to_pylist() == expected


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_export_uses_user_file_and_placement_options(shop_api, pgcn):
    shop_api.put("/items", json=build_priced_items())
    saved = {"k": 3, "filter": "price < 5", "max_per": {"category": 1}, "fields": ["price"]}
    assert shop_api.put("/placements/mail", json=saved).is_success
    (pgcn.directory / "users.txt").write_text("user-7\nstranger\nuser-2\n")
    command = ["export", "recommendations", "mail.jsonl", "--users", "users.txt"]
    pgcn.run(
        *command,
        "--placement",
        "mail",
        "--filter",
        "price > 2",
        "-k",
        2,
        "--exclude",
        "tea-3,tea-4",
    )
    narrowed = {"filter": "price < 5 AND price > 2", "exclude": ["tea-3", "tea-4"], "k": 2}
    rows = map(json.loads, (pgcn.directory / "mail.jsonl").read_text().splitlines())
    assert [(row["user_id"], row["item_id"], row["attributes"]) for row in rows] == [
        (user_id, item["item_id"], item["attributes"])
        for user_id in ("user-7", "stranger", "user-2")
        for item in shop_api.post(
            "/recommendations", json=saved | narrowed | {"user_id": user_id}
        ).json()["items"]
    ]
    result = pgcn.run(*command, "--filter", "prize > 8", check=False)
    assert result.stderr.startswith("pgcn: --filter: no item has the attribute prize, at char")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("users.txt", "007\r\nann\r\n\r\n007\r\n"),
        ("users", "\ufeff007\nann"),
        ("users.csv", "user_id\n007\nann\n"),
        ("users.csv", "Name;Customer ID\nBond, J.;007\nAnn;ann\n"),
        ("users.jsonl", '{"user_id": "007"}\n{"user_id": "ann"}\n'),
    ],
)
def test_user_ids_are_read_from_common_file_layouts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_user_ids(tmp_path / name) == ["007", "ann"]


def test_table_without_user_column_is_rejected(tmp_path):
    (tmp_path / "users.csv").write_text("name,town\nAnn,Bonn\n")
    with pytest.raises(UserError, match="user_id"):
        read_user_ids(tmp_path / "users.csv")
