"""The library holds what a store would hold after an import."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings, strategies

import pgcn
from pgcn.files.importing import import_events
from pgcn.files.rows import ImportReport
from pgcn.library.inputs import MemoryStore
from pgcn.store.database import Store
from pgcn.store.events.event_log import iterate_pages
from tests.shop import START_TIME

ROWS = {
    "Customer ID": [7, 7, 8],
    "sku": ["007", "b", "007"],
    "timestamp": [START_TIME, START_TIME + 1, START_TIME],
}
SCHEMA = pa.schema(
    dict.fromkeys(["user_id", "item_id", "type", "event_id", "order_id"], pa.string())
    | {"timestamp": pa.int64(), "value": pa.float64()}
)


def read_store(events, items=None):
    return MemoryStore.read(events, items, progress=False)


@pytest.mark.parametrize("build_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_table_and_file_yield_same_events(build_table, tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "events.csv", index=False)
    events = read_store(build_table(ROWS)).events
    assert (
        events
        == read_store(tmp_path / "events.csv").events
        == read_store(f"{tmp_path}/events.csv").events
    )
    assert events["user_id"].to_pylist() == ["7", "7", "8"]
    assert events["item_id"].to_pylist() == ROWS["sku"]


def test_data_frame_index_is_not_an_attribute():
    items = pd.DataFrame({"item_id": list("abcd"), "price": [1, 2, 3, 4]}).iloc[[3, 0, 1]]
    assert read_store(pa.table(ROWS), items).items[0].attributes == {"price": 1}
    assert read_store(pa.table(ROWS), items.set_index("item_id")).items[0].attributes == {
        "price": 1
    }


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    strategies.lists(
        strategies.fixed_dictionaries(
            {
                name: strategies.sampled_from(choices)
                for name, choices in {
                    "user_id": ["ann", "bob"],
                    "item_id": ["tea", "toy"],
                    "type": ["purchase"],
                    "timestamp": [START_TIME, START_TIME, START_TIME + 1, None],
                    "value": [None, None, 2],
                    "event_id": [None, None, None, "e1", "e2"],
                    "order_id": [None, "o1"],
                }.items()
            }
        ),
        min_size=1,
        max_size=25,
    )
)
def test_deduplication_and_assigned_times_match_importer(tmp_path_factory, rows):
    def normalize_events(events):
        """Replace timestamps with ranks, because assigned times differ between two imports."""
        events = sorted(events, key=lambda event: event[0])
        timestamps = sorted({event[3] for event in events})
        return [(*event[:3], timestamps.index(event[3]), *event[4:]) for event in events]

    table = pa.Table.from_pylist(rows, SCHEMA)
    store = Store(f"sqlite:///{tmp_path_factory.mktemp('store')}/pgcn.db")
    store.migrate()
    import_events(store, pgcn.source(table, skip_bad=True), ImportReport())
    stored = [
        (*event[:5], event.order_id, event.context)
        for page in iterate_pages(store)
        for event in page
    ]
    store.close()
    in_memory = read_store(pgcn.source(table, skip_bad=True)).events.to_pydict().values()
    assert normalize_events(zip(*in_memory, strict=True)) == normalize_events(stored)


def test_source_options_apply_and_notes_report_skipped_rows(tmp_path):
    path = tmp_path / "orders.csv"
    path.write_text("Wer;Was;Wann\nann;tea;01.02.2026\n;tea;02.02.2026\nann;tea;01.02.2026\n")
    columns = {"user_id": "Wer", "item_id": "Was", "timestamp": "Wann"}
    options = {"columns": columns, "type": "purchase", "time_format": "day-first"}
    with pytest.raises(pgcn.UserError, match=r"line 3: user_id is empty.*…, skip_bad=True\)$"):
        read_store(pgcn.source(path, **options))
    memory_store = read_store(pgcn.source(path, **options, skip_bad=tmp_path / "rejects.csv"))
    assert memory_store.events["type"].to_pylist() == ["purchase"]
    assert memory_store.notes == [
        "Events: Times run from 2026-02-01 to 2026-02-01",
        "Events: Duplicate rows, skipped: 1",
        "Events: Bad rows, skipped: 1; the first is line 3: user_id is empty",
    ]
    assert "user_id is empty" in (tmp_path / "rejects.csv").read_text()


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([("ann", "tea")], "a list is not a path or a pandas, Polars or Arrow table"),
        (
            pa.table({"who": ["ann"], "item_id": ["tea"]}),
            "the table of events: .*columns={'user_id'",
        ),
        (
            pa.table({"user_id": ["a", "b"], "item_id": ["c", "c"], "event_id": ["e", "e"]}),
            "row 2: event_id 'e' already names a different event",
        ),
        (pa.table(ROWS).slice(0, 0), "no user has positive events on two different items"),
        (pa.table(ROWS).slice(1), "no user has positive events on two different items"),
    ],
)
def test_unusable_events_are_rejected_with_reason(events, message):
    with pytest.raises(pgcn.UserError, match=message):
        pgcn.fit(events)
