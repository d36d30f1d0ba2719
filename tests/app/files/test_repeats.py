import pytest

from pgcn.errors import UserError
from pgcn.store.events import imports, users
from pgcn.store.state import read_state
from tests.app.files.helpers import get_counts, get_stored_events, import_file
from tests.shop import add_events


@pytest.fixture
def import_pairs(write_file):
    def import_pairs(store, pairs):
        rows = "".join(f"{user},{item}\n" for user, item in pairs.split())
        return get_counts(import_file(store, write_file(f"user,item\n{rows}")))

    return import_pairs


@pytest.mark.parametrize("grown", ["ax ax by ax cz", "cz ax ax ax by", "ax ax ax by cz"])
def test_extended_untimed_file_stores_only_new_rows(store, import_pairs, grown):
    assert import_pairs(store, "ax ax by") == (3, 0)
    assert import_pairs(store, grown) == (2, 3)
    assert import_pairs(store, f"{grown} dw dx dy dz ew ex ey ez") == (8, 5)
    assert import_pairs(store, grown) == (0, 5)


def test_unrelated_file_with_shared_row_stores_it_again(sqlite_store, import_pairs):
    import_pairs(sqlite_store, "ax by cz")
    assert import_pairs(sqlite_store, "ax dw") == (2, 0)


def test_extended_file_does_not_restore_erased_or_merged_users(sqlite_store, import_pairs):
    import_pairs(sqlite_store, "ax by cz")
    users.erase_user(sqlite_store, "a")
    users.merge_users(sqlite_store, "b", "c")
    assert import_pairs(sqlite_store, "ax by cz dw") == (1, 3)
    assert sorted(get_stored_events(sqlite_store, "user_id")) == [("c",), ("c",), ("d",)]


def build_positional_id_events(*pairs):
    return [
        {"user_id": user, "item_id": item, "event_id": f"file:0123456789abcdef/{position}"}
        for position, (user, item) in enumerate(pairs)
    ]


def test_positional_id_series_can_be_extended(store, import_pairs):
    add_events(store, build_positional_id_events("ax", "ax", "by"))
    assert import_pairs(store, "ax ax by") == (0, 3)
    assert import_pairs(store, "ax ax by ax") == (1, 3)
    assert import_pairs(store, "by cz") == (2, 0)


LEGACY_CASES = {
    "orders as views": (
        [{"user_id": "7", "item_id": "a", "timestamp": 86400, "value": 2}],
        "user,item,order_date,qty\n7,a,1970-01-02,2",
    ),
    "with no quantity": (
        [{"user_id": "7", "item_id": "a", "timestamp": 5}],
        "user,item,time,Lineitem quantity\n7,a,5,2",
    ),
    "ids with a point": (
        [{"user_id": "7.0", "item_id": "a", "timestamp": 5, "type": "cart"}],
        "user,item,time,type\n7.0,a,5,cart",
    ),
    "reviews with no time": (
        build_positional_id_events("7a"),
        "reviewerID,asin,overall,unixReviewTime\n7,a,5,1252800000",
    ),
}


@pytest.mark.parametrize(("stored", "content"), LEGACY_CASES.values(), ids=LEGACY_CASES)
def test_legacy_events_require_earlier_option(store, write_file, stored, content):
    add_events(store, [{"user_id": "7", "item_id": "a", "timestamp": 9}, *stored])
    before = get_stored_events(store)
    with pytest.raises(UserError, match=r"--earlier replace.*--earlier keep"):
        import_file(store, write_file(content))
    assert get_stored_events(store) == before

    import_file(store, write_file(content), earlier="keep")
    *kept, new = get_stored_events(store)
    assert kept == before
    import_file(store, write_file(content), earlier="replace")
    assert get_stored_events(store) == [before[0], new]
    assert get_counts(import_file(store, write_file(content))) == (0, 1)
    with store.read() as connection:
        assert read_state(connection).events == 2


def test_untimed_legacy_ratings_require_earlier_option(sqlite_store, write_file):
    path = write_file("user,item,rating\na,b,4\na,c,1")
    import_file(sqlite_store, path, type="view")
    assert get_counts(import_file(sqlite_store, path, type="view")) == (0, 2)
    with pytest.raises(UserError, match="--earlier"):
        import_file(sqlite_store, path)
    import_file(sqlite_store, path, earlier="replace")
    assert get_stored_events(sqlite_store, "type") == [("rating",)] * 2


@pytest.mark.parametrize(
    ("views", "purchases"),
    [
        ("user,item\na,b", "user,item\na,b"),
        ("user,item,date\na,b,2024-03-04", "user,item,date,qty\na,b,2024-03-04,1"),
    ],
)
def test_purchases_of_viewed_items_are_not_legacy_events(
    sqlite_store, write_file, views, purchases
):
    import_file(sqlite_store, write_file(views))
    assert get_counts(import_file(sqlite_store, write_file(purchases), type="purchase")) == (1, 0)


def test_undo_removes_only_that_import_and_allows_reimport(store, import_pairs):
    import_pairs(store, "ax by")
    before = get_stored_events(store)
    import_pairs(store, "ax by cz")
    assert imports.undo_import(store, 2) == 1
    assert get_stored_events(store) == before
    assert import_pairs(store, "ax by cz") == (1, 2)


def test_date_only_legacy_events_require_earlier_option(sqlite_store, write_file):
    path = write_file("user,item,order_date,order_time\na,b,2024-03-04,10:00\n")
    import_file(sqlite_store, path, columns="timestamp=order_date", type="view")
    with pytest.raises(UserError, match="stored already"):
        import_file(sqlite_store, path)
    import_file(sqlite_store, path, earlier="replace")
    assert get_stored_events(sqlite_store, "type", "timestamp") == [
        ("purchase", 1_709_546_400_000_000)
    ]


def test_erased_untimed_rows_are_not_restored_under_new_ids(sqlite_store, write_file):
    import_file(sqlite_store, write_file("user,item\nann,tea\n"))
    users.erase_user(sqlite_store, "ann")
    assert get_counts(import_file(sqlite_store, write_file("user,item\nann,tea\nbob,tea\n"))) == (
        1,
        1,
    )
    import_file(sqlite_store, write_file("user,item\nann,tea\nann,pot\n"), type="purchase")
    assert get_stored_events(sqlite_store, "user_id", "item_id") == [("bob", "tea"), ("ann", "pot")]
