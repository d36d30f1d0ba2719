from datetime import datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pgcn import times
from pgcn.errors import UserError
from tests.app.files.helpers import read_fields

MARCH_4 = 1_709_546_400_000_000  # 2024-03-04 10:00 UTC


@pytest.fixture
def parse_timestamps(write_file, monkeypatch):
    monkeypatch.setattr("pgcn.files.delimited.BATCH_SIZE", 2)

    def parse_timestamps(*cells, **options):
        rows = "".join(f"a\tb\t{cell}\n" for cell in cells)
        return read_fields(write_file(f"user\titem\ttime\n{rows}"), "timestamp", **options)

    return parse_timestamps


@pytest.mark.parametrize(
    ("text", "time_format"),
    [
        *(("1709546400" + "000" * zeros, None) for zeros in range(4)),
        ("1709546400.0", None),
        ("1.7095464E+09", None),
        ("2024-03-04T11:00:00+01:00", None),
        ("2024-03-04T10:00:00.000000000Z", None),
        (" 2024-03-04 10:00:00 UTC", None),
        ("2024-03-04 05:00:00 -0500", None),
        ("2024-03-04 11:00:00 +0100 CET", None),
        ("2024-03-04 05:00 EST", None),
        ("2024/03/04 10:00:00", None),
        ("2024.3.4 10:00", None),
        ("4.3.2024 10.30 +0030", "day-first"),
        ("2024-03-04 10.00.00", None),
        ("2024-03-04 12:00 GMT +2", None),
        ("4 Mar 2024 10:00", None),
        ("March 4, 2024 10:00 AM", None),
        ("04-Mar-2024 10:00", None),
        ("Mon, 04 Mar 2024 10:00:00 GMT", None),
        ("Mon Mar 04 2024 11:00:00 GMT+0100 (Central European Standard Time)", None),
        ("20240304100000", None),
        ("202403041000", None),
        ("04/03/2024 10:00", "day-first"),
        ("3/4/24 10:00", "month-first"),
        ("04/03/2024 10:00", "%d/%m/%Y %H:%M"),
        ("45355.416667", "spreadsheet"),
        ("1709546400", "unix"),
    ],
)
def test_equivalent_formats_parse_to_same_timestamp(parse_timestamps, text, time_format):
    assert parse_timestamps(text, time_format=time_format) == [MARCH_4]


def test_unix_time_unit_is_inferred_per_cell(parse_timestamps):
    cells = [1709546400123456, 1709546400123456789, 5, 1709546400000, "1709546400.123456", 0]
    precise = MARCH_4 + 123456
    assert parse_timestamps(*cells) == [precise, precise, 5 * times.SECOND, MARCH_4, precise, 0]


@pytest.mark.parametrize(
    "pattern",
    [
        "%d/%m/%Y %H:%M",
        "%-m/%-d/%Y %-I:%M %p",
        "%d.%m.%y %H:%M",
        "%m-%d-%Y %H:%M",
        "%d/%m/%y %H:%M",
    ],
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.lists(st.integers(0, 9 * 24 * 60), min_size=1, max_size=6), st.integers(0, 6))
def test_one_unambiguous_row_determines_date_order(parse_timestamps, pattern, minutes, position):
    timestamps = [datetime(2024, 3, 1) + timedelta(minutes=minute) for minute in minutes]
    timestamps.insert(position, datetime(2024, 3, 25))
    cells = [timestamp.strftime(pattern) for timestamp in timestamps]
    assert parse_timestamps(*cells) == list(map(times.from_datetime, timestamps))


def test_symmetric_date_needs_no_date_order(parse_timestamps):
    assert parse_timestamps("03/03/2024 10:00") == [MARCH_4 - times.DAY]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/03/2024", "04/03/2024", "05/03/2024"], "line 3: .* day-first or .* month-first"),
        (["24/03/04"], "line 2: .* day-first or .* year-first"),
        (["25/03/2024", "1/1/2024", "03/25/2024"], "line 4: .* month-first, and earlier rows"),
        (["25/03/2024", "31/31/2024"], "line 3: .* not a full date"),
        (["2024-13-04"], "not a full date"),
        (["10:00"], "not a full date"),
        (["March 2024"], "not a full date"),
        (["4 March"], "not a full date"),
        (["2024-03-04 10:00 IST"], "known time zone"),
        (["1709546400", "NULL"], "line 3: timestamp 'NULL'"),
        (["9" * 30], "outside the supported date range"),
    ],
)
def test_ambiguous_or_invalid_dates_are_rejected(parse_timestamps, cells, message):
    with pytest.raises(UserError, match=message):
        parse_timestamps(*cells)


@pytest.mark.parametrize(
    ("header", "cells", "columns"),
    [
        ("Date,Time", "2024-03-04,10:00", None),
        ("time,date", "10:00:00 AM,4 Mar 2024", None),
        ("order_date,order_time", "20240304,10:00:00", None),
        ("InvoiceDate,Time", "2024-03-04 00:00:00,10:00", None),
        ("event_date,event_time", "2024-03-04,11:00:00+01:00", None),
        ("Datum,Uhrzeit", "2024.3.4,10:00", "timestamp=Datum,clock_time=Uhrzeit"),
        ("event_date,event_time", "2024-03-04,2024-03-04 10:00", None),
        ("order_date,order_time", "2024-03-04 10:00,11:00", None),
        ("order_date,order_time", "1709546400,11:00", None),
    ],
)
def test_date_and_time_columns_are_combined(write_file, header, cells, columns):
    path = write_file(f"user,item,{header}\na,b,{cells}\n")
    assert read_fields(path, "timestamp", columns=columns) == [MARCH_4]


def test_time_column_without_clock_times_is_not_combined(write_file):
    with pytest.raises(UserError, match="could be the timestamp"):
        read_fields(write_file("user,item,date,time\na,b,2024-03-04,12\n"), "timestamp")


def test_eight_digit_date_is_not_parsed_as_unix_time(parse_timestamps):
    with pytest.raises(UserError, match="could be a date or a Unix time"):
        parse_timestamps("04032024", "25032024")
    assert parse_timestamps("04032024", time_format="%d%m%Y") == [MARCH_4 - 36_000 * times.SECOND]


@pytest.mark.parametrize(
    ("cell", "time_format"), [("240304", "%y%m%d"), ("040324", "%d%m%y"), ("030424", "%m%d%y")]
)
def test_six_digit_date_is_not_parsed_as_unix_time(parse_timestamps, cell, time_format):
    with pytest.raises(UserError, match=f"could be a date or a Unix time.*{time_format}"):
        parse_timestamps(cell)
    assert parse_timestamps(cell, time_format=time_format) == [MARCH_4 - 36_000 * times.SECOND]
