"""Event files as shop platforms and analytics tools export them."""

import pytest

from pgcn.errors import UserError
from tests.app.files.helpers import get_counts, get_stored_events, import_file, read_fields


@pytest.mark.parametrize(
    ("header", "options", "expected"),
    [
        ("user,item,time,order_id", {}, "purchase"),
        ("user,item,Order Date,x", {}, "purchase"),
        ("user,item,time,qty", {}, "purchase"),
        ("user,item,time,qty", {"columns": "value="}, "purchase"),
        ("user,item,time,Menge", {"columns": "quantity=Menge"}, "purchase"),
        ("reviewerID,asin,unixReviewTime,overall", {}, "rating"),
        ("user,item,order_date,stars", {}, "rating"),
        ("user,item,time,rating", {"columns": "value="}, "view"),
        ("user,item,time,value", {}, "view"),
        ("user,item,time,device_type", {}, "view"),
        ("user,item,time,rating", {"type": "Like"}, "like"),
        ("user,item,time,score", {"type": "view"}, "view"),
    ],
)
def test_event_type_is_inferred_from_column_names(write_file, header, options, expected):
    assert read_fields(write_file(f"{header}\na,b,1709546400,4"), "type", **options) == [expected]


def test_type_option_applies_only_to_empty_type_cells(write_file):
    path = write_file("user,item,event,order_id\na,b,cart,\na,b,,1\na,b,NULL,2")
    assert read_fields(path, "type") == ["cart", "view", "view"]
    assert read_fields(path, "type", type="purchase") == ["cart", "purchase", "purchase"]


@pytest.mark.parametrize(
    ("column", "cell", "field"),
    [
        ("seenAt", "soon", "timestamp"),
        ("Zeitpunkt", "4 March 2024", "timestamp"),
        ("x", "04/03/2024", "timestamp"),
        ("x", "1709546400000", "timestamp"),
        ("behavior_type", "4", "type"),
        ("review_score", "4", "type"),
        ("status", "purchased", "type"),
        ("what", "Add to cart", "type"),
    ],
)
def test_unmapped_timestamp_or_type_candidate_is_reported(write_file, column, cell, field):
    path = write_file(f"user,item,{column}\na,b,{cell}")
    with pytest.raises(UserError, match=f"--columns {field}={column},"):
        read_fields(path, "type")
    assert read_fields(path, "type", ignore=[column]) == ["view"]
    assert read_fields(path, "type", columns=f"{field}=") == ["view"]


@pytest.mark.parametrize("word", ["NULL", "null", "NA", "\\N", "nan", "None", "#N/A", "(not set)"])
def test_null_marker_is_rejected_as_user_id(write_file, word):
    path = write_file(f"user,item,value,event_id\nann,a,NULL,{word}\n{word},b,\\N,")
    with pytest.raises(UserError, match=r"line 3: user_id .*--keep-ids.*--skip-bad"):
        read_fields(path, "user_id")
    assert read_fields(path, "user_id", "value", "event_id", skip_bad=True) == [("ann", None, None)]
    assert read_fields(path, "user_id", keep_ids=True) == ["ann", word]


def test_empty_timestamp_column_does_not_mask_candidate(write_file):
    with pytest.raises(UserError, match="--columns timestamp=paid_on,"):
        read_fields(write_file("user,item,timestamp,paid_on\na,b,,2024-03-04"), "timestamp")


def test_id_whitespace_is_stripped(write_file):
    path = write_file("user,item\n17850.0  ,\xa0blue mug ")
    assert read_fields(path, "user_id", "item_id") == [("17850", "blue mug")]
    assert read_fields(path, "item_id", keep_ids=True) == ["\xa0blue mug "]


def test_nan_in_json_is_an_empty_cell(write_file):
    assert read_fields(write_file('{"user": 1, "item": 2, "value": NaN}', "a.jsonl"), "value") == [
        None
    ]


def test_zero_decimals_are_stripped_unless_column_has_fractional_ids(write_file, monkeypatch):
    path = write_file("user,item\n17850.0,1.0\n17850,1.10")
    assert read_fields(path, "user_id", "item_id") == [("17850", "1.0"), ("17850", "1.10")]
    assert read_fields(path, "user_id", keep_ids=True) == ["17850.0", "17850"]
    monkeypatch.setattr("pgcn.files.delimited.BATCH_SIZE", 1)
    with pytest.raises(UserError, match=r"line 3: item_id '1\.10'.*--keep-ids"):
        read_fields(path, "item_id")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item\na,4.00638E+12", "item_id .* has lost digits"),
        ("user,item,order_id\na,b,7\na,c,", "line 3: order_id is empty.*--type purchase"),
        ("user,item,type,qty\na,b,cart,-1", "value '-1'"),
        ("user,item,price\na,b,-1", "price '-1'"),
        ('user,item,price\na,b,"1,234"', "price '1,234'.*--decimal-comma"),
        ("order_id,billing_email,customer_id,sku\n7,a@example.com,0,b", "'0' is a placeholder"),
    ],
)
def test_ambiguous_cells_are_rejected(write_file, content, message):
    with pytest.raises(UserError, match=message):
        read_fields(write_file(content), "type")


@pytest.mark.parametrize("cell", ["$1,234.50", "1234.50 USD", "€ 1 234.5", "1'234.50"])
def test_formatted_prices_are_parsed(write_file, cell):
    assert read_fields(write_file(f"user;item;price\na;b;{cell}"), "price") == [1234.5]
    swapped = cell.translate(str.maketrans(",.", ".,"))
    assert read_fields(
        write_file(f"user;item;price\na;b;{swapped}"), "price", decimal_comma=True
    ) == [1234.5]


def test_invoices_with_returns_and_equal_lines_of_two_orders(sqlite_store, write_file):
    content = (
        "InvoiceNo,StockCode,Quantity,InvoiceDate,UnitPrice,CustomerID\n"
        "1,A,6,12/1/2010,2.5,17001.0\n2,A,6,12/1/2010,2.5,17001.0\nC3,A,-1,12/14/2010,2.5,17001.0"
    )
    assert get_counts(import_file(sqlite_store, write_file(content))) == (3, 0)
    assert get_stored_events(sqlite_store, "user_id", "type", "value", "price", "order_id") == [
        ("17001", "purchase", 6, 2.5, "1"),
        ("17001", "purchase", 6, 2.5, "2"),
        ("17001", "return", 1, 2.5, "C3"),
    ]


def test_shopify_orders(write_file, monkeypatch):
    monkeypatch.setattr("pgcn.files.delimited.BATCH_SIZE", 3)
    content = """\
Name,Email,Financial Status,Paid at,Created at,Lineitem quantity,Lineitem price,Lineitem sku,\
Billing Name,Cancelled at,Id
#1,a@example.com,paid,,2024-03-04 05:00:00 -0500,1,9.00,MUG,Ann,,51
#1,a@example.com,,,2024-03-04 05:00:00 -0500,2,4.00,CUP,,,
#2,b@example.com,refunded,,2024-03-04 05:00:00 -0500,1,9.00,MUG,Bob,,52
#2,,,,,1,4.00,CUP,,,
#3,b@example.com,pending,,2024-03-04 05:00:00 -0500,1,9.00,MUG,Bob,2024-03-05,53
"""
    path = write_file(content)
    assert read_fields(path, "order_id", "user_id", "item_id", "type", "value", "price") == [
        ("#1", "a@example.com", "MUG", "purchase", 1, 9),
        ("#1", "a@example.com", "CUP", "purchase", 2, 4),
        ("#2", "b@example.com", "MUG", "void_order", 1, 9),
        ("#2", "b@example.com", "CUP", "void_order", 1, 4),
        ("#3", "b@example.com", "MUG", "void_order", 1, 9),
    ]
    assert set(read_fields(path, "timestamp", "properties")) == {(1_709_546_400_000_000, None)}


@pytest.mark.parametrize(
    "header",
    [
        "Order Number,Order Status,Order Date,Email (Billing),Item #,SKU,Quantity,Item Cost",
        "order_id,status,order_date,billing_email,item_id,item_sku,item_quantity,item_price",
    ],
)
def test_woocommerce_orders(write_file, header):
    rows = "7,Completed,2024-03-04 10:00,a@b.example,1,MUG,2,9\n8,wc-failed,2024-03-05,c,1,CUP,1,4"
    assert read_fields(
        write_file(f"{header}\n{rows}"), "order_id", "item_id", "type", "value", "price"
    ) == [
        ("7", "MUG", "purchase", 2, 9),
        ("8", "CUP", "void_order", 1, 4),
    ]


def test_unmapped_columns_become_properties_only_on_request(write_file):
    path = write_file('user,item,Phone,Page Rank,properties\na,b,555,3,"{""x"": 1}"\na,c,555,,')
    assert read_fields(path, "properties") == ['{"x":1}', None]
    assert read_fields(path, "properties", properties=["page rank"]) == [
        '{"x":1,"page_rank":3}',
        None,
    ]
    with pytest.raises(UserError, match="--property names 'colour'"):
        read_fields(path, "properties", properties=["colour"])


def test_sales_report_is_not_imported_as_views(write_file):
    with pytest.raises(UserError, match="'units' looks like it"):
        read_fields(
            write_file("customer_id,sku,date,units,revenue\na,b,2024-03-04,2,12.5\n"), "type"
        )


def test_draft_order_is_void(write_file):
    path = write_file("user,item,order_id,status\na,b,1,wc-checkout-draft\na,b,2,wc-completed\n")
    assert read_fields(path, "type") == ["void_order", "purchase"]


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("Cancelled by customer", "void_order"),
        ("Payment failed", "void_order"),
        ("FULLY_REFUNDED", "void_order"),
        ("partially_refunded", "purchase"),
        ("Refunded (partial)", "purchase"),
        ("Not cancelled", "purchase"),
        ("wc-return-cancelled", "purchase"),
        ("Refund failed", "purchase"),
        ('"Cancelled, refund pending"', "void_order"),
    ],
)
def test_order_status_keywords_determine_type(write_file, status, expected):
    assert read_fields(write_file(f"user,item,order_id,status\na,b,1,{status}\n"), "type") == [
        expected
    ]


def test_negative_return_price_is_normalized(write_file):
    path = write_file("user,item,type,quantity,price\na,b,refund,1,-9\na,c,purchase,-2,-4\n")
    assert read_fields(path, "type", "value", "price") == [("refund", 1, 9), ("return", 2, 4)]
