import csv
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pgcn.errors import UserError
from pgcn.files.events import read_events
from pgcn.files.items import read_item_updates
from pgcn.files.reading import Source
from pgcn.files.rows import ImportReport
from tests.app.files.helpers import (
    get_counts,
    get_stored_events,
    get_stored_items,
    import_file,
    read_fields,
)


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_rejected_rows_can_be_corrected_and_reimported(sqlite_store, write_file, tmp_path):
    content = (
        b"Customer ID;SKU;Qty;Date;Note\n1.0;a;1;2024-03-04;\n"
        b"NULL;b;-2;2024-03-04;=1+1\n"
        b'3.0;"c;1;2024-03-04;\n4.0;d;1;2024-03-04;\n5.0;e;1\n6.0;\xe9;1;2024-03-04;\n'
    )
    rejects = tmp_path / "bad.csv"
    report = import_file(sqlite_store, write_file(content), skip_bad=rejects)
    assert (report.accepted, report.bad_row_count) == (2, 4)
    guest, quote, short, encoded = read_csv_rows(rejects)
    assert [row["pgcn_line"] for row in (guest, quote, short, encoded)] == list("3467")
    assert (guest["Note"], guest["pgcn_reason"][:14]) == ("'=1+1", "user_id 'NULL'")
    assert (quote["pgcn_unread"], short["pgcn_unread"]) == ('3.0;"c;1;2024-03-04;', "5.0;e;1")
    assert "--encoding" in encoded["pgcn_reason"]

    assert import_file(sqlite_store, rejects, skip_bad=True).bad_row_count == 4
    rejects.write_text(rejects.read_text().replace('"NULL"', "2.0"))
    assert get_counts(import_file(sqlite_store, rejects, skip_bad=True)) == (1, 0)
    assert get_stored_events(sqlite_store, "user_id", "type", "value")[-1] == ("2", "return", 2)


@pytest.mark.parametrize("name", ["bad.jsonl", "bad.parquet", "bad.txt"])
def test_rejected_json_items_can_be_reimported(sqlite_store, write_file, tmp_path, name):
    lines = '{"id": 1}\n{"id": 2, "available": "maybe", "size": {"cm": 3}}\n{oops'
    import_file(sqlite_store, write_file(lines, "a.jsonl"), items=True, skip_bad=tmp_path / name)
    import_file(sqlite_store, tmp_path / name, items=True, skip_bad=True, ignore=["available"])
    assert [item.attributes for item in get_stored_items(sqlite_store)] == [{}, {"size": {"cm": 3}}]


def test_conflicting_event_id_rejects_row(store, write_file, tmp_path):
    import_file(store, write_file("user,item,event_id\na,b,1"))
    path = write_file("user,item,event_id\na,c,1\na,d,2\na,e,2\n,f,3")
    report = import_file(store, path, skip_bad=tmp_path / "bad.csv")
    assert (report.accepted, report.bad_row_count) == (1, 3)
    assert [row["item"] for row in read_csv_rows(tmp_path / "bad.csv")] == ["c", "e", "f"]


def test_rejects_file_cannot_overwrite_source(sqlite_store, write_file):
    path = write_file("user,item\n,b")
    with pytest.raises(UserError, match="name another file"):
        import_file(sqlite_store, path, skip_bad=path)


IS_VALID_BY_ROW = {"a,b,": 1, 'a,b,"x\ny"': 1, ",b,": 0, "a,b": 0, "a,b,c,d": 0, 'a,"b"x,': 0}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.lists(st.sampled_from(list(IS_VALID_BY_ROW)), max_size=12), st.integers(1, 5))
def test_every_row_is_either_parsed_or_rejected(
    write_file, tmp_path, monkeypatch, rows, batch_size
):
    monkeypatch.setattr("pgcn.files.delimited.BATCH_SIZE", batch_size)
    rejects = write_file("", "bad.csv")
    valid = read_fields(
        write_file("\n".join(["user,item,note", *rows])), "user_id", skip_bad=rejects
    )
    assert len(valid) == sum(map(IS_VALID_BY_ROW.get, rows))
    starts = [2 + index + "".join(rows[:index]).count("\n") for index in range(len(rows))]
    rejected_lines = [
        line for line, row in zip(starts, rows, strict=True) if not IS_VALID_BY_ROW[row]
    ]
    assert [int(row["pgcn_line"]) for row in read_csv_rows(rejects)] == rejected_lines


HEADERS = [
    "user item type time value price order_id event_id properties",
    "Email Name Lineitem_sku Created_at Lineitem_quantity Financial_Status Cancelled_at",
    "id title categories available attributes deleted price tags created_at family ean other",
    "Handle Variant_SKU Variant_Price Image_Src Type Product_Category Status Variant_Inventory_Qty",
]
EDGE_CASE_CELLS = [
    *(None, "", " ", "a", "NULL", "1.0", "-1", "1,2", "25/03/2024", "٣", "1e999", "[1]", "{"),
    *("9" * 5000, "\ud800", "\x00", True, 7, -1.5, 10**400, 1e300, [], ["a", {}], {"a": [None]}),
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(st.sampled_from(HEADERS), st.data())
def test_invalid_cell_only_rejects_its_row(write_file, tmp_path, header, data):
    cells = dict.fromkeys(header.split(), st.sampled_from(EDGE_CASE_CELLS))
    valid = dict.fromkeys(header.split()[:3], "a")
    rows = data.draw(st.lists(st.fixed_dictionaries({}, optional=cells), min_size=1, max_size=3))
    path = write_file("\n".join(json.dumps(valid | row) for row in rows), "a.jsonl")
    source, report = (
        Source(path, skip_bad=tmp_path / "bad.csv", time_format="day-first"),
        ImportReport(),
    )
    list((read_item_updates if header in HEADERS[2:] else read_events)(source, report))
    assert report.row_count + report.bad_row_count == len(rows) or "add an image" in str(
        report.notes
    )


def test_dry_run_validates_whole_file_and_stores_nothing(sqlite_store, write_file, tmp_path):
    path = write_file("visitor,sku,event,ts\n,a,view,1\nann,a,view,1\nann,b,cart,2\nann,,view,3")
    report = ImportReport()
    with pytest.raises(UserError, match="line 2: user_id is empty"):
        import_file(sqlite_store, path, report=report, dry_run=True)
    assert report.columns == {
        "user_id": "visitor",
        "item_id": "sku",
        "type": "event",
        "timestamp": "ts",
    }
    assert (report.type_counts, report.bad_row_count) == ({"view": 1, "cart": 1}, 2)
    assert report.first_rows[1]["timestamp"] == "1970-01-01T00:00:02Z"
    import_file(sqlite_store, path, dry_run=True, skip_bad=tmp_path / "bad.csv")
    assert import_file(sqlite_store, path, items=True, dry_run=True, skip_bad=True).row_count == 3
    assert get_stored_events(sqlite_store) == get_stored_items(sqlite_store) == []
    assert not (tmp_path / "bad.csv").exists()
