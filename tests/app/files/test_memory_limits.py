"""Small files that expand to gigabytes, each imported by a process with a memory cap."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet
from xlsxwriter import Workbook

from pgcn.errors import UserError
from pgcn.files.limits import MAX_ROW_SIZE
from tests.app.files.helpers import get_stored_items, import_file, read_fields

HEADER = b"user_id,item_id,note\n"
MEBIBYTE = b"x" * (1 << 20)
LIMIT_MEMORY = """
import resource, psutil
limit = psutil.Process().memory_info().vms + ({mebibytes} << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
"""
READ_FILES = f"""
import json, sys
from pgcn.errors import UserError
from pgcn.files.events import read_events
from pgcn.files.items import read_item_updates
from pgcn.files.reading import Source
import pyarrow
pyarrow.set_memory_pool(pyarrow.system_memory_pool())
{LIMIT_MEMORY.format(mebibytes=250)}
for path in sys.argv[1:]:
    read_batches = read_item_updates if path.endswith("products.csv.gz") else read_events
    try:
        print(sum(map(len, read_batches(Source(path, skip_bad=True)))), "rows")
    except UserError as error:
        print(error)
"""
LOAD_STORED_ITEMS = f"""
import numpy as np
from pgcn.model.features.content import extract_content_features
from pgcn.model.ranking.attributes import Attributes, AttributeUpdates
{LIMIT_MEMORY.format(mebibytes=50)}
assert extract_content_features(None, [], {{"k" * 30_000: [f"v{{n}}" for n in range(3000)]}}) == []
changes = AttributeUpdates()
items = [{{key * 30_000: dict.fromkeys(map(str, range(3000)), 1), "price": 1}} for key in "abcd"]
changes.add(np.arange(4), items)
print(Attributes().apply_updates(changes, 4)["price"].rows.tolist())
"""


def run_python(code, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def build_gzip(prefix, repeated, count):
    return gzip.compress(prefix) + gzip.compress(repeated) * count


def build_sparse_workbook(cell):
    with Workbook(file := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["user_id", "item_id"])
        sheet.write_row(1, 0, ["ann", "mug"])
        sheet.write(cell, "x")
    return file.getvalue()


def build_zip(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def build_parquet(notes):
    ids = ["a"] * len(notes)
    table = pa.table({"user_id": ids, "item_id": ids, "note": notes})
    parquet.write_table(table, file := io.BytesIO(), compression="zstd")
    return file.getvalue()


def test_expanding_files_are_read_or_rejected_under_memory_cap(write_file):
    too_long, too_large = "longer than 2,097,152 characters", "MiB of memory, the limit"
    record = b'{"user_id": "a", "item_id": "b", "note": "%s"}' % MEBIBYTE
    repeated_text = pa.DictionaryArray.from_arrays([0] * 5000, [MEBIBYTE.decode()])
    null_list = pa.ListArray.from_arrays([0, 3_000_000], pa.nulls(3_000_000))
    cases = {
        "line.jsonl.gz": (build_gzip(b'{"note": "', MEBIBYTE, 1400), too_long),
        "line.csv.gz": (build_gzip(HEADER, MEBIBYTE, 1400), too_long),
        "line.csv": (HEADER + MEBIBYTE * 3, too_long),
        "line.zip": (build_zip("a.csv", HEADER + MEBIBYTE * 150), too_long),
        "multiline.csv.gz": (build_gzip(HEADER, b'"\n",' * 250_000, 1400), too_long),
        "string.json.gz": (build_gzip(b'[{"note": "', MEBIBYTE, 1400), too_long),
        "list.json.gz": (build_gzip(b'[{"note": [', b"[]," * 300_000, 1400), too_long),
        "deep.json.gz": (build_gzip(b"[", b"[" * 300_000, 10), "not valid JSON"),
        "wide.csv.gz": (build_gzip(b"", HEADER[:-1] + b",a" * 400_000 + b"\n", 60), "16,384"),
        "rows.jsonl.gz": (build_gzip(b"", record + b"\n", 300), "300 rows"),
        "rows.csv.gz": (build_gzip(HEADER, b"a,b," + MEBIBYTE[:100_000] + b"\n", 2000), "2000 r"),
        "sparse.xlsx": (build_sparse_workbook("CQ1048576"), too_large),
        "dictionary.parquet": (build_parquet(repeated_text), too_large),
        "nulls.parquet": (build_parquet(null_list), too_long),
    }
    paths = [write_file(content, name) for name, (content, _) in cases.items()]
    for (_, expected), output in zip(cases.values(), run_python(READ_FILES, *paths), strict=True):
        assert expected in output


def test_large_inherited_cells_are_read_under_memory_cap(write_file):
    def build_file(header, rows):
        return gzip.compress("\n".join([header, *rows]).encode(), 1)

    products, orders = "Handle,Variant SKU,Title,Tags", "order_id,user_id,item_id,status"
    large = "😀" + "x" * 250_000  # One astral character makes Python use 4 bytes for each.
    rows_by_name = {
        "families_products.csv.gz": (products, [f"h{n},s{n},{large}," for n in range(300)]),
        "handles_products.csv.gz": (products, [f"{large}{n},s{n},Mug," for n in range(300)]),
        "lines.csv.gz": (orders, [f"1,{large},a,", *["1,,a,"] * 300]),
        "statuses.csv.gz": (orders, [f"{n},u,a,{large}{n}" for n in range(300)]),
    }
    paths = [write_file(build_file(*rows), name) for name, rows in rows_by_name.items()]
    # A row that has or inherits a cell above its field's limit is invalid. `status` has no limit.
    assert run_python(READ_FILES, *paths) == ["0 rows"] * 3 + ["300 rows"]


def test_variants_inherit_cells_across_split_batches(sqlite_store, write_file):
    tags = {handle: [handle * 50_000] for handle in "ab"}
    rows = [f"{handle},{handle},Title {handle},{tags[handle][0]}" for handle in tags]
    rows += [f"{handle},{handle}{n},," for n in range(100) for handle in tags]
    rows[150:150] = ["too,short"]
    path = write_file("\n".join(["Handle,Variant SKU,Title,Tags", *rows]))
    report = import_file(sqlite_store, path, items=True, skip_bad=True)
    assert (report.accepted, report.bad_row_count) == (202, 1)
    assert report.errors[0].startswith("line 152: ")
    for item in get_stored_items(sqlite_store):
        handle = item.item_id[0]
        assert (item.title, item.attributes["tags"]) == (f"Title {handle}", tags[handle])


def test_order_lines_inherit_cells_across_split_batches(write_file):
    rows = [f"1,ann,first,{' ' * 100_000}cancelled", *(f"1,,{n}," for n in range(100)), "2,bob,x,"]
    path = write_file("\n".join(["order_id,user_id,item_id,status", *rows]))
    expected = [("ann", "void_order")] * 101 + [("bob", "purchase")]
    assert read_fields(path, "user_id", "type") == expected


def test_deeply_nested_inherited_cell_is_rejected(sqlite_store, write_file):
    record = '{"Handle": "h", "Variant SKU": "s", "Title": %s}' % ("[" * 40_000 + "]" * 40_000)
    with pytest.raises(UserError, match=r"a\.jsonl.*Nothing was imported"):
        import_file(sqlite_store, write_file(record, "a.jsonl"), items=True)


def test_workbook_limit_applies_without_an_outer_cap(write_file):
    with pytest.raises(UserError, match="more than 512 MiB"):
        read_fields(write_file(build_sparse_workbook("CQ1048576"), "a.xlsx"), "user_id")


def test_array_longer_than_the_row_limit_is_read_whole(write_file):
    records = [{"user_id": str(n), "item_id": "é", "note": "x" * 997} for n in range(6000)]
    content = json.dumps(records, indent=1) + " " * (2 * MAX_ROW_SIZE)
    assert read_fields(write_file(content, "a.json"), "user_id") == list(map(str, range(6000)))


def test_nested_parquet_columns_are_split_into_batches_without_loss(sqlite_store, tmp_path):
    columns = {
        "item_id": pa.array(list(map(str, range(100)))).dictionary_encode(),
        "text": pa.array(["x" * 60_000] * 100, pa.string_view()),
        "sizes": [[{"eu": n}] for n in range(100)],
        "stock": pa.array([{"de": n} for n in range(100)], pa.map_(pa.string(), pa.int8())),
    }
    parquet.write_table(pa.table(columns), tmp_path / "items.parquet")
    import_file(sqlite_store, tmp_path / "items.parquet", items=True)
    assert {item.item_id: item.attributes for item in get_stored_items(sqlite_store)} == {
        str(n): {"text": "x" * 60_000, "sizes": [{"eu": n}], "stock": {"de": n}} for n in range(100)
    }


def test_attribute_path_may_have_256_characters(sqlite_store, write_file):
    def import_item(key_length):
        item = {"item_id": "mug", "attributes": {"k" * key_length: [{"child": 1}]}}
        return import_file(sqlite_store, write_file(json.dumps(item), "items.jsonl"), items=True)

    assert import_item(250).accepted == 1
    with pytest.raises(UserError, match="at most 256 characters"):
        import_item(251)


def test_stored_items_with_long_paths_load_under_a_memory_cap():
    assert run_python(LOAD_STORED_ITEMS) == ["[0, 1, 2, 3]"]
