from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from pgcn.errors import UserError
from pgcn.files.events import read_events
from pgcn.files.items import read_item_updates
from pgcn.files.reading import Source

TIMESTAMP = datetime(2024, 3, 4, 10, tzinfo=UTC)
FIELDS = ["user_id", "item_id", "type", "timestamp", "value"]
parametrize_table_types = pytest.mark.parametrize(
    "build_table", [pd.DataFrame, pl.DataFrame, pa.table]
)


def read_tuples(data, **options):
    events = pa.Table.from_batches(read_events(Source(data, **options)))
    return [tuple(row.values()) for row in events.select(FIELDS).to_pylist()]


@parametrize_table_types
def test_table_and_file_yield_same_events(build_table, write_file):
    columns = {
        "Kunde": [7, 8],
        "SKU": ["007", "b"],
        "event": ["Cart", "view"],
        "time": [TIMESTAMP, None],
        "value": [None, 2.5],
    }
    file = write_file("Kunde,SKU,event,time,value\n7,007,Cart,2024-03-04 10:00,\n8,b,view,,2.5")
    expected = [("7", "007", "cart", 1_709_546_400_000_000, None), ("8", "b", "view", None, 2.5)]
    assert read_tuples(build_table(columns), columns="user_id=Kunde") == expected
    assert read_tuples(str(file), columns="user_id=Kunde") == expected


def test_categorical_columns_and_an_index():
    columns = {"user_id": ["a", "b", "c"], "item_id": ["x", "y", "x"]}
    frame = pd.DataFrame(columns).astype("category").iloc[[2, 0, 1]]
    assert [event[:2] for event in read_tuples(frame)] == [("c", "x"), ("a", "x"), ("b", "y")]
    assert read_tuples(frame.set_index("user_id")) == read_tuples(frame)
    assert read_tuples(pl.DataFrame(columns).cast(pl.Categorical)) == read_tuples(pa.table(columns))


@parametrize_table_types
def test_table_error_reports_row_number(build_table):
    with pytest.raises(UserError, match="the table, row 6001: item_id is empty"):
        read_tuples(build_table({"user_id": range(6001), "item_id": ["a"] * 6000 + [None]}))


@parametrize_table_types
def test_items_from_a_table(build_table):
    columns = {"id": [1, 2], "name": ["Tea", None], "genres": [["a|b"], []]}
    ((tea, other),) = read_item_updates(Source(build_table(columns)))
    assert tea == {"item_id": "1", "title": "Tea", "categories": ["a|b"], "deleted": False}
    assert other == {"item_id": "2", "categories": [], "deleted": False}


def test_invalid_table_is_rejected():
    with pytest.raises(UserError, match="a list is not a path"):
        read_tuples([{"user_id": "a", "item_id": "b"}])
    with pytest.raises(UserError, match=r"one type.*column user_id"):
        read_tuples(pd.DataFrame({"user_id": [1, "a"], "item_id": [1, 2]}))
