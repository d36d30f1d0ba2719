from datetime import date

import pyarrow as pa
import pytest
from pyarrow import parquet

from pgcn.errors import UserError
from pgcn.store.catalog import ItemRecord
from tests.app.files.helpers import get_counts, get_stored_items, import_file


def test_common_column_aliases_are_mapped(store, write_file):
    content = (
        "SKU,Name,Genres,In stock,attributes,price\n"
        '007,"Kettle, ""red""\n2 l",kitchen| gifts,Yes,"{""litres"": 2}",9\n'
        '8,\'Allo,"[""a|b""]",0,,9\n'
    )
    import_file(store, write_file(content), items=True)
    assert get_stored_items(store) == [
        ItemRecord("007", 'Kettle, "red"\n2 l', ["kitchen", "gifts"], {"litres": 2, "price": 9}),
        ItemRecord("8", "'Allo", ["a|b"], {"price": 9}, available=False),
    ]


def test_empty_cell_keeps_stored_value_and_later_row_wins(sqlite_store, write_file):
    import_file(
        sqlite_store,
        write_file("item_id,title,categories\n1,Tea,drinks\n2,Cup,kitchen"),
        items=True,
    )
    update = write_file("item_id,title,categories\n1,Chai,\n2,,[]\n1,Green tea,")
    assert get_counts(import_file(sqlite_store, update, items=True)) == (2, 1)
    assert get_stored_items(sqlite_store) == [
        ItemRecord("1", "Green tea", ["drinks"]),
        ItemRecord("2", "Cup", []),
    ]


@pytest.mark.parametrize(
    ("name", "content", "deleted"),
    [
        ("a.csv", "item_id,title,available,deleted\na,,,", True),
        ("a.csv", "item_id,title,deleted\na,Tea,", True),
        ("a.csv", "item_id,deleted\na,no\na,yes\na,", True),
        ("a.csv", "item_id,title\na,", True),
        ("a.jsonl", '{"item_id": "a", "title": "Tea", "deleted": null}', True),
        ("a.csv", "item_id,deleted\na,no", False),
        ("a.csv", "item_id,title\na,Tea", False),
    ],
)
def test_empty_cell_does_not_restore_deleted_item(sqlite_store, write_file, name, content, deleted):
    import_file(sqlite_store, write_file("item_id,deleted\na,true"), items=True)
    import_file(sqlite_store, write_file(content, name), items=True)
    assert get_stored_items(sqlite_store)[0].deleted is deleted


def test_unmapped_columns_are_merged_into_attributes(sqlite_store, write_file):
    content = (
        "id;Weight (kg);stockDe;EAN;Size;Organic;Sale price;Date added;Secret;Empty\n"
        "1;1.50;3;4006381333931;007;TRUE;$8.50;25/03/2024;x;NULL\n"
    )
    import_file(sqlite_store, write_file(content), items=True, ignore=["secret"])
    import_file(sqlite_store, write_file("id,stock_de,size\n1,0,"), items=True)
    assert repr(get_stored_items(sqlite_store)[0].attributes) == repr(
        {
            "weight_kg": 1.5,
            "stock_de": 0,
            "ean": "4006381333931",
            "size": "007",
            "organic": True,
            "sale_price": 8.5,
            "created_at": "2024-03-25T00:00:00Z",
        }
    )


@pytest.mark.parametrize(
    ("options", "expected"), [({"decimal_comma": True}, 1.2), ({"decimal_point": True}, 1200)]
)
def test_ambiguous_comma_requires_decimal_option(sqlite_store, write_file, options, expected):
    path = write_file("id;sizes;stock\n1;38,39;1,200\n2;S,M;7")
    with pytest.raises(UserError, match=r"line 2: stock '1,200'.*--decimal-comma.*--decimal-point"):
        import_file(sqlite_store, path, items=True)
    import_file(sqlite_store, path, items=True, **options)
    assert get_stored_items(sqlite_store)[0].attributes["stock"] == expected
    assert get_stored_items(sqlite_store)[1].attributes == {"sizes": "S,M", "stock": 7}


@pytest.mark.parametrize(
    ("header", "on_sale", "not_on_sale", "options"),
    [
        ("active", "1", "0", {}),
        ("isEnabled", "yes", "no", {}),
        ("Sold out", "false", "true", {}),
        ("is_sold_out", "", "sold out", {}),
        ("status", "Released", "inactive", {}),
        ("published", "-750", "false", {}),
        ("in_stock,active", "5,true", "5,false", {}),
        ("in_stock,availability", "yes,in stock", "yes,out of stock", {}),
        ("sold_out,active", "no,no", "yes,yes", {"columns": "available=sold_out"}),
        ("active,hidden", "yes,yes", "no,no", {"ignore": ["hidden"]}),
    ],
)
def test_any_flag_column_can_mark_item_unavailable(
    sqlite_store, write_file, header, on_sale, not_on_sale, options
):
    import_file(
        sqlite_store,
        write_file(f"id,{header}\n1,{on_sale}\n2,{not_on_sale}"),
        items=True,
        **options,
    )
    assert [item.available for item in get_stored_items(sqlite_store)] == [True, False]


def test_zero_stock_alone_keeps_item_available_and_adds_note(sqlite_store, write_file):
    report = import_file(sqlite_store, write_file("id,Stock\n1,0"), items=True)
    assert get_stored_items(sqlite_store) == [ItemRecord("1", None, [], {"stock": 0})]
    assert "--columns available=Stock" in report.notes[0]


def test_totals_row_is_rejected(sqlite_store, write_file):
    with pytest.raises(UserError, match="line 3: item_id 'Total'"):
        import_file(sqlite_store, write_file("id,stock\n1,7\nTotal,7"), items=True)


def test_attribute_size_limit_applies_across_imports(sqlite_store, write_file):
    import_file(sqlite_store, write_file(f"id,a\n1,{'x' * 40_000}"), items=True)
    with pytest.raises(UserError, match="more than 64 KiB"):
        import_file(sqlite_store, write_file(f"id,b\n1,{'x' * 40_000}"), items=True)


def test_google_merchant_feed(sqlite_store, write_file):
    content = (
        "id\ttitle\tavailability\tprice\tbrand\tproduct_type\titem_group_id\n"
        '1\t12" pan\tout of stock\t15.00 USD\t3M\tHome > Pots, Pans\t10\n'
        "2\tLid\tpreorder\t9.50 USD\t\t\t\n"
    )
    import_file(sqlite_store, write_file(content, "feed.txt"), items=True)
    categories = ["Home", "Pots, Pans", "Home > Pots, Pans"]
    assert get_stored_items(sqlite_store) == [
        ItemRecord("1", '12" pan', categories, {"price": 15, "brand": "3M", "family": "10"}, False),
        ItemRecord("2", "Lid", [], {"price": 9.5}),
    ]


def test_shopify_products(sqlite_store, write_file):
    content = """\
Handle,Title,Vendor,Type,Tags,Published,Variant SKU,Variant Inventory Tracker,\
Variant Inventory Qty,Variant Inventory Policy,Variant Price,Image Src,Status
mug,Mug,Acme,Cups,"new, blue",true,MUG-S,shopify,3,deny,9.00,1.jpg,active
mug,,,,,,MUG-M,shopify,0,deny,10.00,,
mug,,,,,,MUG-L,shopify,0,continue,11.00,,
mug,,,,,,,,,,,2.jpg,
pot,Pot,,,,true,POT-S,,0,deny,5.00,,draft
pot,,,,,,POT-L,,0,deny,6.00,,
card,Card,,,,true,CARD,,0,deny,1.00,,active
"""
    assert get_counts(import_file(sqlite_store, write_file(content), items=True)) == (6, 0)
    items = {item.item_id: item for item in get_stored_items(sqlite_store)}
    assert [name for name, item in items.items() if item.available] == ["CARD", "MUG-L", "MUG-S"]
    attributes = {"brand": "Acme", "family": "mug", "tags": ["new", "blue"], "image": "1.jpg"}
    assert items["MUG-M"] == ItemRecord(
        "MUG-M", "Mug", ["Cups"], attributes | {"price": 10, "stock": 0}, False, image_url="1.jpg"
    )
    assert get_counts(
        import_file(sqlite_store, write_file(content), items=True, columns="item_id=Handle")
    ) == (3, 3)


def test_woocommerce_products(sqlite_store, write_file):
    content = """\
ID,Type,SKU,Name,Published,Visibility in catalog,In stock?,Regular price,Categories,Parent
1,variable,TEE,Tee,1,visible,1,,"Clothes > Tops, Red\\, white",
2,simple,CAP,Cap,'-1,visible,1,5,,
3,variation,TEE-S,Tee - S,1,visible,0,12.5,,TEE
4,variation,TEE-L,Tee - L,1,visible,backorder,13,,TEE
"""
    import_file(sqlite_store, write_file(content), items=True)
    cap, tee, large, small = get_stored_items(sqlite_store)
    assert [item.available for item in (cap, tee, large, small)] == [False, True, True, False]
    assert small.categories == ["Clothes", "Tops", "Clothes > Tops", "Red, white"]
    assert small.attributes == {
        "price": 12.5,
        "family": "TEE",
        "id": 3,
        "type": "variation",
        "visibility_in_catalog": "visible",
    }


def test_parquet_lists_and_structs(sqlite_store, tmp_path):
    item = {"id": 7, "genres": ["a|b"], "attributes": {"since": date(2024, 3, 4), "litres": 2}}
    parquet.write_table(pa.Table.from_pylist([item]), tmp_path / "items.parquet")
    import_file(sqlite_store, tmp_path / "items.parquet", items=True)
    assert get_stored_items(sqlite_store) == [
        ItemRecord("7", None, ["a|b"], {"since": "2024-03-04", "litres": 2})
    ]


def test_quotes_and_colons_are_plain_text_in_a_double_colon_file(sqlite_store, write_file):
    path = write_file('0104257::"Up": Part 2, or 3::Drama|War\n', "movies.dat")
    import_file(sqlite_store, path, items=True, columns="item_id,title,genres")
    assert get_stored_items(sqlite_store) == [
        ItemRecord("0104257", '"Up": Part 2, or 3', ["Drama", "War"])
    ]


@pytest.mark.parametrize(
    ("column", "cell", "reason"),
    [
        ("available", "maybe", "must be true, yes"),
        ("sold_out", "maybe", "must be true, yes"),
        ("price", "ask us", "is not a plain number"),
        ("created_at", "soon", "is not a full date"),
        ("attributes", "{oops", "is not valid JSON"),
        ("attributes", "[1]", "should be a valid dictionary"),
        ("categories", "['tea']", "is not valid JSON"),
        ("categories", "x|" + "y" * 257, "1 to 256 characters"),
        ("title", "x" * 1001, "at most 1000 characters"),
        ("title", "Kettle\x00", "with no NUL"),
    ],
    ids=lambda text: text[:12],
)
def test_invalid_cell_is_reported_and_nothing_is_stored(
    sqlite_store, write_file, column, cell, reason
):
    with pytest.raises(UserError, match=f"line 3: {column} .*{reason}"):
        import_file(sqlite_store, write_file(f"item_id,{column}\n1,\n2,{cell}"), items=True)
    assert get_stored_items(sqlite_store) == []


def test_public_dataset_catalogs_are_imported(sqlite_store, data_dir):
    for path in [*data_dir.glob("*/items.csv"), data_dir / "as-published" / "movies.csv"]:
        assert get_counts(import_file(sqlite_store, path, items=True)) == (
            path.read_bytes().count(b"\n") - 1,
            0,
        )
    jumanji = ItemRecord("2", "Jumanji (1995)", ["Adventure", "Children", "Fantasy"])
    assert jumanji in get_stored_items(sqlite_store)


def test_shopify_apostrophe_prefix_is_stripped_from_codes(sqlite_store, write_file):
    content = "Handle,Title,Variant SKU,Variant Barcode\nmug,'Tis a mug,'0012,'4006381333931\n"
    import_file(sqlite_store, write_file(content), items=True)
    attributes = {"family": "mug", "variant_barcode": "4006381333931"}
    assert get_stored_items(sqlite_store) == [ItemRecord("0012", "'Tis a mug", [], attributes)]
