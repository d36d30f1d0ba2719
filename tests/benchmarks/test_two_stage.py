from dataclasses import replace

import numpy as np
import pytest

from benchmarks.two_stage.candidates import CandidateGenerator
from benchmarks.two_stage.counts import RunningCounts, TimedGraph
from benchmarks.two_stage.ranker import TwoStageRanker
from benchmarks.two_stage.retrievers import Ease
from pgcn.model.data.contexts import ContextTable
from pgcn.model.data.dataset import DAY, HOUR
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.evaluation import queries
from pgcn.model.evaluation.baselines import PopularityMethod
from pgcn.model.evaluation.replay import Replay


@pytest.fixture(scope="module")
def shop():
    """Timestamps are whole hours, so events share them. A user's context is one of 3 values."""
    shop = generate_shop(60, 200, 2000)
    events = shop.events
    events = replace(
        events,
        time=events.time // HOUR * HOUR,
        value=(events.item % 5).astype(np.float32),
        context=events.user % 3 + 1,
    )
    contexts = ContextTable(["context.city"], np.arange(4, dtype=np.int32)[:, None])
    return replace(shop, events=events, contexts=contexts)


def generate_last_candidates(dataset, user, timestamp):
    """Request candidates before a day's baskets, up to that of `user` at `timestamp`."""
    baskets = queries.TestQueries.from_dataset(dataset, FeedbackConfig())
    (index,) = np.flatnonzero((baskets.user == user) & (baskets.time == timestamp))
    baskets = baskets.take(slice(baskets.time.searchsorted(timestamp - DAY), index + 1))
    ease = Ease(dataset.events.take(dataset.events.time < timestamp - DAY), len(dataset.items))
    generator = CandidateGenerator(baskets.timeline.events, dataset)
    *_, candidates = generator.generate_candidates(baskets, ease)
    return candidates


@pytest.mark.parametrize("index", [100, 700, 1500])
def test_features_ignore_simultaneous_and_later_events(shop, index):
    events = shop.events
    user, timestamp = events.user[index], events.time[index]
    # The log ends with the request's own event, which has another item.
    truncated = events.take(np.append(np.flatnonzero(events.time < timestamp), index))
    truncated.item[-1] = (truncated.item[-1] + 1) % len(shop.items)
    full_candidates = generate_last_candidates(shop, user, timestamp)
    truncated_candidates = generate_last_candidates(
        replace(shop, events=truncated), user, timestamp
    )
    assert len(full_candidates.items) > 20
    for actual, expected in zip(full_candidates, truncated_candidates, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-12)


def test_counts_decay_and_exclude_the_current_timestamp():
    key, time, half_lives = np.array([0, 0, 1]), np.array([0, DAY, 2 * DAY]), (DAY, np.inf)
    expected = [[0.75, 2], [0, 0]]
    counts = RunningCounts(key, time, np.ones(3), 2, half_lives)
    counts.advance_to(DAY)
    np.testing.assert_allclose(counts.advance_to(2 * DAY), expected)
    with pytest.raises(ValueError, match="before the previous"):
        counts.advance_to(DAY)
    graph = TimedGraph(np.full(3, 7), key, time, 2, half_lives)
    np.testing.assert_allclose(graph.propagate(np.array([7]), np.ones(1), 2 * DAY), expected, 0.01)


def run_replay(dataset):
    replay = Replay.from_dataset(dataset, FeedbackConfig())
    methods = {"peer": TwoStageRanker(FeedbackConfig()), "popular": PopularityMethod(5)}
    return replay.queries.time, replay.run(methods)


def test_ranker_beats_popularity():
    _, outcomes = run_replay(generate_shop(100, 200, 3000))
    for kind, popular in outcomes["popular"].items():
        assert outcomes["peer"][kind].compute_ndcg(10).sum() > 1.5 * popular.compute_ndcg(10).sum()


def test_lists_ignore_simultaneous_and_later_events(shop):
    events, timestamp = shop.events, shop.events.time[1900]
    items = np.where(events.time < timestamp, events.item, events.item[::-1])
    times, original = run_replay(shop)
    _, changed = run_replay(replace(shop, events=replace(events, item=items)))
    is_equal = (original["peer"]["all"].top_items == changed["peer"]["all"].top_items).all(axis=1)
    assert is_equal[times <= timestamp].all()
    assert not is_equal[times > timestamp].all()
