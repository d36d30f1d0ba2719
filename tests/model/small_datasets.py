"""Logs written out by hand or drawn by hypothesis."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.item_content import ItemFeatures
from pgcn.model.data.vocabulary import UNKNOWN, Vocabulary
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories, build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import load_model

TYPES = ["view", "refund", "dislike", "purchase"]
USERS, ITEMS = 4, 8

event_rows = st.lists(
    st.tuples(st.integers(0, USERS - 1), st.integers(0, ITEMS - 1), st.integers(0, 6)), max_size=30
)


def build_events(rows, types=None):
    """From (user, item, time) rows, in order of arrival."""
    user, item, time = np.array(rows, np.int64).reshape(-1, 3).T
    kind = np.array([TYPES.index(name) for name in types or ["view"] * len(user)], np.int32)
    value = np.full(len(user), np.nan, np.float32)
    return Events(
        user.astype(np.int32),
        item.astype(np.int32),
        time.copy(),
        kind,
        value,
        TYPES,
        int(user.max(initial=0)) + 1,
    )


def build_histories(*item_lists):
    """One user per list, with one event per unit of time."""
    return build_events(
        [(user, item, time) for user, own in enumerate(item_lists) for time, item in enumerate(own)]
    )


def concatenate_events(events, more):
    names = "user", "item", "time", "type", "value"
    columns = {name: np.append(getattr(events, name), getattr(more, name)) for name in names}
    return replace(events, **columns, user_count=max(events.user_count, more.user_count))


def build_dataset(events, item_count):
    nothing = np.zeros(0, np.int32)
    items = Vocabulary.from_ids(map(str, range(item_count)))
    return Dataset(events, items, ItemFeatures(nothing, nothing, []))


def build_two_segments(users=60, items=40, length=8):
    """Even users pick among the lower half of the items, odd users among the upper half."""
    random, half = np.random.default_rng(0), items // 2
    return build_histories(
        *(user % 2 * half + random.permutation(half)[:length] for user in range(users))
    )


def serve_users(snapshot, log, events, at=0):
    """Return the users' `UserEncoding` and all items' logits, with `log` as the store."""
    pipeline = Pipeline(
        build_item_store(load_model(snapshot), log, FeedbackConfig(), every_item=True)
    )
    histories = UserHistories.from_dataset(replace(log, events=events.take(events.item != UNKNOWN)))
    source = MemoryDataSource.from_ranges(histories, histories.starts[:-1], histories.starts[1:])
    request = RecommendationRequest(exclude_seen=False)
    queries = pipeline.build_queries(request, source.user_ids.get_ids(), source, at)
    logits = queries.items.multiply(queries.encoding.vectors)
    if pair_logits := queries.encoding.pair_logits:
        logits[pair_logits.pairs.user, pair_logits.pairs.item] += pair_logits.logit
    return queries.encoding, logits
