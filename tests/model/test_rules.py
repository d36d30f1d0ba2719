"""Filters, boosts, caps, pins and cursors, beside plain Python over every item."""

import operator
from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcn.model.data.dataset import DAY
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.data_source import HistoryEvent
from pgcn.model.ranking.filter_evaluator import FilterEvaluator
from pgcn.model.ranking.filter_language import FilterError, parse_filter
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.options import ListOptions
from tests.model.synthetic_catalogs import (
    NEWER_ITEM_COUNT,
    NOW,
    DictDataSource,
    build_pipeline,
    build_views,
    recommend_ids,
    score_all_items,
)

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
VALUES = {
    "price": [0, 3, 10.5, 25, 49, "free"],
    "stock.de": [0, 1, 2, True],
    "brand": ["b0", "b1", "b3", "o'b", "2", 2],
    "tags": ["red", "blue", "none", 1],
    "vegan": [True, False, 1],
    "sizes.eu": [38, 40],
    "category": ["c0", "c1", "c2", "sale"],
    "age_days": [0, 1, 30, 200],
    "unheard_of": [1],
}


def build_item(row, revision=0):
    random = np.random.default_rng([row, revision])

    def pick(*choices):
        return choices[random.integers(len(choices))]

    attributes = {
        "price": pick(*range(50), 10.5, -0.0, "free", None),
        "stock": pick({"de": 0}, {"de": 1, "fr": 3}, {"de": 2}, {"fr": 1}),
        "brand": pick("b0", "b1", "b2", "b3", "o'b", "2"),
        "family": f"f{random.integers(40)}",
        "tags": pick([], ["red"], ["red", "blue", "red"], ["blue", 1], "red"),
        "vegan": pick(True, False, 1),
        "sizes": pick([{"eu": 38}, {"eu": 40}], [{"eu": 39}], [{"us": 7}]),
    }
    return CatalogItem(
        str(row),
        categories=[f"c{row % 11}", *pick([], [], ["sale"])][row % 17 == 0 :],
        attributes={name: value for name, value in attributes.items() if random.random() < 0.9},
        listed=row % 13 != 5,
        created=pick(None, NOW - int(random.integers(400)) * DAY),
        added=pick(None, NOW - 30 * DAY, NOW),
    )


@cache
def build_catalog(count, indexed):
    """A third of the items have changed since the first build_item."""
    rows = range(count + NEWER_ITEM_COUNT)
    item_store = build_pipeline(count, indexed, has_duplicates=False).item_store
    item_store = item_store.apply_updates(
        [[build_item(row, row % 3 == 0 and 1) for row in rows]], []
    )
    changes = [build_item(row) for row in rows[::3]]
    item_store = item_store.apply_updates([changes[5:], changes[:5]], [])
    return Pipeline(item_store), [
        list_attribute_values(build_item(row), row < count // 3) for row in rows
    ]


def list_attribute_values(item, has_events):
    """The list of values at each path that the item has."""
    values = {"category": list(item.categories), "item_id": [item.item_id]}
    for name, value in item.attributes.items():
        if name == "stock":
            values |= {f"stock.{country}": [count] for country, count in value.items()}
        elif name == "sizes":
            values |= {"sizes.eu": [size["eu"] for size in value]} if "eu" in value[0] else {}
        elif value is not None:
            values[name] = value if isinstance(value, list) else [value]
    appeared = [time for time in (item.added, has_events and NOW - DAY) if time]
    if created := item.created or min(appeared, default=None):
        values["age_days"] = [(NOW - created) / DAY]
    return values


def get_value_type(value):
    return float if type(value) is int else type(value)


def compare_values(own, sign, others):
    if own is None or not others:
        return False
    pairs = [(a, b) for a in own for b in others if get_value_type(a) is get_value_type(b)]
    if sign in ORDERS:
        return any(ORDERS[sign](a, b) for a, b in pairs if get_value_type(a) is not bool)
    return any(a == b for a, b in pairs) == (sign == "=")


def format_literal(value):
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


@st.composite
def draw_comparison(draw):
    """Its text, and a test of an item and the one that the list is about."""
    name = draw(st.sampled_from(list(VALUES)))
    sign = draw(st.sampled_from(["=", "!=", *ORDERS]))
    values = draw(st.lists(st.sampled_from(VALUES[name]), min_size=1, max_size=3))
    form = draw(st.sampled_from(["one", "one", "several", "of item"]))
    if form == "of item":
        return (
            f"{name} {sign} item.{name}",
            lambda item, about: compare_values(item.get(name), sign, about.get(name)),
        )
    if form == "several" and sign not in ORDERS:
        text = (
            f"{name} {'IN' if sign == '=' else 'not in'} ({', '.join(map(format_literal, values))})"
        )
    else:
        text, values = f"{name}{sign}{format_literal(values[0])}", values[:1]
    return text, lambda item, _: compare_values(item.get(name), sign, values)


def combine_conditions(parts):
    def join(word, terms):
        test = all if word == "AND" else any
        text = f" {word} ".join(text for text, _ in terms)
        return f"({text})", lambda *items: test(matches(*items) for _, matches in terms)

    def negate(term):
        return f"NOT {term[0]}", lambda *items: not term[1](*items)

    terms = st.lists(parts, min_size=2, max_size=3)
    return st.builds(join, st.sampled_from(["AND", "or"]), terms) | parts.map(negate)


FILTERS = st.recursive(draw_comparison(), combine_conditions, max_leaves=5)


def rerank_reference(order, items, max_per, pins):
    def values(row):
        return {(name, get_value_type(v), v) for name in max_per for v in items[row].get(name, ())}

    counts, kept = Counter(value for row in pins.values() for value in values(row)), []
    for row in order:
        if row not in pins.values() and all(counts[v] < max_per[v[0]] for v in values(row)):
            counts.update(values(row))
            kept.append(row)
    for position, row in sorted(pins.items()):
        kept.insert(position - 1, row)
    return kept


@settings(max_examples=100)
@given(FILTERS, st.integers(0, 320))
def test_a_filter_matches_what_plain_python_does(condition, about):
    pipeline, items = build_catalog(300, False)
    text, matches = condition
    mask = FilterEvaluator(pipeline.item_store, str(about), NOW).evaluate(
        parse_filter(text).condition
    )
    about_item = items[about] if about < len(items) else {}
    assert mask[:-1].tolist() == [matches(item, about_item) for item in items]


@settings(max_examples=70)
@given(
    st.sampled_from([(12, False), (300, False), (2000, True), (2000, True)]),
    st.sampled_from(["user", "regular", "stranger", "similar", "basket", "popular"]),
    st.none() | FILTERS,
    st.lists(st.tuples(FILTERS, st.sampled_from([0.01, 0.5, 2, 1000])), max_size=2),
    st.dictionaries(st.sampled_from(["family", "category", "tags"]), st.integers(1, 4), max_size=2),
    st.dictionaries(st.integers(1, 40), st.integers(0, 25), max_size=4),
    st.sampled_from([1, 7, 30]),
    st.sampled_from([0, 0, 3]),
    st.booleans(),
)
def test_rules_combined_give_the_plain_list_page_by_page(
    size, subject, condition, boosts, max_per, pins, k, offset, exclude_seen
):
    pipeline, items = build_catalog(*size)
    own = [1, 2, *range(9, 400 if subject == "regular" else 11)]
    source = DictDataSource(ann=[*build_views(own), HistoryEvent("3", "dislike", 0)])
    subject_fields = {
        "stranger": {"user_id": "nobody"},
        "similar": {"similar_to": "4"},
        "basket": {"basket": ["4"]},
    }.get(subject, {"user_id": "ann"})
    blocked = {7, 4 if "user_id" not in subject_fields else 3 if subject != "stranger" else 7}
    seen = set(own) if exclude_seen and subject_fields.get("user_id") == "ann" else set()
    listed = {row for row in range(len(items)) if row % 13 != 5} - blocked
    about = {} if "user_id" in subject_fields else items[4]
    options = {
        "filter": condition[0] if condition else "",
        "boost": [{"filter": text, "factor": factor} for (text, _), factor in boosts],
        "exclude": ["7"],
        "exclude_seen": exclude_seen,
        "strategy": "popular" if subject == "popular" else "pgcn",
    }

    request = ListOptions(**options).build_request(k=len(items), **subject_fields)
    order = list(map(int, recommend_ids(pipeline, request, source)))
    passing = {row for row in listed - seen if not condition or condition[1](items[row], about)}
    assert sorted(order) == sorted(passing)
    scores = score_all_items(pipeline, request, source)
    if subject == "popular":
        scores = pipeline.item_store.search_space.popularity_logits.copy()
    for (_, matches), factor in boosts:
        term = np.log(factor) / (10 if subject == "similar" else 1)
        scores[[matches(item, about) for item in items]] += term
    scored = [row for row in order if subject != "similar" or row < size[0]]
    found, best = scores[scored], np.sort(scores[scored])[::-1]
    if pipeline.item_store.model.ann_index:
        assert np.isin(best[:10], found[:10]).sum() >= len(best[:10]) - 1
    else:
        np.testing.assert_allclose(found, best, atol=1e-4)

    pins = {position: row for row, position in {r: p for p, r in pins.items()}.items()}
    options |= {"k": k, "offset": offset, "max_per": max_per}
    options["pin"] = [{"item_id": row, "position": position} for position, row in pins.items()]
    pins = {position: row for position, row in pins.items() if row in listed}
    expected, cursor = rerank_reference(order, items, max_per, pins), None
    for start in range(offset, offset + 3 * k, k):
        by_offset = ListOptions(**options | {"offset": start}).build_request(**subject_fields)
        by_cursor = ListOptions(**options, cursor=cursor).build_request(**subject_fields)
        for response in pipeline.recommend([by_offset, by_cursor], source, NOW):
            page = [int(item["item_id"]) for item in response["items"]]
            assert page == expected[start : start + k]
            is_pinned = [item["source"] == "pinned" for item in response["items"]]
            assert is_pinned == [row in pins.values() for row in page]
        if not (cursor := response["next"]):
            assert start + k >= len(expected)
            break


def test_requests_with_different_rules_share_a_batch():
    pipeline, _ = build_catalog(2000, True)
    source = DictDataSource(ann=build_views([1, 2]), bob=build_views(range(300)))
    rules = [
        {},
        {"filter": "price < 40"},
        {"filter": "price < 38", "boost": {"filter": "brand = 'b1'", "factor": 50}},
        {"filter": "price < 2", "max_per": "brand:1"},
        {"max_per": "category:1", "k": 30, "pin": {"item_id": "8", "position": 2}},
        {"strategy": "popular", "offset": 600},
    ]
    requests = [
        ListOptions(**each).build_request(user_id=user) for each in rules for user in source
    ]
    for request, response in zip(requests, pipeline.recommend(requests, source, NOW), strict=True):
        assert [item["item_id"] for item in response["items"]] == recommend_ids(
            pipeline, request, source
        )


def test_price_update_preserves_the_search_space():
    before = build_catalog(2000, True)[0].item_store
    before.search_space.precompute()
    item = build_item(1)
    after = before.apply_updates([[item._replace(attributes=item.attributes | {"price": 999})]], [])
    assert after.search_space is before.search_space
    assert after.attributes["brand"] is before.attributes["brand"]
    request = ListOptions(filter="price > 900").build_request()
    assert (recommend_ids(Pipeline(before), request), recommend_ids(Pipeline(after), request)) == (
        [],
        ["1"],
    )


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("item_id IN (1, '2', 'nothing')", [1, 2]),
        ("NOT item_id != item.item_id", [4]),
        ("item_id = 1 OR item_id = 2 AND item_id = 3", [1]),
        ("NOT item_id = 1 AND item_id in (1, 2)", [2]),
        ("`list price` <= item.`list price` * 1.5", [4, 6]),
        ('15 <= `list price` AND größe.en-GB <> "a ""b"""', [8]),
        ("notes == 'x' or android = TRUE", [6]),
    ],
)
def test_filter_syntax_and_precedence(text, rows):
    attributes = {
        "4": {"list price": 10},
        "6": {"list price": 15, "größe": {"en-GB": 'a "b"'}, "android": True},
        "8": {"list price": 10**400, "größe": {"en-GB": "a"}},
    }
    changes = [CatalogItem(item_id, attributes=each) for item_id, each in attributes.items()]
    item_store = build_catalog(12, False)[0].item_store.apply_updates([changes], [])
    mask = FilterEvaluator(item_store, "4", NOW).evaluate(parse_filter(text).condition)
    assert np.flatnonzero(mask[:-1]).tolist() == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("brand = acme", "text in quotes, at character 9: brand = ▶acme"),
        ("price < 20 AND", "expected an attribute, at character 15"),
        ("(price < 20", "closing bracket, at character 12"),
        ("price < 20; DROP TABLE items", "at character 11"),
        ("price 20", "expected one of = != < <= > >= IN CONTAINS BETWEEN, at character 7"),
        ("item_id < 'a'", "only by =, != and IN"),
        ("NOT " * 900 + "a = 1", "at most 16 deep"),
        (" OR ".join(["a = 1"] * 51), "at most 50 comparisons"),
        ("a = 1" + " " * 4000, "at most 4,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_syntax_error_shows_its_position(text, message):
    with pytest.raises(FilterError) as raised:
        parse_filter(text)
    assert message in str(raised.value)


@given(st.lists(st.sampled_from([*"()=<,*'`.-1e\0\n\ud800", "a", " ", "item.", " IN ", "NOT "])))
def test_any_text_parses_or_raises_filter_error(parts):
    try:
        assert parse_filter("".join(parts)).attributes
    except FilterError as error:
        assert "expected" in str(error)  # noqa: PT017
