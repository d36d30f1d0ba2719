import numpy as np
import pytest

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.errors import NotEnoughData
from pgcn.model.evaluation.replay import Replay
from pgcn.model.recipes import build_config
from pgcn.model.training.offline_evaluation import evaluate_recipe
from tests.model.small_datasets import (
    build_dataset,
    build_events,
    build_histories,
    build_two_segments,
)

QUICK = build_config(recipe="pgcn-c", layers=1, epochs=4)


def test_trained_model_beats_the_popularity_baseline():
    report = evaluate_recipe(
        build_dataset(build_two_segments(users=100), 40), QUICK, split="last", ks=[3]
    )
    model, popular = report.headline, report.methods["popular"]["unseen"]
    assert list(report.methods) == ["pgcn-c", "popular", "own, then following"]
    assert list(model.ndcg) == [3, 10]
    assert model.user_count == 100
    assert model.hit_rate[10].mean > popular.hit_rate[10].mean + 0.2
    assert model.coverage > popular.coverage


@pytest.mark.parametrize("config", [QUICK, build_config(epochs=4)], ids=lambda each: each.recipe)
def test_held_out_events_do_not_leak_into_training(config):
    """Every user's last item is 40, which ranks first only if held-out events leak."""
    base_events = build_two_segments(users=30)
    events = build_histories(
        *([*base_events.item[base_events.user == user], 40] for user in range(30))
    )
    for groups in evaluate_recipe(build_dataset(events, 41), config, split="last").methods.values():
        assert groups["unseen"].hit_rate[10].mean == 0


def test_repeats_are_reported_as_a_separate_group():
    base_events = build_two_segments(users=40)
    user_items = [base_events.item[base_events.user == user].tolist() for user in range(40)]
    events = build_histories(
        *(items + items[-1:] * (user < 10) for user, items in enumerate(user_items))
    )
    report = evaluate_recipe(build_dataset(events, 40), QUICK, split="last", repeats=True)
    baseline = report.methods["own, then following"]
    users = {group: metrics.user_count for group, metrics in baseline.items()}
    assert users == {"unseen": 30, "all": 40, "repeat": 10, "new": 30}
    assert baseline["repeat"].ndcg[10].mean == 1
    assert report.headline.user_count == 40


def test_basket_split_hides_item_order_within_a_basket():
    random, rows = np.random.default_rng(0), []
    for user in range(200):
        for time, first in enumerate(random.permutation(30)[:3] * 2):
            rows += [(user, first, time), (user, first + 1, time)]
    dataset = build_dataset(build_events(rows), 60)
    last, basket = (
        evaluate_recipe(dataset, QUICK, split=split)
        .methods["own, then following"]["unseen"]
        .hit_rate[10]
        .mean
        for split in ("last", "basket")
    )
    assert last == 1
    assert basket < 0.3


def test_time_split_updated_histories_beat_frozen_ones():
    base_events = build_two_segments(users=100)
    arrival = base_events.user * 8 + base_events.time
    events = build_events(np.column_stack((base_events.user, base_events.item, arrival)))
    methods = evaluate_recipe(build_dataset(events, 40), QUICK, split="time").methods
    updated, frozen, popular = (
        methods[name]["unseen"].hit_rate[10].mean
        for name in ("pgcn-c", "pgcn-c, frozen", "popular")
    )
    assert updated > max(frozen, popular) + 0.2


def test_too_few_events_raise_not_enough_data():
    with pytest.raises(NotEnoughData, match="no event can be hidden"):
        evaluate_recipe(build_dataset(build_histories([0, 1], [1]), 2), QUICK, split="last")
    with pytest.raises(NotEnoughData, match="no model could be trained"):
        evaluate_recipe(build_dataset(build_histories([0, 1], [1]), 2), QUICK)
    with pytest.raises(NotEnoughData, match="nothing to replay"):
        evaluate_recipe(build_dataset(build_histories(), 2), QUICK)


def test_default_replay_does_not_leak_future_events():
    """Each user's last item occurs in no other event, so only a leak could recommend it."""
    base_events = build_two_segments(users=30)
    rows = np.column_stack(
        (base_events.user, base_events.item, base_events.time * 30 + base_events.user)
    ).tolist()
    rows += [(user, 40 + user, 1000 + user) for user in range(30)]
    report = evaluate_recipe(
        build_dataset(build_events(rows), 70), build_config(epochs=1)
    ).as_json()
    assert (report["split"], report["new"], report["all"], report["cases"]) == ("replay", 0, 0, 27)
    assert list(report["methods"]) == ["live", "popular", "own, then following"]
    assert not any(groups["all"]["hr@20"] for groups in report["methods"].values())


def test_replay_scores_a_basket_as_one_case():
    class FixedMethod:
        def train(self, dataset):
            assert dataset.events.time.max() < 100

        def recommend(self, queries, popularity, k):
            return np.array([[9, 5, 8]]), np.array([[0, 9, 6]])

    rows = [(0, 0, time) for time in range(27)] + [(0, item, 100) for item in (0, 5, 6)]
    results = Replay.from_dataset(build_dataset(build_events(rows), 10), FeedbackConfig()).run(
        {"fixed": FixedMethod()}
    )["fixed"]
    second, third = 1 / np.log2(3), 1 / 2
    assert results["unseen"].estimate_ndcg(3, "per_case").mean == pytest.approx(
        second / (1 + second)
    )
    assert results["all"].estimate_ndcg(3, "per_case").mean == pytest.approx(
        (1 + third) / (1 + second + third)
    )
