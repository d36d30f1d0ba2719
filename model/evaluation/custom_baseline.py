"""A caller's recommendation function as a baseline."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from numbers import Integral

import numpy as np

from pgcn.model.arrays import Ints
from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.data.vocabulary import UNKNOWN, Vocabulary
from pgcn.model.errors import BadSetting
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.features.decayed_counts import DecayedPopularity

RecommendFunction = Callable[[str, list[str], int], Iterable[str | int]]
"""Maps a user id, the item ids of that user's history and `k` to item ids, best first."""


class CustomBaseline:
    """Builds both kinds of list from what `function` returns. It is also a `ReplayMethod`."""

    def __init__(
        self, name: str, function: RecommendFunction, users: Vocabulary, items: Vocabulary
    ) -> None:
        self.name, self._function, self._users, self._items = name, function, users, items
        self.has_returned_known_item = False

    def train(self, dataset: Dataset) -> None:
        pass

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        return self.build_lists(queries.timeline.events, queries.start, queries.end, k)

    def build_lists(self, events: Events, starts: Ints, ends: Ints, k: int) -> tuple[Ints, Ints]:
        """Recommend for each history `events[start:end]`, as `ReplayMethod.recommend` does.

        The event at `start` gives the user. An unknown item id keeps its rank, as UNKNOWN.

        Raises:
            BadSetting: The function raised an exception, or did not return item ids.
        """
        unseen_lists, all_lists = lists = np.full((2, len(starts), k), UNKNOWN)
        for case, (start, end) in enumerate(zip(starts, ends, strict=True)):
            user_id = self._users.get_id(events.user[start])
            history = self._items.get_ids(events.item[start:end])
            for output, item_ids in zip(
                lists, self._request_lists(user_id, history, k), strict=True
            ):
                output[case, : len(item_ids)] = self._items.get_rows(item_ids)
        self.has_returned_known_item |= bool((lists != UNKNOWN).any())
        return unseen_lists, all_lists

    def _request_lists(
        self, user_id: str, history: list[str], k: int
    ) -> tuple[list[str], list[str]]:
        """Return at most `k` distinct ids without the seen items, and at most `k` with them."""
        seen = set(history)
        sufficient_count = k + len(seen)
        ranking = all_ids = self._call_function(user_id, history, k, sufficient_count)
        # A function that allows seen items must not lose positions in the unseen list for it.
        if seen.intersection(ranking) and len(set(ranking) - seen) < k:
            ranking = self._call_function(user_id, history, sufficient_count, sufficient_count)
        return [item_id for item_id in ranking if item_id not in seen][:k], all_ids[:k]

    def _call_function(self, user_id: str, history: list[str], k: int, limit: int) -> list[str]:
        """Return the first `limit` distinct ids of the function's result."""
        item_ids: dict[str, None] = {}
        try:
            result = self._function(user_id, history.copy(), k)
            # `islice` ends a generator that repeats its ids forever.
            for item_id in islice(_iterate_item_ids(result), limit + len(self._items)):
                item_ids[item_id] = None
                if len(item_ids) == limit:
                    break
        except Exception as error:
            reason = f"{self.name!r} failed for the user {user_id!r}: {error!r}"
            raise BadSetting("baselines", reason) from error
        return list(item_ids)


def _iterate_item_ids(result: object) -> Iterator[str]:
    if isinstance(result, str | bytes | set | frozenset | Mapping) or not isinstance(
        result, Iterable
    ):
        raise TypeError(f"expected a list of item ids, best first, but got {reprlib.repr(result)}")
    for item_id in result:
        if isinstance(item_id, bool) or not isinstance(item_id, str | Integral):
            raise TypeError(f"an item id must be a str or an int, but got {reprlib.repr(item_id)}")
        yield str(item_id)
