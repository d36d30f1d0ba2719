"""The correction is learned only where it helps, follows the store live, and keeps lists exact."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.special import expit

import pgcn
from pgcn.files.vectors import export_vectors
from pgcn.model.recipes import build_config, load_model
from pgcn.model.training.run import train_model
from pgcn.store.database import Store
from pgcn.store.dataset_loader import load_dataset
from tests.city_shop import CITIES, HOTELS_PER_CITY, build_city_events
from tests.shop import START_TIME, add_events, get_item_ids, train_and_publish

EVENTS = build_city_events()
END_TIME = START_TIME + 600 * 2200
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def add_all_events(store, events):
    for start in range(0, len(events), 1000):
        add_events(store, events[start : start + 1000])


def train_on_events(events, directory):
    store = Store(f"sqlite:///{directory}/pgcn.db")
    store.migrate()
    add_all_events(store, events)
    return train_model(load_dataset(store).log, build_config())


@pytest.fixture(scope="module")
def city_model(tmp_path_factory):
    return train_on_events(EVENTS, tmp_path_factory.mktemp("cities"))


@pytest.fixture
def city_api(store, settings, city_model, start_api, monkeypatch):
    add_all_events(store, EVENTS)
    monkeypatch.setattr("pgcn.training.run.train_model", lambda *_: city_model)
    monkeypatch.setattr("pgcn.serving.time_budget._SHARE", np.inf)
    train_and_publish(store, settings)
    return start_api()


def get_scores(api, user_id, **options):
    response = api.get(f"/users/{user_id}/recommendations", params={"k": 500} | options)
    return {item["item_id"]: item["score"] for item in response.json()["items"]}


def test_only_the_useful_context_field_is_learned(city_model):
    assert city_model.snapshot.metrics["correction"]
    assert load_model(city_model.snapshot).correction.fields == ["context.city"]


def test_a_log_of_random_choices_gets_no_correction(tmp_path):
    snapshot = train_on_events(build_city_events(is_city_useful=False), tmp_path).snapshot
    assert load_model(snapshot).correction is None


@sqlite_only
@pytest.mark.parametrize("path", ["/users/stranger/recommendations", "/popular"])
def test_a_first_visit_gets_the_items_of_its_context(city_api, path):
    for city in CITIES[:3]:
        response = city_api.get(path, params={"context": f'{{"city": "{city}"}}'})
        assert {item_id.split("-")[0] for item_id in get_item_ids(response)} == {city}
    explained = city_api.get(path, params={"context": f'{{"city": "{city}"}}', "explain": True})
    assert explained.json()["items"][0]["reason"] == "context"
    unknown = city_api.get(path, params={"context": '{"city": "Atlantis"}'})
    assert len(get_item_ids(unknown)) == 10


def test_new_events_reach_the_paths_and_erasure_removes_them(city_api):
    def get_first_item():
        params = {"context": '{"city": "Atlantis"}', "k": 1}
        return get_item_ids(city_api.get("/users/stranger/recommendations", params=params))[0]

    users, hotel = [f"diver-{number}" for number in range(3)], "city5-7"
    before = get_first_item()
    events = [
        {"user_id": user, "item_id": hotel, "timestamp": END_TIME, "context": {"city": "Atlantis"}}
        for user in users
    ]
    assert city_api.post("/interactions", json=events).is_success
    assert before != hotel == get_first_item()
    for user in users:
        assert city_api.delete(f"/users/{user}").is_success
    assert get_first_item() == before
    graph = city_api.app.service.recommender.ranker.item_store.event_graph
    assert len(graph.user_keys) == 2200


@sqlite_only
def test_an_item_has_one_score_whatever_the_rules_and_the_page(city_api):
    scores = get_scores(city_api, "user-2190")
    assert len(scores) >= len(CITIES) * HOTELS_PER_CITY - 2
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    pages = [get_scores(city_api, "user-2190", k=7, offset=start) for start in range(0, 180, 7)]
    assert [item_id for page in pages for item_id in page] == list(scores)
    top_item, last_item = next(iter(scores)), list(scores)[-1]
    for options in (
        {"filter": f"item_id IN ('{top_item}', '{last_item}')"},
        {"exclude_seen": False},
        {"exclude": top_item, "explain": True, "k": 5},
    ):
        others = get_scores(city_api, "user-2190", **options)
        shared = scores.keys() & others.keys()
        assert len(shared) >= 2
        assert {i: others[i] for i in shared} == pytest.approx({i: scores[i] for i in shared}, 1e-4)


@sqlite_only
def test_the_export_and_the_library_give_the_served_scores(city_api, store, settings, tmp_path):
    served = get_scores(city_api, "user-2190", exclude_seen=False)
    export_vectors(store, settings, tmp_path)
    users, items, terms = (
        parquet.read_table(tmp_path / f"{name}.parquet").to_pylist()
        for name in ("users", "items", "own")
    )
    [vector] = [row["vector"] for row in users if row["id"] == "user-2190"]
    logits = {row["id"]: np.dot(vector, row["vector"]) for row in items}
    for row in terms:
        logits[row["item_id"]] += row["term"] * (row["user_id"] == "user-2190")
    assert {item_id: expit(logit) for item_id, logit in logits.items()} == pytest.approx(
        served, 1e-3
    )

    listed = pgcn.fit(pa.Table.from_pylist(EVENTS)).recommend("user-2190", 500, exclude_seen=False)
    assert {item["item_id"]: item["score"] for item in listed} == pytest.approx(served, 1e-3)


@sqlite_only
def test_corrected_scores_sum_to_the_one_item_of_the_next_step(city_api):
    body = {"history": ["city3-0"], "context": {"city": "city3"}, "exclude_seen": False, "k": 500}
    items = city_api.post("/recommendations", json=body).json()["items"]
    assert sum(item["score"] for item in items) == pytest.approx(1, 0.3)
