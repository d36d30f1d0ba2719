"""An item's description, url, image_url and embedding, in files and tables."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from pgcn.errors import UserError
from pgcn.files.exporting import export_items
from pgcn.store import catalog
from pgcn.store.catalog import ItemRecord
from tests.app.files.helpers import get_stored_items, import_file

EMBEDDING = np.array([0.1, -2, 3e-7], np.float32).tobytes()


def test_aliased_columns_fill_fields_and_remain_attributes(sqlite_store, write_file):
    content = "id,Description,link,image_link\n1,Mug,/mug,1.jpg\n"
    import_file(sqlite_store, write_file(content), items=True)
    attributes = {"link": "/mug", "image_link": "1.jpg"}
    assert get_stored_items(sqlite_store) == [
        ItemRecord("1", None, [], attributes, description="Mug", url="/mug", image_url="1.jpg")
    ]


def test_stored_attribute_follows_its_column_and_objects_stay_attributes(sqlite_store, write_file):
    with sqlite_store.write() as connection:
        catalog.upsert_items(connection, [{"item_id": "1", "attributes": {"url": "/old"}}])
    row = {"id": "1", "url": "/new", "description": {"de": "Tasse"}}
    import_file(sqlite_store, write_file(json.dumps(row), "items.jsonl"), items=True)
    attributes = {"url": "/new", "description": {"de": "Tasse"}}
    assert get_stored_items(sqlite_store) == [ItemRecord("1", None, [], attributes, url="/new")]


@pytest.mark.parametrize(
    "content",
    [
        "Handle,Body (HTML),Variant SKU,Image Src\nmug,<p>Mug</p>,S,1.jpg\nmug,,M,\n",
        "SKU,Description,Images,Parent,Visibility in catalog\n"
        'S,<p>Mug</p>,"1.jpg, 2.jpg",,visible\nM,,,S,visible\n',
    ],
)
def test_variants_inherit_description_and_image(sqlite_store, write_file, content):
    import_file(sqlite_store, write_file(content), items=True)
    actual = [(item.description, item.image_url) for item in get_stored_items(sqlite_store)]
    assert actual == [("<p>Mug</p>", "1.jpg")] * 2


def test_embedding_notations(sqlite_store, write_file, tmp_path):
    cells = "[0.1, -2, 3e-7]", "[ 0.1 -2.\n 3e-7]", "{0.1,-2,3e-7}", "0.1|-2|3e-7", "0.1;-2;3e-7"
    content = "id,embedding\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells))
    report = import_file(sqlite_store, write_file(content), items=True)
    assert report.first_rows[0]["embedding"] == "3 numbers"
    path = write_file("id;embedding\ncomma;0,1 -2 3e-7\n")
    import_file(sqlite_store, path, items=True, decimal_comma=True)
    column = pa.array([[0.1, -2, 3e-7]], pa.list_(pa.float32(), 3))
    parquet.write_table(pa.table({"id": ["list"], "embedding": column}), tmp_path / "a.parquet")
    import_file(sqlite_store, tmp_path / "a.parquet", items=True)
    assert [item.embedding for item in get_stored_items(sqlite_store)] == [EMBEDDING] * 7
    import_file(sqlite_store, write_file("id,embedding\n0,[]\n1,\n"), items=True)
    assert [item.embedding for item in get_stored_items(sqlite_store)[:2]] == [None, EMBEDDING]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1 2 3", "has width 3, and other rows have width 2"),
        ("1 nan", "finite"),
        ("1 x", "must be numbers"),
        pytest.param("1 " * 4097, "at most 4096", id="oversized"),
    ],
)
def test_invalid_embedding_is_a_bad_row(sqlite_store, write_file, cell, expected):
    path = write_file(f"id,embedding\na,{cell}\nb,1 2\nc,3 4\n")
    with pytest.raises(UserError, match=f"line 2.*{expected}"):
        import_file(sqlite_store, path, items=True)
    assert not get_stored_items(sqlite_store)
    import_file(sqlite_store, path, items=True, skip_bad=True)
    assert [item.item_id for item in get_stored_items(sqlite_store)] == ["b", "c"]


def test_width_that_differs_from_the_store_imports_nothing(sqlite_store, write_file):
    import_file(sqlite_store, write_file("id,embedding\na,1 2\n"), items=True)
    with pytest.raises(UserError, match=r"'b' has width 3.*'a' has width 2"):
        import_file(sqlite_store, write_file("id,embedding\nb,1 2 3\nc,\n"), items=True)
    assert len(get_stored_items(sqlite_store)) == 1


@pytest.mark.parametrize("name", ["items.csv", "items.tsv", "items.jsonl", "items.parquet"])
def test_export_round_trip(sqlite_store, tmp_path, name):
    vector = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-30, 20)
    texts = {"description": '=1\r\n"a",\tb ', "url": "NULL", "image_url": "a.jpg, b"}
    expected = [
        ItemRecord("1", None, [], {"url": 5}, **texts, embedding=vector.astype("<f4").tobytes()),
        ItemRecord("2", None, [], {}, description=""),
    ]
    with sqlite_store.write() as connection:
        catalog.upsert_items(connection, [item._asdict() for item in expected])
    export_items(sqlite_store, tmp_path / name)
    with sqlite_store.write() as connection:
        for item in expected:
            catalog.delete_item(connection, item.item_id)
    import_file(sqlite_store, tmp_path / name, items=True)
    assert get_stored_items(sqlite_store) == expected
