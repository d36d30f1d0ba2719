import gzip
import io
import json
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zipfile import ZIP_DEFLATED, ZipFile

import pyarrow as pa
import pytest
from pyarrow import parquet
from xlsxwriter import Workbook

from pgcn.errors import UserError
from pgcn.validation import Event
from tests.app.files.helpers import get_counts, get_stored_events, import_file

MARCH_4 = 1_709_546_400_000_000  # 2024-03-04 10:00 UTC
HEADER = "user_id,item_id,rating,timestamp\n"
ROWS = "#José,007,4.5,1709546400\nNa,1.10,,1709546400\n"
PLAIN = HEADER + ROWS
EXPECTED = [
    Event("#José", "007", "rating", MARCH_4, 4.5, None),
    Event("Na", "1.10", "rating", MARCH_4, None, None),
]
POSITIONAL_COLUMNS = {"columns": "user_id,item_id,rating,timestamp"}

FORMAT_VARIANTS = {
    "plain": (PLAIN, {}),
    **{name: (PLAIN.replace(",", name), {}) for name in ("\t", ";", "|", "::", ", ")},
    "crlf": (PLAIN.replace("\n", "\r\n"), {}),
    "cr": (PLAIN.replace("\n", "\r"), {}),
    "bom": ("\ufeff" + PLAIN, {}),
    "no last line end": (PLAIN.strip(), {}),
    "blank rows": (PLAIN.replace("\n", "\n\n  \n,,,\n"), {}),
    "title": ('Report on "user, item\nProduct,all\n\n' + PLAIN, {}),
    "trailing separator": (PLAIN.replace("\n", ",\n"), {}),
    "quoted": ("".join('"' + row.replace(",", '","') + '"\n' for row in PLAIN.split()), {}),
    "other spellings": ("Customer ID ,PRODUCT_ID,Overall,eventTime\n" + ROWS, {}),
    "own names": (
        "Kunde,Artikel,Note,Zeit\n" + ROWS,
        {"columns": "user_id=Kunde,item_id=artikel,rating=Note,timestamp=Zeit"},
    ),
    "no header": (ROWS, POSITIONAL_COLUMNS),
    "no header, bom": ("\ufeff" + ROWS, POSITIONAL_COLUMNS | {"encoding": "UTF8"}),
    "no header, ::": (ROWS.replace(",", "::"), POSITIONAL_COLUMNS),
    "no header, spaces": (ROWS.replace(",", " "), POSITIONAL_COLUMNS),
    "no header, trailing separator": (ROWS.replace("\n", ",\n"), POSITIONAL_COLUMNS),
    "header and --columns": (PLAIN, POSITIONAL_COLUMNS),
    "cp1252": (PLAIN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (PLAIN.encode("utf-16"), {"encoding": "utf-16"}),
    "decimal comma": (PLAIN.replace(",", ";").replace("4.5", "4,5"), {"decimal_comma": True}),
}


@pytest.mark.parametrize(("content", "options"), FORMAT_VARIANTS.values(), ids=FORMAT_VARIANTS)
def test_delimited_variants_yield_same_events(sqlite_store, write_file, content, options):
    assert get_counts(import_file(sqlite_store, write_file(content), **options)) == (2, 0)
    assert get_stored_events(sqlite_store) == EXPECTED


def test_json_lines_keep_ids_as_text_and_report_unknown_keys(sqlite_store, write_file):
    lines = (
        '{"userId": 123456789012345678901, "item_id": "007", "date": 20240304, "page": {}}\n\n'
        '{"userId": "b", "item_id": 7, "date": "20240304", "rating": "2", "type": "CART"}\n'
    )
    path = write_file(gzip.compress(lines.encode()), "Events.NDJSON.GZ")
    assert "Ignored columns: 'page'" in import_file(sqlite_store, path, time_format="%Y%m%d").notes
    midnight = MARCH_4 - 10 * 3600 * 10**6
    assert get_stored_events(sqlite_store) == [
        Event("123456789012345678901", "007", "view", midnight),
        Event("b", "7", "cart", midnight, 2),
    ]


def build_parquet(**columns):
    parquet.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_parquet_types(sqlite_store, write_file):
    timestamp = datetime(2024, 3, 4, 11, tzinfo=timezone(timedelta(hours=1)))
    content = build_parquet(
        user_id=[2**60],
        item_id=pa.array(["007"]).dictionary_encode(),
        rating=[Decimal("4.50")],
        time=pa.array([timestamp], pa.timestamp("ns", "+01:00")),
    )
    import_file(sqlite_store, write_file(content, "data.parquet"))
    assert get_stored_events(sqlite_store) == [Event(str(2**60), "007", "rating", MARCH_4, 4.5)]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([17850.0]), "17850"),
        (pa.array([UUID(int=7).bytes], pa.uuid()), str(UUID(int=7))),
        (pa.array([UUID(int=7).bytes], pa.binary(16)), str(UUID(int=7))),
        (pa.array([b"\x00\xff"]), "00ff"),
        (pa.array(["José".encode()], pa.large_binary()), "José"),
        (pa.array([Decimal("12.00")]), "12"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_parquet_ids(sqlite_store, write_file, column, expected):
    import_file(
        sqlite_store, write_file(build_parquet(user_id=column, item_id=[1]), "data.parquet")
    )
    assert get_stored_events(sqlite_store, "user_id") == [(expected,)]


def build_zip(members):
    with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_workbook(**sheets):
    with Workbook(file := io.BytesIO(), {"default_date_format": "dd/mm/yyyy hh:mm"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return file.getvalue()


SHEET = [
    ["user_id", "item_id", "rating", "timestamp"],
    ["#José", "007", 4.5, datetime(2024, 3, 4, 10)],
    ["Na", "1.10", None, 1709546400],
]
RECORDS = [dict(zip(SHEET[0], [*row[:3], 1709546400], strict=True)) for row in SHEET[1:]]
CONTAINERS = {
    "array.json": (json.dumps(RECORDS, indent=2), {}),
    "lines.json": ("\r\n".join(map(json.dumps, RECORDS)), {}),
    "one.zip": (
        build_zip({"x/": "", "x/a.csv": PLAIN, "__MACOSX/._a.csv": "", "README": "Hi"}),
        {},
    ),
    "two.zip": (build_zip({"a.csv": "", "b.json": json.dumps(RECORDS)}), {"part": "b.json"}),
    "book.zip": (build_zip({"a.xlsx": build_workbook(A=SHEET)}), {}),
    "title.xlsx": (build_workbook(Notes=[["Hello"]], Data=[["Ratings"], [], *SHEET]), {}),
    "chosen.xlsx": (build_workbook(A=SHEET[:2], B=SHEET), {"part": "B"}),
    "headless.xlsx": (build_workbook(A=SHEET[1:]), POSITIONAL_COLUMNS),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_events(sqlite_store, write_file, name):
    content, options = CONTAINERS[name]
    import_file(sqlite_store, write_file(content, name), **options)
    assert get_stored_events(sqlite_store) == EXPECTED


def test_retailrocket_header_is_mapped(sqlite_store, write_file):
    content = (
        "timestamp,visitorid,event,itemid,transactionid\n"
        "1709546400000,1,transaction,2,40\n1709546400000,1,transaction,3,40\n"
    )
    import_file(sqlite_store, write_file(content))
    assert get_stored_events(sqlite_store) == [
        Event("1", item, "transaction", MARCH_4, order_id="40") for item in "23"
    ]


def test_report_notes_skipped_and_inferred_input(sqlite_store, write_file):
    content = "Sales\nuser,item,timestamp,date,quantity\n1.0,a,1709546400,x,-1\n2.0,b,,y,1\n"
    skipped, inferred_type, ignored, times, untimed = import_file(
        sqlite_store, write_file(content), columns="value="
    ).notes
    assert "line 2" in skipped
    assert inferred_type == "The type is purchase, because of the column 'quantity'"
    assert ignored == "Ignored columns: 'date', 'quantity'"
    assert times == "Times run from 2024-03-04 to 2024-03-04"
    assert untimed.startswith("Rows with no time: 1;")


ERROR_CASES = [
    (PLAIN + "a,b,1,03/04/2024", {}, "line 4: timestamp '03/04/2024' .* --time-format"),
    (HEADER + "a,b,1,45355.5", {}, "line 2: .* --time-format spreadsheet"),
    (HEADER + "a,b,1,31/31/24", {"time_format": "%d/%m/%y"}, "line 2: .* does not match"),
    (HEADER + "a,b,1,29/02", {"time_format": "%d/%m"}, "line 2: .* needs a format with a year"),
    (PLAIN + "a,b,1,2999-01-01", {}, "line 4: .* more than a day ahead"),
    (PLAIN + 'a,b,"4,5",1', {}, "line 4: value '4,5' .* --decimal-comma"),
    (PLAIN, {"decimal_comma": True}, "line 2: value '4.5' has a point"),
    (PLAIN + "a,b,inf,1", {}, "line 4: value 'inf' should be a finite number"),
    (PLAIN + "a,b,-1,1\n,b,1,1", {}, "line 4: value '-1'"),
    (PLAIN + "Sum,,9,", {}, "line 4: item_id is empty"),
    (PLAIN + f"a,{'b' * 257},1,1", {}, "line 4: item_id .* 1 to 256 characters"),
    (HEADER + "a,b,1,1\n" * 6000 + "a,b,1,1,", {}, "line 6002: .* should have 4 cells, and has 5"),
    (HEADER + "a,b,1,1\n" * 6000 + "a,b,1,-1", {}, "line 6002: .* before 1970"),
    (PLAIN + "a,b", {}, "line 4: .* should have 4 cells, and has 2"),
    (PLAIN + HEADER, {}, "line 4: the header is repeated"),
    ('Title\n\nuser,item,note\na,b,"x\ny"\n\na,,z', {}, "line 7: item_id is empty"),
    ('user,item,note\na,b,"x\nc,d,y\n', {}, "line 2: a quoted cell is not closed"),
    ('user,item,note\na,b,"x\nc,d,"y"\n', {}, "line 2: a quoted cell is not closed"),
    (PLAIN.encode("cp1252"), {}, "line 2: .* --encoding"),
    (PLAIN.encode("utf-16"), {}, "line 1: .* --encoding"),
    (PLAIN, {"encoding": "utf-16"}, "--encoding"),
    (PLAIN, {"encoding": "klingon"}, "there is no encoding 'klingon'"),
    (ROWS, {}, "line 1: .* is not a header .* --columns user_id,item_id"),
    (ROWS, {"columns": "user_id,item_id"}, "line 1: .* does not have the 2 columns"),
    ("Kunde,Artikel,Note,Zeit\n" + ROWS, POSITIONAL_COLUMNS, "line 1: .* If this line is a header"),
    ("user_id,thing\na,b", {}, "no column for item_id .* --columns item_id=NAME"),
    ("user,item,date,time\na,b,1,2", {}, "'date', 'time' could be the timestamp"),
    (PLAIN, {"columns": "timestamp=Zeit"}, "--columns names 'Zeit'"),
    (PLAIN, {"columns": "colour=rating"}, "'colour=rating' is not FIELD=NAME"),
    ("\n", {}, "the file is empty"),
]


@pytest.mark.parametrize(
    ("content", "options", "message"), ERROR_CASES, ids=[case[2] for case in ERROR_CASES]
)
def test_csv_error_is_reported_and_nothing_is_stored(
    sqlite_store, write_file, content, options, message
):
    with pytest.raises(UserError, match=f"data.csv.*{message}.*Nothing was imported"):
        import_file(sqlite_store, write_file(content), **options)
    assert get_stored_events(sqlite_store) == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"user": "a", "item": "b"}\n\n{"user": "a"', "line 3: .* not valid JSON"),
        ("a.jsonl", '{"user": "a", "item": "b"}\n{"user": "a"}', "line 2: item_id is empty"),
        ("a.jsonl", '{"user": 1.5, "item": "b"}', "line 1: user_id 1.5 must be text"),
        ("a.json", '{"events": [\n]}', "line 1: .* one object a line, or one array"),
        ("a.json", '[{"user": "a", "item": "b"}, 7]', "record 2: 7 is not an object"),
        ("a.json", '[{"user": "a", "item": "b"}, {"us', "record 2: the array is not valid JSON"),
        ("a.parquet", build_parquet(user=[2.0**53], item=[1]), "row 1: user_id .* lost digits"),
        ("a.parquet", build_parquet(user=pa.array([2e7], "float32"), item=[1]), "lost digits"),
        ("a.xlsx", PLAIN, "damaged"),
        ("a.zip", PLAIN, "damaged"),
        ("a.zip", build_zip({"a.csv": PLAIN, "b.csv": PLAIN}), "'a.csv', 'b.csv' with --member"),
        ("a.xlsx", build_workbook(A=SHEET, B=SHEET), "'A', 'B' with --sheet"),
        ("a.xlsx", build_workbook(A=[*SHEET, ["a", None]]), "row 4: item_id is empty"),
        ("a.xlsx", build_workbook(A=[]), "the sheet is empty"),
        ("a.parquet", build_parquet(user=["a", None], item=[1, 2]), "row 2: user_id is empty"),
        ("a.parquet", PLAIN, "damaged"),
        ("a.csv.gz", PLAIN, "damaged"),
        ("a.csv.gz", gzip.compress(PLAIN.encode())[:-9], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_errors_in_other_formats_are_reported(sqlite_store, write_file, name, content, message):
    with pytest.raises(UserError, match=message):
        import_file(sqlite_store, write_file(content, name))
    assert get_stored_events(sqlite_store) == []


@pytest.mark.parametrize(
    ("name", "options", "expected_event"),
    [
        ("u.data", POSITIONAL_COLUMNS, Event("196", "242", "rating", 881250949 * 10**6, 3)),
        ("ratings.dat", POSITIONAL_COLUMNS, Event("2", "0104257", "rating", 1364690142 * 10**6, 8)),
        ("ratings.csv", {}, Event("1", "3", "rating", 964981247 * 10**6, 4)),
    ],
)
def test_public_dataset_files_are_imported(sqlite_store, data_dir, name, options, expected_event):
    path = data_dir / "as-published" / name
    rows = len(path.read_bytes().splitlines()) - (not options)
    assert get_counts(import_file(sqlite_store, path, **options)) == (rows, 0)
    assert expected_event in get_stored_events(sqlite_store)
