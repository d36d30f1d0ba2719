import random
from contextlib import suppress

import pytest

from pgcn.errors import Conflict, UserError
from pgcn.files import importing
from pgcn.files.rows import ImportReport
from pgcn.store.events import aggregates, imports
from pgcn.store.state import read_state
from tests.app.files.helpers import get_counts, get_stored_events, import_file
from tests.shop import add_events


@pytest.fixture(autouse=True)
def small_batch_sizes(monkeypatch):
    """Make a few rows span several batches, windows and transactions."""
    monkeypatch.setattr("pgcn.files.delimited.BATCH_SIZE", 20)
    monkeypatch.setattr(importing, "_EVENTS_PER_TRANSACTION", 15)
    monkeypatch.setattr(importing, "_WINDOW_BYTES", 2000)
    monkeypatch.setattr(importing, "_DUPLICATE_ID_BATCH_SIZE", 4)
    monkeypatch.setattr("pgcn.store.events.deduplication._PREFILTER_MIN_EVENTS", 5)
    monkeypatch.setattr(aggregates, "_EVENTS_PER_READ", 30)


def format_csv(rows):
    return "\n".join(",".join(map(str, row)) for row in [rows[0], *map(dict.values, rows)])


def generate_rows(count=150):
    choose = random.Random(0).choice
    return [
        {"user_id": choose("abcde"), "item_id": choose("wxyz"), "timestamp": choose(range(6))}
        for _ in range(count)
    ]


def get_events_by_user(store):
    return sorted(get_stored_events(store), key=lambda event: event.user_id)


def test_import_matches_http_ingestion_and_updates_aggregates(store, sqlite_store, write_file):
    rows = generate_rows()
    for row in rows:
        add_events(sqlite_store, [row])
    distinct = len(get_stored_events(sqlite_store))
    assert get_counts(import_file(store, write_file(format_csv(rows)))) == (
        distinct,
        len(rows) - distinct,
    )
    assert get_events_by_user(store) == get_events_by_user(sqlite_store)
    with store.read() as connection:
        state = read_state(connection)
    assert (state.events, state.users) == (distinct, 5)
    assert get_counts(import_file(store, write_file(format_csv(rows)))) == (0, len(rows))


def test_untimed_rows_keep_row_order_and_reimport_is_idempotent(store, write_file):
    pairs = [(row["user_id"], row["item_id"]) for row in generate_rows(50)]
    content = format_csv([{"user": user, "item": item} for user, item in pairs])
    assert get_counts(import_file(store, write_file(content))) == (50, 0)
    chronological = sorted(get_stored_events(store), key=lambda event: event.timestamp)
    assert [event[:2] for event in chronological] == pairs
    resaved = write_file(content.replace(",", ";").replace("\n", "\r\n"), "copy.txt")
    assert get_counts(import_file(store, resaved)) == (0, 50)
    assert get_counts(import_file(store, write_file("user,item\na,w"))) == (1, 0)


@pytest.mark.parametrize("time_column", ["timestamp", "unknown"])
def test_interrupted_import_resumes_on_rerun(store, write_file, time_column):
    rows = [{"user": n % 7, "item": n, time_column: n} for n in range(100)]
    path = write_file(format_csv(rows))

    def interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        import_file(store, path, report=ImportReport(interrupt))
    before = len(get_stored_events(store))
    with store.read() as connection:
        assert imports.get_import(connection, 1).status == "failed"
    assert 30 < before < 60
    assert get_counts(import_file(store, path)) == (100 - before, before)
    assert [int(e.item_id) for e in get_events_by_user(store)] == sorted(
        range(100), key=lambda n: n % 7
    )


@pytest.mark.parametrize(("interval_seconds", "lags"), [(0, False), (60, True)])
def test_running_import_updates_aggregates_at_its_own_interval(
    sqlite_store, write_file, monkeypatch, interval_seconds, lags
):
    def poll_aggregates(fraction):
        aggregates.update_unless_importing(sqlite_store)
        with sqlite_store.read() as connection:
            state = read_state(connection)
        lag_flags.append(state.aggregated_through < state.last_event)

    monkeypatch.setattr(importing, "_AGGREGATE_INTERVAL_SECONDS", interval_seconds)
    lag_flags = []
    import_file(
        sqlite_store, write_file(format_csv(generate_rows())), report=ImportReport(poll_aggregates)
    )
    assert any(lag_flags) == lags
    add_events(sqlite_store, [{"user_id": "ann", "item_id": "tea"}])
    poll_aggregates(1)
    assert not lag_flags[-1]


def build_rows_with_ids():
    return [{"user": n, "item": "tea", "time": n, "event_id": f"e{n}"} for n in range(60)]


def test_identical_rows_with_same_event_id_are_duplicates(store, write_file):
    assert get_counts(import_file(store, write_file(format_csv(build_rows_with_ids() * 2)))) == (
        60,
        60,
    )


@pytest.mark.parametrize("changed_index", [0, 17, 59])
def test_event_id_conflict_across_batches_stores_nothing(sqlite_store, write_file, changed_index):
    repeated_rows = build_rows_with_ids()
    repeated_rows[changed_index]["item"] = "cup"
    with pytest.raises(
        UserError, match=f"line {62 + changed_index}: event_id 'e{changed_index}'.*event_id="
    ):
        import_file(sqlite_store, write_file(format_csv(build_rows_with_ids() + repeated_rows)))
    assert get_stored_events(sqlite_store) == []


def test_event_id_conflict_with_stored_event_stores_nothing(store, write_file):
    add_events(store, [{"user_id": "ann", "item_id": "cup", "event_id": "e59"}])
    path = write_file(format_csv(build_rows_with_ids()))
    with pytest.raises(UserError, match="line 61: event_id 'e59'"):
        import_file(store, path)
    assert len(get_stored_events(store)) == 1
    assert get_counts(import_file(store, path, columns="event_id=")) == (60, 0)


def test_concurrent_write_between_transactions_raises_conflict(store, write_file):
    def write_conflicting_event(fraction):
        if fraction > 0.3:
            add_events(store, [{"user_id": "ann", "item_id": "cup", "event_id": "e59"}])

    with pytest.raises(Conflict, match=r"'e59'.*by a merge or a request; \d+ events"):
        import_file(
            store,
            write_file(format_csv(build_rows_with_ids())),
            report=ImportReport(write_conflicting_event),
        )
