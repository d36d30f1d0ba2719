import csv

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import delete

from pgcn.errors import UserError
from pgcn.files.exporting import export_events, export_items, export_users
from pgcn.store import catalog, schema, user_attributes
from tests.app.files.helpers import (
    get_counts,
    get_stored_events,
    get_stored_items,
    get_stored_users,
    import_file,
)
from tests.shop import add_events

FILE_NAMES = ["a.csv", "a.tsv", "a.csv.gz", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.parquet.gz"]
EDGE_CASE_TEXTS = [
    "=1+1",
    "+1",
    "-1",
    "@a",
    " =a",
    "'=a",
    "'",
    "007",
    " a ",
    'a,"b"',
    "a|b",
    "[]",
    "茶",
]
EDGE_CASE_TEXTS += ["NULL", "NA", "17850.0", "1.2E+10", "a > b"]


def put_items(store, items):
    with store.write() as connection:
        catalog.upsert_items(connection, items)


def populate_store(store):
    add_events(
        store,
        [
            *(
                {"user_id": text, "item_id": text, "type": text, "event_id": text}
                for text in EDGE_CASE_TEXTS
            ),
            *[{"user_id": "ann", "item_id": "tea"}] * 2,
            {"user_id": "'=a", "item_id": "=a", "timestamp": 1.000001, "value": 0.1 + 0.2},
            *(
                {"user_id": "bob", "item_id": "tea", "timestamp": 9, "price": 2.5, "order_id": text}
                | {"recommendation_id": text, "properties": {text: [text, 1]}}
                | {"context": {text: text, "n": 1.5, "is": True}}
                for text in EDGE_CASE_TEXTS
            ),
            {"user_id": "ann", "item_id": "pot", "properties": {}},
            {"user_id": "ann", "item_id": "cup", "timestamp": 0, "value": 0},
        ],
    )
    put_items(
        store,
        [
            *(
                {"item_id": text, "title": text, "categories": [text, "x"]}
                for text in EDGE_CASE_TEXTS
            ),
            {"item_id": "blank", "title": "", "available": False},
            {"item_id": "long", "title": "\ta\r\nb", "attributes": {"n": [2**70, None, True, "é"]}},
        ],
    )
    with store.write() as connection:
        catalog.delete_item(connection, "tea")
        users = {text: {text: text, "age": 3} for text in EDGE_CASE_TEXTS}
        user_attributes.replace_attributes(connection, users)


def assert_round_trip(path, source, target):
    assert export_events(source, path) == import_file(target, path).accepted
    assert export_items(source, path) == import_file(target, path, items=True).accepted
    assert export_users(source, path) == import_file(target, path, users=True).accepted
    assert get_stored_users(target) == get_stored_users(source)
    assert get_stored_events(target) == get_stored_events(source)
    assert get_stored_items(target) == get_stored_items(source)


def test_export_import_round_trip_preserves_store(store, sqlite_store, tmp_path):
    populate_store(store)
    for name in FILE_NAMES:
        clear_store(sqlite_store)
        assert_round_trip(tmp_path / name, store, sqlite_store)
    export_events(sqlite_store, tmp_path / "back.csv")
    assert get_counts(import_file(store, tmp_path / "back.csv")) == (
        0,
        len(get_stored_events(store)),
    )


@pytest.mark.parametrize("name", FILE_NAMES)
def test_empty_export_is_importable(sqlite_store, tmp_path, name):
    assert export_events(sqlite_store, tmp_path / name) == 0
    assert get_counts(import_file(sqlite_store, tmp_path / name)) == (0, 0)


def clear_store(store):
    with store.write() as connection:
        connection.execute(delete(schema.events))
        connection.execute(delete(schema.items))
        connection.execute(delete(schema.user_attributes))


texts = st.text("='\"[]|,;:\\ -a\u2028\ufeff", min_size=1, max_size=4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(texts, min_size=2, max_size=4), st.floats(0, allow_infinity=False))
def test_csv_round_trip_preserves_text_and_values(sqlite_store, tmp_path, names, value):
    clear_store(sqlite_store)
    add_events(sqlite_store, [{"user_id": names[0], "item_id": names[1], "value": value}])
    put_items(sqlite_store, [{"item_id": names[0], "title": names[1][1:], "categories": names[2:]}])
    before = get_stored_events(sqlite_store), get_stored_items(sqlite_store)
    export_events(sqlite_store, tmp_path / "events.csv")
    export_items(sqlite_store, tmp_path / "items.csv")
    clear_store(sqlite_store)
    import_file(sqlite_store, tmp_path / "events.csv")
    import_file(sqlite_store, tmp_path / "items.csv", items=True)
    assert (get_stored_events(sqlite_store), get_stored_items(sqlite_store)) == before


@pytest.mark.parametrize("export", [export_events, export_items, export_users])
def test_no_exported_cell_is_a_formula(sqlite_store, tmp_path, export):
    populate_store(sqlite_store)
    export(sqlite_store, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=1+1", "007"} <= cells
    assert not any(cell.lstrip(" ").startswith(tuple("=+-@\t\r")) for cell in cells)


def test_apostrophes_in_third_party_files_are_preserved(sqlite_store, write_file):
    import_file(sqlite_store, write_file("user_id,item_id\n'=a,=b"))
    assert get_stored_events(sqlite_store)[0][:2] == ("'=a", "=b")


def test_failed_export_preserves_existing_file(sqlite_store, write_file):
    def raise_disk_full(_count):
        raise OSError("disk full")

    populate_store(sqlite_store)
    path = write_file("old")
    with pytest.raises(OSError, match="disk full"):
        export_events(sqlite_store, path, raise_disk_full)
    assert [file.read_text() for file in path.parent.glob("*.csv")] == ["old"]


def test_unknown_extension_is_rejected(sqlite_store, tmp_path):
    with pytest.raises(UserError, match="must end in"):
        export_events(sqlite_store, tmp_path / "a.xlsx")
