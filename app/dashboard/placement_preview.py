"""Previews of a placement. They come straight from the ranker, so none is logged or counted."""

from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from pgcn import times
from pgcn.api.experiments import ListKind, build_subject
from pgcn.api.service import Service
from pgcn.dashboard.cards import ItemCard, get_popular_ids, iterate_item_ids, load_cards
from pgcn.dashboard.rule_effects import RuleEffect, compute_rule_effects
from pgcn.dashboard.wording import format_value
from pgcn.model.ranking.attributes import AGE_DAYS, CATEGORY, ITEM_ID, get_json_value
from pgcn.model.ranking.filter_language import Filter, parse_filter
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.requests import ItemList
from pgcn.options import SavedOptions
from pgcn.store import lookups, user_attributes

_InputText = Annotated[str, Field(max_length=256, pattern=r"^[^\x00]*$")]

_SAMPLE_SIZE = 5


class PreviewQuery(BaseModel):
    """The preview's fields in the editor's form."""

    kind: ListKind | None = None
    user: _InputText = ""
    item: _InputText = ""
    preview_at: _InputText = ""
    preview_context: _InputText = ""  # such as `country=DE, device=mobile`


class Samples(NamedTuple):
    """Recent users and popular items, which stand in for a request's. Neither list is empty."""

    user_ids: list[str]
    item_ids: list[str]


class Preview(NamedTuple):
    item_list: ItemList
    effects: list[RuleEffect]
    cards: dict[str, ItemCard]
    details: dict[str, list[tuple[str, str]]]  # by item id: the attributes that the rules use


def load_samples(service: Service) -> Samples:
    """Return the default subjects of previews."""
    with service.store.read() as connection:
        user_ids = lookups.find_users(connection, "", _SAMPLE_SIZE)
    item_ids = get_popular_ids(service.recommender.ranker, _SAMPLE_SIZE)
    return Samples(user_ids or [""], item_ids or [""])


def apply_defaults(
    query: PreviewQuery, options: SavedOptions | None, samples: Samples
) -> PreviewQuery:
    """Fill in the list's kind, user and item where `query` has none."""
    defaults = {
        "kind": query.kind
        or ("similar" if options and _is_about_item(options) else "recommendations"),
        "user": query.user or samples.user_ids[0],
        "item": query.item or samples.item_ids[0],
    }
    return query.model_copy(update=defaults)


def is_list_empty(service: Service, options: SavedOptions, samples: Samples) -> bool:
    """Return whether `options` give an empty list for every one of `samples`."""
    if _is_about_item(options):
        subjects = [{"similar_to": item_id} for item_id in samples.item_ids]
    else:
        subjects = [{"user_id": user_id} for user_id in samples.user_ids]
    rank = service.recommender.ranker.rank
    requests = (options.build_request(**subject, k=1, explain=False) for subject in subjects)
    return not any(rank([request])[0]["items"] for request in requests)


def build_preview(service: Service, options: SavedOptions, query: PreviewQuery) -> Preview:
    """Rank the list that `query` chooses.

    Raises:
        ValidationError: `query.preview_at` or `query.preview_context` is invalid.
    """
    ranker = service.recommender.ranker
    options = _apply_overrides(options, query)
    subject = build_subject(query.kind or "recommendations", query.user, query.item)
    if user_id := subject.get("user_id"):
        with service.store.read() as connection:
            attributes = user_attributes.read_attributes(connection, [user_id])
        subject["user_attributes"] = attributes.get(user_id)
    item_list, effects = compute_rule_effects(ranker, options.build_request(**subject))
    changed_ids = (change.item_id for effect in effects for change in effect.changes)
    cards = load_cards(
        service.store, filter(None, [*iterate_item_ids(item_list), *changed_ids, query.item])
    )
    names = _list_used_attributes(options)
    timestamp = times.now() if options.at is None else options.at
    details = {
        item_id: [
            (name, _format_attribute(ranker.item_store, card, name, timestamp)) for name in names
        ]
        for item_id, card in cards.items()
    }
    return Preview(item_list, effects, cards, details)


def _apply_overrides(options: SavedOptions, query: PreviewQuery) -> SavedOptions:
    pairs = (entry.partition("=") for entry in query.preview_context.split(","))
    context = {name.strip(): value.strip() for name, _, value in pairs if value.strip()}
    overrides = {"at": query.preview_at, "context": context}
    return SavedOptions.model_validate(
        options.dump_set_options() | {name: value for name, value in overrides.items() if value}
    )


def _parse_filters(options: SavedOptions) -> list[Filter]:
    texts = [options.filter, *(boost["filter"] for boost in options.boost)]
    return [parse_filter(text) for text in texts if text]


def _is_about_item(options: SavedOptions) -> bool:
    return bool(options.filter) and parse_filter(options.filter).is_about_item


def _list_used_attributes(options: SavedOptions) -> list[str]:
    """Return the attributes that the rules use, except those that an item's row shows anyway."""
    names = {name for parsed in _parse_filters(options) for name in parsed.attributes}
    if options.strategy == "latest":
        names.add(AGE_DAYS)
    return sorted(names.union(options.max_per) - {CATEGORY, ITEM_ID, "title"})


def _format_attribute(
    item_store: ItemFeatureStore, card: ItemCard, name: str, timestamp: int
) -> str:
    if name != AGE_DAYS:
        return format_value(get_json_value(name, card.attributes))
    age = item_store.get_age_days(item_store.index.get_rows([card.item_id])[0], timestamp)
    return format_value(None if age is None else int(age))
