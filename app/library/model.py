"""A trained model, whose lists come from the service's own ranking."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from itertools import batched, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_jsonable_python

from pgcn import times
from pgcn.api.schemas import RecommendationQuery
from pgcn.errors import UserError
from pgcn.files import recommendations
from pgcn.library.inputs import build_impression_log
from pgcn.library.serialization import ModelState
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.vocabulary import UNKNOWN, Vocabulary
from pgcn.model.ranking.audience import ScoredUser, can_score_item, rank_users
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories, build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import ListedItem, RecommendationRequest
from pgcn.model.recipes import load_model
from pgcn.model.recipes.config import RecipeConfig
from pgcn.options import (
    COMMA_SEPARATED,
    AudienceOptions,
    ImpersonalOptions,
    ListOptions,
    SavedOptions,
    split_commas,
)
from pgcn.progress import show_progress
from pgcn.validation import Id

IdLike = str | int


class Items(list[ListedItem]):
    """A list of dicts, as the API's "items". `next` is the `cursor` of the following page."""

    next: str | None = None


class _ItemOptions(ImpersonalOptions):
    item_id: Id


class _UserOptions(ListOptions):
    user_id: Id


class _BatchOptions(ListOptions):
    k: int = Field(10, ge=1, le=10_000)
    users: list[Id] | None = None


class _ItemAudienceOptions(AudienceOptions):
    item_id: Id


class Model:
    """What `pgcn.fit` and `pgcn.load` return. It answers as the service would, with these events.

    A list is a list of dicts, best first. Each has `item_id`, `score` and `source`, and `title` if
    the catalogue has one. `source` is `"pgcn"`, or `"popular"` with a score of `None` where the
    model had nothing to go by. Ids are text, and a whole number is taken as its digits.

    Every list takes the API's options as keywords:

    - `k` (10, at most 500) and `offset`: how many items to give, and how many to skip.
    - `exclude`: items to leave out. `category`: only items in any of these categories.
    - `exclude_seen` (`True`): leave out what the user has seen.
    - `user_id`, for `similar`, `bought_together` and `popular`: hide that user's dislikes. On
      these lists, `exclude_seen` is `False` by default.
    - `explain`: add each item's `reason`, and `because`, the items of the history that count most.
    - `at`: the time that the list is for, as a datetime, ISO 8601 or Unix seconds. It sets how
      long the user has been away. The default is now.
    - `filter`: such as `"price < 20 AND NOT category = 'sale'"`.
    - `boost`: such as `[{"filter": "margin > 0.4", "factor": 2}]`.
    - `max_per`: such as `{"brand": 2}`. `pin`: such as `[{"item_id": "x", "position": 1}]`.
    - `diversity`, `novelty` and `rotation`, from 0 to 1: demote items that are like those above
      them, that everybody gets, and that the user has ignored in `impression` events.
    - `explore`: how many positions go to promising items that have had little exposure.
    - `min_score`: ends the list below this score. `strategy`: `"popular"` or `"latest"`.
    - `fields`: attributes, `description`, `url` or `image_url` to return, under `attributes`.
    - `context`: the visitor's situation, such as `{"country": "DE"}`.
    - `cursor`: the `next` of the previous page. `placement`: a name in `placements`. A
      `filter`, `category` or `exclude` narrows that of the placement.

    An option that is unknown or not valid raises `pgcn.UserError`. Threads may share a model.

    Attributes:
        placements: Sets of options by name, for the option `placement`. `save` keeps them.
    """

    def __init__(self, state: ModelState, dataset: Dataset, user_ids: Vocabulary) -> None:
        self._state, self.placements = state, state.placements
        max_rating = state.snapshot.config.get("max_rating")
        config = RecipeConfig(recipe="", event_weights=state.event_weights, max_rating=max_rating)
        feedback_config = config.build_feedback_config(dataset.events)
        items = [item.to_catalog_item(state.contents.read_at) for item in state.contents.items]
        item_store = build_item_store(load_model(state.snapshot), dataset, feedback_config, items)
        impressions = build_impression_log(state.contents.events)
        viewers = impressions.count_users(item_store.index.hashes)
        self._pipeline = Pipeline(replace(item_store, impression_users=viewers), state.seen_types)
        histories = UserHistories.from_dataset(dataset)
        starts, ends = histories.starts[:-1], histories.starts[1:]
        titles = {item.item_id: item.title for item in items if item.title}
        by_id = {item.item_id: item for item in items}
        self._source = MemoryDataSource(
            histories,
            user_ids,
            starts,
            ends,
            state.user_vectors,
            titles,
            by_id,
            state.contents.users,
            impressions,
        )

    def __repr__(self) -> str:
        return (
            f"<pgcn.Model of {len(self._state.contents.events):,} events: "
            f"{len(self._source.user_ids):,} users, "
            f"{self._pipeline.item_store.listable.size:,} items>"
        )

    @property
    def metrics(self) -> dict[str, Any]:
        """What training measured on the events that it held out, as `GET /models` gives it."""
        return self._state.snapshot.metrics

    @property
    def max_rating(self) -> int:
        """The top of the rating scale, as given to `fit` or as inferred from the ratings."""
        return int(self._pipeline.item_store.feedback_config.max_rating)

    @property
    def notes(self) -> list[str]:
        """Whatever the reading of the events and the catalogue assumed or passed over."""
        return self._state.contents.notes

    def recommend(
        self,
        user_id: IdLike | None = None,
        k: int | None = None,
        *,
        history: Iterable[IdLike] | None = None,
        basket: Iterable[IdLike] | None = None,
        candidates: Iterable[IdLike] | None = None,
        **options: Any,
    ) -> Items:
        """The items that a user or a visitor is most likely to want next.

        Args:
            user_id: A user. One who has no events gets popular items.
            k: How many items; 10 by default.
            history: Items viewed just now, oldest first, after the user's own events if any.
            basket: The items of a basket, in any order. The list then completes that basket.
            candidates: Rank only these. `k` then defaults to all, and `exclude_seen` to `False`.
            **options: See `Model`.
        """
        subject = {"history": history, "basket": basket, "candidates": candidates}
        query = self._parse_options(RecommendationQuery, user_id=user_id, k=k, **subject, **options)
        return self._serve_list(self._build_request(query, **query.get_subject()))

    def similar(self, item_id: IdLike, k: int | None = None, **options: Any) -> Items:
        """The items most like this one, scored by cosine. Popular ones answer for an unknown item.

        `k` and the options are described under `Model`.
        """
        query = self._parse_options(_ItemOptions, item_id=item_id, k=k, **options)
        return self._serve_list(self._build_request(query, similar_to=query.item_id))

    def bought_together(self, item_id: IdLike, k: int | None = None, **options: Any) -> Items:
        """What goes into one basket with this item.

        `k` and the options are described under `Model`.
        """
        query = self._parse_options(_ItemOptions, item_id=item_id, k=k, **options)
        return self._serve_list(self._build_request(query, basket=[query.item_id]))

    def buy_again(self, user_id: IdLike, k: int | None = None, **options: Any) -> Items:
        """The user's own purchases, by the chance of buying each again.

        `k` and the options are described under `Model`.
        """
        query = self._parse_options(_UserOptions, user_id=user_id, k=k, **options)
        return self._serve_list(self._build_request(query, user_id=query.user_id, buy_again=True))

    def recently_viewed(self, user_id: IdLike, k: int | None = None, **options: Any) -> Items:
        """The items that the user has shown interest in, with the last one first.

        `k` and the options are described under `Model`.
        """
        query = self._parse_options(_UserOptions, user_id=user_id, k=k, **options)
        request = self._build_request(query, user_id=query.user_id, recently_viewed=True)
        return self._serve_list(request)

    def popular(self, k: int | None = None, **options: Any) -> Items:
        """What is in demand, as of the newest event.

        `k` and the options are described under `Model`.
        """
        return self._serve_list(
            self._build_request(self._parse_options(ImpersonalOptions, k=k, **options))
        )

    def audience(
        self,
        item_id: IdLike,
        k: int | None = None,
        *,
        exclude_buyers: bool = True,
        at: datetime | str | float | None = None,
    ) -> list[ScoredUser]:
        """The users who would want this item most, as dicts of `user_id` and `score`.

        Args:
            item_id: An item of the events or the catalogue.
            k: How many users; 100 by default.
            exclude_buyers: Whether to leave out those who have bought it. Those who dislike it are
                always left out.
            at: The time that the scores are for; now by default.
        """
        query = _validate_arguments(
            _ItemAudienceOptions, item_id=item_id, k=k, exclude_buyers=exclude_buyers, at=at
        )
        if self._pipeline.item_store.index.get_rows([query.item_id])[0] == UNKNOWN:
            raise UserError(f"there is no item {query.item_id!r}")
        if not can_score_item(self._pipeline.item_store, query.item_id):
            return []
        ranked = rank_users(
            self._pipeline,
            lambda: nullcontext(self._source),
            query.item_id,
            self._source.user_ids.get_ids(),
            not query.exclude_buyers,
            times.now() if query.at is None else query.at,
        )
        return list(islice(ranked, query.k))

    def recommend_all(
        self,
        k: int | None = None,
        *,
        users: Iterable[IdLike] | None = None,
        buy_again: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> pa.Table:
        """Every user's list, as `pgcn export recommendations` writes them.

        Args:
            k: How many items for each user; 10 by default, and at most 10,000.
            users: Only these users, in this order.
            buy_again: Whether to list each user's own purchases, as the method `buy_again` does.
            progress: Whether to show a bar, in a terminal or a notebook.
            **options: See `Model`.

        Returns:
            An Arrow table with the columns `user_id`, `rank` (from 1), `item_id`, `score` and
            `source`. With `fields` it also has `attributes`, as JSON. `table.to_pandas()` and
            `polars.from_arrow(table)` convert it.
        """
        query = self._parse_options(_BatchOptions, k=k, users=users, **options)
        request = self._build_request(query, user_id=recommendations.ANY_USER, buy_again=buy_again)
        now = times.now()
        all_users = compute.unique(self._state.contents.events["user_id"]).sort()
        user_ids = list(
            dict.fromkeys(all_users.to_pylist() if query.users is None else query.users)
        )
        schema, size = (
            recommendations.get_export_schema(request),
            recommendations.get_block_size(request),
        )
        blocks = []
        with show_progress("Ranking", len(user_ids), progress) as bar:
            for block in batched(user_ids, size, strict=False):
                blocks.append(
                    recommendations.rank_as_record_batch(
                        self._pipeline, self._source, request, block, now
                    )
                )
                bar.advance(len(block))
        return pa.Table.from_batches(blocks, schema)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one file, for `pgcn.load`. A failure leaves an older file as it was.

        The file holds the users' ids, events and attributes too, so guard it as you do those.
        """
        replace(self._state, placements=_to_json_values(self.placements)).save(Path(path))

    def _parse_options[Options: ListOptions](
        self, options_class: type[Options], **given: Any
    ) -> Options:
        for name in COMMA_SEPARATED:
            if isinstance(text := given.get(name), str):
                given[name] = split_commas(name, text, self._pipeline.item_store)
        options = _validate_arguments(options_class, **given)
        if options.placement is None:
            return options
        if options.placement not in self.placements:
            raise UserError(f"placement: {options.placement!r} is not in model.placements")
        return options.with_defaults(
            _validate_arguments(SavedOptions, **self.placements[options.placement])
        )

    def _build_request(self, options: ListOptions, **subject: Any) -> RecommendationRequest:
        request = options.build_request(**subject)
        with _translate_validation_errors():
            options.validate_controls(**subject)
            options.validate_attributes(
                self._pipeline.item_store.attributes, has_item=bool(request.item)
            )
        return request

    def _serve_list(self, request: RecommendationRequest) -> Items:
        [response] = self._pipeline.recommend([request], self._source, times.now())
        items = Items(response["items"])
        items.next = response.get("next")
        return items


def load(path: str | PathLike[str]) -> Model:
    """Open a file that `Model.save` wrote. This runs no code from the file, and needs no torch.

    Raises:
        UserError: The file is damaged, is no model, or comes from a newer release.
        OSError: It cannot be opened.
    """
    state = ModelState.open(Path(path))
    return Model(state, *state.contents.build_dataset())


def _validate_arguments[Arguments: BaseModel](
    options_class: type[Arguments], **given: Any
) -> Arguments:
    """An argument that is None counts as not given."""
    with _translate_validation_errors():
        return options_class.model_validate(
            _to_json_values({n: v for n, v in given.items() if v is not None})
        )


def _to_json_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON would give them. Callers have tuples, datetimes, arrays and a data frame's cells."""
    converted = {}
    for name, value in given.items():
        try:
            converted[name] = to_jsonable_python(value, fallback=_convert_array)
        except ValueError:
            raise UserError(f"{name}: a {type(value).__name__} cannot be read") from None
    return converted


def _convert_array(given: object) -> Any:
    array = np.asarray(given)
    # In nanoseconds, a time would come out as a number.
    return (array.astype("datetime64[us]") if array.dtype.kind == "M" else array).tolist()


@contextmanager
def _translate_validation_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        details = error.errors()[0]
        message = (
            "there is no such option" if details["type"] == "extra_forbidden" else details["msg"]
        )
        raise UserError(f"{'.'.join(map(str, details['loc']))}: {message}") from None
