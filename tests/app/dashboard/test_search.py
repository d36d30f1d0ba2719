import re
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from pgcn.store import lookups
from pgcn.store.folding import fold
from tests.app.dashboard.helpers import extract_item_ids, extract_text


def search_explorer(api, text):
    api.app.service.recommender.catch_up()
    return api.get("/dashboard/explorer", params={"q": text}).text


def put_titles(api, titles):
    api.put("/items", json=[{"item_id": key, "title": title} for key, title in titles.items()])


def test_title_search_ignores_case_accents_and_word_order(api):
    put_titles(
        api,
        {
            "k1": "Steel Kettle",
            "k2": "100% wool",
            "k3": "ЧайНик",
            "k4": "Chef\u2019s crème brûlée set",
            "k5": "Große T\u2011Shirts",
            "k6": "I\u015fIK",
        },
    )
    expected = {
        "kettle STEEL": ["k1"],
        "%": ["k2"],
        "_": [],
        "чАйник": ["k3"],
        "chef's": ["k4"],
        "chefs CRÈME brulee": ["k4"],
        "GROSSE t-shirt": ["k5"],
        "\u0131\u015f\u0131k": ["k6"],
        "'": [],
        " ": [],
    }
    assert {text: extract_item_ids(search_explorer(api, text)) for text in expected} == expected
    put_titles(api, {"k1": "Copper pan"})
    assert [extract_item_ids(search_explorer(api, text)) for text in ("kettle", "copper")] == [
        [],
        ["k1"],
    ]


@given(st.text(st.characters(categories=["L"], max_codepoint=0x52F)))
def test_folding_ignores_case_and_unicode_composition(word):
    spellings = {word, word.lower(), word.upper(), unicodedata.normalize("NFD", word)}
    assert len({fold(spelling) for spelling in spellings}) == 1


def test_id_search_matches_prefix_and_ignores_padding(api):
    interactions = [("kim", "sku-1"), ("kim", "sku-2"), ("lu", " sku-3")]
    api.post(
        "/interactions", json=[{"user_id": user, "item_id": item} for user, item in interactions]
    )
    assert extract_item_ids(search_explorer(api, "sku")) == ["sku-1", "sku-2", "+sku-3"]
    assert extract_item_ids(search_explorer(api, "\u00a0sku-1 \t")) == ["sku-1"]
    assert extract_item_ids(search_explorer(api, " sku-3")) == ["+sku-3"]
    assert re.findall(r"user\?id=(\w+)", search_explorer(api, " k ")) == ["kim"]


def test_id_search_ignores_case_and_matches_parts(api, monkeypatch):
    monkeypatch.setattr(lookups, "_SCAN_BATCH_SIZE", 2)
    user_ids = ["a", "b", "c", "Jürgen@Shop.example", "ОЛЬГА-7"]
    api.post("/interactions", json=[{"user_id": user, "item_id": "85123A"} for user in user_ids])
    api.put("/users", json=[{"user_id": "x-ΣΟΦΙΑ", "attributes": {"tier": 1}}])
    put_titles(api, {"Große-Tasse": None})
    api.app.service.recommender.catch_up()
    with api.app.service.store.read() as connection:
        for text, expected in (("ÜRGEN@s", user_ids[3]), ("льга", user_ids[4]), ("οφι", "x-ΣΟΦΙΑ")):
            assert lookups.find_users(connection, text, 12) == [expected]
        for text, expected in (("123a", "85123A"), ("SSE-t", "Große-Tasse")):
            assert lookups.find_items(connection, text, 12) == [expected]


def test_id_and_title_matches_share_result_limit(api):
    put_titles(api, {f"tea{n:02}": None for n in range(20)} | {"pot": "Teapot"})
    item_ids = extract_item_ids(search_explorer(api, "tea"))
    assert (len(item_ids), "pot" in item_ids) == (12, True)
    put_titles(api, {f"cup{n}": "Teacup" for n in range(20)})
    assert (
        sum(item.startswith("tea") for item in extract_item_ids(search_explorer(api, "tea"))) == 6
    )


def test_search_omits_deleted_items_and_marks_unavailable_ones(api):
    put_titles(api, {f"mug-{name}": "Mug" for name in ("deleted", "once-sold", "sold-out")})
    interactions = [("ann", "mug-once-sold"), ("ann", "mug-plain"), ("eve", "mug-private")]
    api.post(
        "/interactions", json=[{"user_id": user, "item_id": item} for user, item in interactions]
    )
    assert len(extract_item_ids(search_explorer(api, "mug"))) == 5
    api.put("/items", json=[{"item_id": "mug-sold-out", "available": False}])
    for path in ("/items/mug-deleted", "/items/mug-once-sold", "/users/eve"):
        api.delete(path).raise_for_status()

    assert extract_item_ids(search_explorer(api, "mug")) == ["mug-plain", "mug-sold-out"]
    catalog_text = extract_text(api.get("/dashboard/playground?q=mug")).partition(
        "Browse the shop"
    )[2]
    assert re.findall(r"(unavailable )?(mug-[\w-]+)", catalog_text) == [
        ("", "mug-plain"),
        ("unavailable ", "mug-sold-out"),
    ]
    assert "mug-once-sold deleted" in extract_text(api.get("/dashboard/user?id=ann"))
