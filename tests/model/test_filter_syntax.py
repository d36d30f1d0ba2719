"""CONTAINS, BETWEEN, dates and the variables of a request."""

from functools import cache

import numpy as np
import pytest

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.filter_evaluator import FilterEvaluator
from pgcn.model.ranking.filter_language import FilterError, format_attribute, parse_filter
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.serving_model import ServingModel
from pgcn.validation import to_microseconds

TIMESTAMP = to_microseconds("2026-03-01T12:00:00Z")
VARIABLES = {"user.lang": "de", "user.age": 17, "context.country": "DE", "context.query": "MUG"}
ITEMS = {
    "a": (
        "Large " * 20 + "CHRISTMAS Mug",
        {"price": 10, "lang": "de", "ends": "2026-03-01T13:30:00+02:00", "min_age": 18},
    ),
    "b": (
        "Straße mug",
        {"price": [5, 50], "lang": "en", "ends": "2026-03-01T11:00:00-02:00", "min_age": 0},
    ),
    "c": (None, {"price": 20, "ships_to": ["AT", "DE"], "ends": "soon", "contains": "nuts"}),
    "d": ("Kettle", {"ends": TIMESTAMP // 1000 + 1, "now": True, "user": {"lang": "fr"}}),
}


@cache
def build_item_store():
    items = [CatalogItem(item_id, title, (), values) for item_id, (title, values) in ITEMS.items()]
    store = ItemFeatureStore.create_empty(ServingModel(), FeedbackConfig())
    return store.apply_updates([items], [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("title CONTAINS 'christmas'", "a"),
        ("title contains 'STRASSE'", "b"),
        ("title NOT CONTAINS 'mug'", "cd"),
        ("title CONTAINS context.query", "ab"),
        ("price CONTAINS ''", ""),
        ("price BETWEEN 10 AND 20", "ac"),
        ("price between 1 and 10 and lang = 'en'", "b"),
        ("price NOT BETWEEN 10 AND 20", "bd"),
        ("price BETWEEN item.price * 1.5 AND user.age * 2", "c"),
        ("ends > now", "bd"),
        ("NOW >= ends", "a"),
        ("ends = '2026-03-01 11:30Z'", "a"),
        ("ends BETWEEN '2026-03-01' AND '2026-03-01T12:30:00Z'", "ad"),
        ("ends < '2026-04'", "ab"),
        ("now BETWEEN '2026-03-01' AND ends", "bd"),
        ("lang = user.lang", "a"),
        ("user.lang != lang", "b"),
        ("ships_to = context.country", "c"),
        ("min_age <= user.age", "b"),
        ("user.age >= 18 OR price = 20", "c"),
        ("context.country IN ('AT', 'DE') AND 18 > user.age", "abcd"),
        ("lang IN (user.missing, 'en')", "b"),
        ("lang != user.missing OR user.missing != 'x' OR item_id != context.missing", ""),
        ("contains = 'nuts' OR `now` = true AND `user.lang` = 'fr'", "cd"),
    ],
)
def test_filter_selects_expected_items(text, expected):
    store = build_item_store()
    mask = FilterEvaluator(store, "a", TIMESTAMP, VARIABLES).evaluate(parse_filter(text).condition)
    assert "".join(store.index.get_ids(np.flatnonzero(mask[:-1]))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("price BETWEEN 1 OR 2", "expected AND, at character 17"),
        ("title CONTAINS mug", "text in quotes, at character 16"),
        ("item_id CONTAINS 'a'", "only by =, != and IN"),
    ],
)
def test_malformed_operator_is_reported(text, message):
    with pytest.raises(FilterError, match=message):
        parse_filter(text)


@pytest.mark.parametrize("name", ["now", "user.lang", "context.country", "between"])
def test_formatted_attribute_is_never_a_variable(name):
    assert parse_filter(f"{format_attribute(name)} = 1").attributes == {name}
