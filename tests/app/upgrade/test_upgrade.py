"""Data stored by a release survives the upgrade, and its models return the same lists."""

import json
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import pgcn
from pgcn import times
from pgcn.store import histories, schema
from pgcn.store.analytics import placement_metrics, placements
from pgcn.store.database import Store, version_table
from pgcn.store.events import aggregates
from pgcn.store.state import read_state
from pgcn.validation import Event, parse_event_timestamp
from tests.shop import add_events, train_and_publish

RELEASES = ["0.1.0", "0.2.0"]
every_release = pytest.mark.parametrize("release", RELEASES)


@cache
def read_archive(release):
    """The files that record_release.py wrote, by name."""
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as tar:
        return {entry.name: tar.extractfile(entry).read() for entry in tar}


@pytest.fixture
def release():
    return RELEASES[0]


@pytest.fixture
def recorded(release, database_url, tmp_path, request):
    """Restore the release's store, and return the release's recorded responses."""
    files = read_archive(release)
    if database_url.startswith("sqlite"):
        with closing(sqlite3.connect(tmp_path / "pgcn.db")) as database:
            database.executescript(files["sqlite.sql"].decode())
        return json.loads(files["sqlite.json"])
    restore = request.getfixturevalue("postgres").binaries / "pg_restore"
    subprocess.run([restore, "--dbname", database_url], input=files["postgresql.dump"], check=True)
    return json.loads(files["postgresql.json"])


@pytest.fixture
def store(recorded, database_url):
    store = Store(database_url)
    store.migrate()
    yield store
    store.close()


def select_fields(fields, record):
    return {name: record[name] for name in fields}


@every_release
def test_upgrade_preserves_all_stored_data(recorded, store, api):
    with store.read() as connection:
        options = {"version_table": version_table(connection)}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []
        events = connection.execute(schema.events.select().order_by("id")).mappings().all()
        items = connection.execute(schema.items.select().order_by("item_id")).mappings().all()
    assert [select_fields(recorded["events"][0], event) for event in events] == [
        event | {"timestamp": parse_event_timestamp(event["timestamp"])}
        for event in recorded["events"]
    ]
    assert [select_fields(recorded["items"][0], item) for item in items] == recorded["items"]
    assert f"pgcn_stored_events {len(events)}.0" in api.get("/metrics").text

    models = api.get("/models").json()
    assert (models["serving_version"], models["pinned_version"]) == (1, 1)
    assert [select_fields(recorded["models"][0], run) for run in models["models"]] == recorded[
        "models"
    ]
    merged = api.get("/users/user-0/interactions").json()["interactions"]
    assert "v/1" in [event["event_id"] for event in merged]
    assert api.post("/interactions", json=recorded["events"]).json()["accepted"] == 0


def get_model_scores(reply):
    """Return the scores of model-ranked items. Popular items do not depend on the snapshot."""
    return {item["item_id"]: item["score"] for item in reply["items"] if item["source"] == "pgcn"}


@every_release
def test_model_of_each_recipe_serves_the_same_lists(recorded, api):
    for version, lists in recorded["lists"].items():
        api.post(f"/models/{version}/pin").raise_for_status()
        for method, path, body, expected in lists:
            actual = api.request(method, path, json=body).json()
            assert actual["model_version"] == int(version)
            assert get_model_scores(expected) or "buy-again" in path, path
            # Not the order itself, in which another processor's rounding may swap near ties.
            assert get_model_scores(actual) == pytest.approx(
                get_model_scores(expected), rel=1e-4
            ), (version, path)
            in_order = pytest.approx(list(get_model_scores(expected).values()), rel=1e-4)
            assert list(get_model_scores(actual).values()) == in_order, (version, path)


@every_release
def test_training_continues_with_a_pinned_model(store, settings, api):
    add_events(store, [{"user_id": "user-2", "item_id": "tools-1"}])
    run = train_and_publish(store, settings.model_copy(update={"cold_interval": 1e9, "epochs": 2}))
    assert (run.version, run.status) == (4, "published")
    assert api.get("/models").json()["serving_version"] == 1
    assert api.delete("/models/1/pin").json()["serving_version"] == 4


@pytest.mark.parametrize("release", RELEASES[1:])
def test_placements_reports_and_experiments_are_preserved(recorded, api):
    assert (
        select_fields(recorded["placement"], api.get("/placements/home").json())
        == recorded["placement"]
    )
    [revision] = api.get("/placements/home/history").json()["revisions"]
    assert {"name": "home", "strategy": "pgcn"} | revision["options"] == recorded["placement"]
    totals = ["lists", "clicks", "purchases", "revenue"]
    with api.app.service.store.read() as connection:
        [day] = connection.execute(schema.placement_days.select()).mappings()
    with patch.object(times, "now", return_value=day["day"] * times.DAY):
        report = api.get("/placements/home/report").json()
    assert select_fields(totals, report) == select_fields(totals, recorded["report"])
    assert (report["revenue"], report["orders"]) == (19.99, 1)
    assert [item["revenue"] for item in report["top_items"]] == [19.99]
    experiment = api.get("/experiments/first").json()
    fields = ["placement", "started_at", "stopped_at", "variants"]
    assert select_fields(fields, experiment) == select_fields(fields, recorded["experiment"])


@pytest.mark.parametrize("release", RELEASES[1:])
def test_totals_of_a_deleted_placement_stay_apart_from_its_name(recorded, database_url):
    with closing(Store(database_url)) as store:
        with store.write() as connection:
            connection.exec_driver_sql("DELETE FROM placements")
        store.migrate()
        with store.write() as connection:
            placements.upsert_placement(connection, "home", {})
            assert list(placement_metrics.sum_by_placement(connection)) == [("home", True)]


@pytest.mark.parametrize("release", RELEASES[1:])
def test_saved_library_model_returns_the_same_lists(release, tmp_path):
    files = read_archive(release)
    (tmp_path / "model.pgcn").write_bytes(files["model.pgcn"])
    model = pgcn.load(tmp_path / "model.pgcn")
    for method, arguments, expected in json.loads(files["library.json"]):
        actual = getattr(model, method)(**arguments)
        assert get_model_scores({"items": expected})
        assert get_model_scores({"items": actual}) == pytest.approx(
            get_model_scores({"items": expected}), rel=1e-4
        )


def test_reimport_with_prices_and_orders_is_deduplicated(recorded, store):
    reimported = [event | {"price": 3, "order_id": "7"} for event in recorded["events"]]
    assert add_events(store, reimported) == (0, len(reimported))


def test_migration_deduplicates_events_left_by_a_merge(recorded, database_url):
    duplicates = [("tea", "a"), ("tea", None), ("cup", None), ("cup", "b")]
    with closing(Store(database_url)) as store:
        with store.write() as connection:
            rows = [("ann", "view", 5, *duplicate) for duplicate in duplicates]
            target = "events (user_id, type, timestamp, item_id, event_id)"
            store.dialect.insert_rows(connection, target, rows)
        store.migrate()
        with store.read() as connection:
            remaining = histories.read_event_page(connection, "ann", 10)[::-1]
    assert [(event.item_id, event.event_id) for event in remaining] == [
        duplicates[0],
        *duplicates[2:],
    ]


def test_migration_clamps_future_timestamps(recorded, database_url):
    now = times.now()
    sent = [("a", now + times.DAY // 2), ("b", now + times.DAY // 2), ("real", now - times.SECOND)]
    with closing(Store(database_url)) as store:
        with store.write() as connection:
            rows = [("ann", item, "view", timestamp) for item, timestamp in sent]
            store.dialect.insert_rows(
                connection, "events (user_id, item_id, type, timestamp)", rows
            )
        store.migrate()
        aggregates.aggregate_new_events(store)
        with store.read() as connection:
            real, b, a = histories.read_event_page(connection, "ann", 10)
            assert (
                sum(day.events for day in aggregates.list_daily_aggregates(connection))
                == len(recorded["events"]) + 3
            )
        assert real.item_id == "real"
        assert a.timestamp == b.timestamp < real.timestamp
        assert add_events(store, [Event(*row).as_json() for row in rows]) == (0, 3)


@every_release
def test_first_request_after_the_upgrade_has_rebuilt_aggregates(recorded, store, api):
    assert len(api.get("/popular").json()["items"]) == 10
    with store.read() as connection:
        state = read_state(connection)
        assert (state.aggregated_through, state.events) == (
            state.last_event,
            len(recorded["events"]),
        )
        assert connection.execute(schema.raters.select()).all() == [("José/7", 10)]
