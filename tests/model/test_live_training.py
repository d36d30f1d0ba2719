import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from typing import get_args

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from pgcn.model.data.baskets import Baskets
from pgcn.model.data.dataset import DAY, SECOND, Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.item_content import ItemFeatures
from pgcn.model.data.sequences import HISTORY_EVENT_LIMIT, Sequences
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.errors import ModelRejected
from pgcn.model.evaluation.acceptance import validate_model
from pgcn.model.evaluation.baselines import build_replay_baselines, select_half_life
from pgcn.model.evaluation.pipeline_recommender import PipelineRecommender
from pgcn.model.evaluation.replay import Replay
from pgcn.model.evaluation.validation import ValidationSplit
from pgcn.model.ranking.memory_source import build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import build_config, load_model
from pgcn.model.recipes.contract import Ablation, TrainingInput, TrainingResult, WarmStart
from pgcn.model.recipes.live import gating_fit, trainer, warm_start
from pgcn.model.recipes.live.batches import BatchSampler
from pgcn.model.recipes.live.hyperparameters import LiveHyperparameters
from pgcn.model.recipes.live.scorer_weights import ScorerWeights
from pgcn.model.recipes.live.spectral import compute_spectral_embeddings
from pgcn.model.recipes.live.user_layer import DECAYS, WIDTH, normalize_vectors
from pgcn.model.training.run import train_model
from tests.model.small_datasets import (
    build_dataset,
    build_events,
    build_histories,
    build_two_segments,
    concatenate_events,
    serve_users,
)

CONFIG, QUICK = build_config(), build_config(epochs=1)
LOWER, UPPER = slice(0, 20), slice(20, 40)
START = 19_000 * DAY


def build_inputs(dataset):
    sequences = Sequences.from_events(dataset.events, len(dataset.items), FeedbackConfig())
    return TrainingInput(
        dataset,
        CONFIG,
        FeedbackConfig(),
        sequences,
        Baskets.from_sequences(sequences),
        None,
        lambda _: None,
    )


def split_newest(dataset):
    return ValidationSplit.from_newest_events(
        dataset, FeedbackConfig(), build_inputs(dataset).sequences, seed=0
    )


@pytest.fixture(scope="module")
def replay():
    replay = Replay.from_dataset(generate_shop(1500, 300, 20_000, seed=1), FeedbackConfig())
    return replace(replay, round_starts=replay.round_starts[:1])


@pytest.fixture(scope="module")
def shop(replay):
    events = replay.dataset.events
    return replace(replay.dataset, events=events.take(events.time < replay.round_starts[0]))


@pytest.fixture(scope="module")
def shop_model(shop):
    return train_model(shop, CONFIG).snapshot


def measure_replay_ndcg(replay, snapshot, baselines=()):
    methods = {
        "live": PipelineRecommender(
            lambda _: TrainingResult(snapshot).load_model(), FeedbackConfig()
        ),
        **dict(baselines),
    }
    results = select_half_life(replay.run(methods)) if baselines else replay.run(methods)
    return {
        (name, kind): outcomes.estimate_ndcg(10, "per_case").mean
        for name, by_kind in results.items()
        for kind, outcomes in by_kind.items()
    }


def test_replay_ndcg_is_close_to_the_transition_baseline(replay, shop_model):
    """On generated data, the transition baseline is close to optimal."""
    ndcg = measure_replay_ndcg(replay, shop_model, build_replay_baselines(FeedbackConfig()))
    for kind in ("unseen", "all"):
        assert ndcg["live", kind] > max(0.38, 3 * ndcg["popular", kind])
        assert ndcg["live", kind] > 0.95 * ndcg["own, then following", kind]


def test_scores_are_calibrated_on_later_baskets(replay, shop, shop_model):
    test_queries = replay.queries
    queries, logits = serve_users(shop_model, shop, test_queries.get_histories(), test_queries.time)
    targets, labels = test_queries.get_targets(), np.zeros(logits.shape, bool)
    labels[targets.user, targets.item] = True
    probabilities, labels = expit(logits[queries.is_usable]), labels[queries.is_usable]
    for low, high in pairwise((0, 0.003, 0.03, 0.15, 1)):
        band = (low <= probabilities) & (probabilities < high)
        assert labels[band].mean() == pytest.approx(probabilities[band].mean(), rel=0.3), (
            low,
            high,
        )
    assert probabilities.sum(axis=1).mean() == pytest.approx(1, abs=0.15)
    top = np.sort(probabilities)[:, -10:]
    assert top.max() < 1
    assert (np.diff(top) > 0).mean() > 0.999


def test_long_time_gap_lowers_the_probability_of_a_repeat(shop, shop_model):
    """In this shop a view often leads to a cart at once, and never a month later."""
    viewers = build_events([(user, user, START) for user in range(100)])
    immediately, later = (
        expit(serve_users(shop_model, shop, viewers, START + time_gap)[1]).diagonal().mean()
        for time_gap in (30 * SECOND, 30 * DAY)
    )
    assert immediately > 2 * later


def test_user_vector_is_equal_in_training_and_serving(shop):
    shop = build_dataset(shop.events, 300)  # Content would move the exported directions.
    inputs = build_inputs(shop)
    live_trainer = trainer.LiveTrainer(inputs, Baskets.from_sequences(inputs.sequences))
    network = live_trainer.network
    network.precision = torch.float32
    live_trainer.train(20, np.zeros(len(shop.events), bool))

    long_user = np.flatnonzero(inputs.sequences.lengths > 30)[0]
    events = shop.events.take(inputs.sequences.event[inputs.sequences.user == long_user][:30])
    events = replace(events, user=np.zeros(30, int), user_count=1)
    events.time[11:14] = events.time[10]
    baskets = Baskets.from_sequences(Sequences.from_events(events, 300, FeedbackConfig()))
    sampler = BatchSampler(
        baskets, live_trainer.subsequence_keys, live_trainer.hyperparameters, live_trainer.random
    )
    windows, queries, *_ = vars(
        next(sampler.iterate_batches(10, np.zeros(len(baskets), bool), 0, 1))
    ).values()
    subsequences = network.subsequences.vectors[windows.subsequence[windows.basket]]
    assert subsequences.any()
    assert len(set(windows.weight)) > 1
    in_training = normalize_vectors(
        network.embed_users(network.embed_items(windows.item) + subsequences, windows, queries)
    )

    snapshot = ScorerWeights.build_prior(300).add_to_snapshot(live_trainer.build_snapshot())
    snapshot.encoder["met_pauses"] = np.eye(len(snapshot.encoder["met_pauses"]), dtype="f4")
    for index, at in enumerate(baskets.time[1:].tolist()):
        vector = serve_users(snapshot, shop, events.take(events.time < at), at)[0].vectors[
            0, :WIDTH
        ]
        assert_allclose(normalize_vectors(vector), in_training[index].detach(), atol=1e-3)


def test_ranking_imports_neither_torch_nor_scipy():
    code = (
        "import sys, pgcn.web\n"
        "assert not {'torch', 'scipy.optimize', 'scipy.sparse'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def generate_grocery_dataset(random):
    """Each week, each of 150 users buys the same two items as always, and one of 20 item pairs."""
    rows = [
        (user, item, START + 7 * week * DAY + user * 600 * SECOND)
        for user in range(150)
        for repeat_items in [40 + random.permutation(40)[:2]]
        for week, pair in enumerate(random.integers(20, size=8))
        for item in (*repeat_items, 2 * pair, 2 * pair + 1)
    ]
    return build_dataset(
        build_events(sorted(rows, key=lambda row: row[2]), ["purchase"] * len(rows)), 80
    )


def test_model_is_invariant_to_item_order_within_baskets():
    dataset = generate_grocery_dataset(np.random.default_rng(0))
    order = np.lexsort((np.random.default_rng(1).random(len(dataset.events)), dataset.events.time))
    shuffled = replace(dataset, events=dataset.events.take(order))
    first, second = (train_model(each, QUICK).snapshot for each in (dataset, shuffled))
    assert_array_equal(first.item_vectors, second.item_vectors)
    assert_allclose(
        serve_users(first, dataset, dataset.events)[1],
        serve_users(second, dataset, shuffled.events)[1],
        atol=1e-4,
    )


def test_large_basket_is_completed_with_each_paired_item():
    random = np.random.default_rng(0)
    rows = [
        (user, 2 * pair + half, START + user * 3600 * SECOND)
        for user in range(1500)
        for pair in random.choice(300, 6, replace=False)
        for half in range(2)
    ]
    dataset = build_dataset(build_events(rows), 600)
    ranker = Pipeline(
        build_item_store(
            load_model(train_model(dataset, QUICK).snapshot), dataset, FeedbackConfig()
        )
    )
    basket = RecommendationRequest(basket=[str(2 * pair) for pair in range(10)])
    assert set(ranker.rank(basket, [""], None, START).listed.row) == set(range(1, 20, 2))


def test_seen_items_rank_high_only_if_users_repeat():
    dataset = generate_grocery_dataset(np.random.default_rng(0))
    logits = serve_users(
        train_model(dataset, CONFIG).snapshot, dataset, dataset.events, START + 60 * DAY
    )[1]
    counts = np.zeros(logits.shape)
    np.add.at(counts, (dataset.events.user, dataset.events.item), 1)
    assert (np.sort(np.argsort(-logits)[:, :2]) == np.sort(np.argsort(-counts)[:, :2])).all()
    assert expit(logits[counts == 8]).mean() > 0.7

    dataset = build_dataset(build_two_segments(users=600), 40)
    top = np.argsort(
        -serve_users(train_model(dataset, CONFIG).snapshot, dataset, dataset.events)[1]
    )[:, :10]
    assert not np.isin(
        np.arange(600)[:, None] * 40 + top, dataset.events.user * 40 + dataset.events.item
    ).any()


@pytest.fixture(scope="module")
def compute_category_logits():
    """Items 40 and 41 have a category and no events."""
    item = np.arange(42)
    features = ItemFeatures(item, np.r_[item[:40] // 20, 0, 1], ["lower", "upper"])
    dataset = replace(build_dataset(build_two_segments(), 42), features=features)
    snapshot = train_model(dataset, CONFIG).snapshot
    return lambda events: serve_users(snapshot, dataset, events)[1]


def measure_lower_preference(compute_logits, types, values=(np.nan, np.nan)):
    """Return the mean logit margin of the lower category, after one event in each category."""
    preferences = []
    for item in range(20):
        for times in ((0, 1), (1, 0)):
            events = build_events([(0, item, times[0]), (0, 20 + item, times[1])], types)
            events.value[:] = values
            others = np.delete(compute_logits(events)[0], [item, 20 + item])
            preferences.append(others[:19].mean() - others[19:38].mean())
    return np.mean(preferences)


def test_purchase_has_more_weight_than_view(compute_category_logits):
    neutral = measure_lower_preference(compute_category_logits, ["view", "view"])
    assert measure_lower_preference(compute_category_logits, ["purchase", "view"]) > neutral + 0.5
    assert measure_lower_preference(compute_category_logits, ["view", "purchase"]) < neutral - 0.5


def test_high_value_has_more_weight_than_low_value(compute_category_logits):
    neutral = measure_lower_preference(compute_category_logits, ["view", "view"], (3, 3))
    assert (
        measure_lower_preference(compute_category_logits, ["view", "view"], (5, 1)) > neutral + 0.2
    )
    assert (
        measure_lower_preference(compute_category_logits, ["view", "view"], (1, 5)) < neutral - 0.2
    )


def test_cold_item_is_embedded_near_its_category(compute_category_logits):
    lower_user, upper_user, new_items_user = compute_category_logits(
        build_histories([1, 2], [21, 22], [40])
    )
    assert lower_user[40] > max(lower_user[41], np.mean(lower_user[UPPER]))
    assert upper_user[41] > max(upper_user[40], np.mean(upper_user[LOWER]))
    assert new_items_user[LOWER].mean() > new_items_user[UPPER].mean()


def test_probabilities_do_not_saturate_when_users_have_seen_every_item():
    dataset = build_dataset(build_histories(*[range(5)] * 10), 5)
    probabilities = expit(
        serve_users(train_model(dataset, CONFIG).snapshot, dataset, dataset.events)[1]
    )
    assert ((probabilities > 0) & (probabilities < 1)).all()


def test_training_truncates_crawler_history_and_stays_sparse():
    """As a dense array, these users × items would take 40 GB."""
    users = [(user, item, item) for user in range(1, 200) for item in (0, user)]
    crawler = [(1_000_000, time % 10_000, time) for time in range(100_000)]
    metrics = train_model(
        build_dataset(build_events(users + crawler), 10_000), QUICK
    ).snapshot.metrics
    assert metrics["events"] == len(users) + HISTORY_EVENT_LIMIT


def test_diverged_run_is_rejected(monkeypatch):
    broken = gating_fit.build_calibration_prior(40)._replace(weights=np.full((9, 2), np.nan))
    monkeypatch.setattr(gating_fit, "fit_calibration", lambda *_: broken)
    with pytest.raises(ModelRejected, match="weights are not finite"):
        train_model(build_dataset(build_two_segments(), 40), QUICK)
    monkeypatch.setattr(trainer, "compute_learning_rate_multiplier", lambda *_: np.nan)
    with pytest.raises(ModelRejected, match="loss is not finite"):
        train_model(build_dataset(build_two_segments(), 40), QUICK)


@pytest.fixture(scope="module")
def trending_shop(shop):
    """The later half of the events is on other items than the earlier half."""
    events = shop.events.take(slice(-1500, None))
    is_later = events.time > np.median(events.time)
    return replace(shop, events=replace(events, item=events.item % 150 + 150 * is_later))


@pytest.mark.parametrize("ablation", [None, *get_args(Ablation)])
def test_ablation_disables_exactly_its_component(trending_shop, ablation):
    ablations = frozenset({ablation} - {None})
    inputs = replace(build_inputs(trending_shop), ablations=ablations)
    live_trainer = trainer.LiveTrainer(inputs, inputs.baskets)
    spectral = compute_spectral_embeddings(
        inputs.baskets.basket_items, np.random.default_rng([0, 0])
    )
    has_events = inputs.sequences.count_item_events() > 0
    initial = normalize_vectors(live_trainer.network.vertices.vectors[:300].numpy())
    sampler = BatchSampler(
        inputs.baskets,
        live_trainer.subsequence_keys,
        live_trainer.hyperparameters,
        live_trainer.random,
    )
    batch = next(sampler.iterate_batches(256, np.zeros(len(inputs.baskets), bool), 0, 1))
    encoder = train_model(trending_shop, QUICK, ablations=ablations).snapshot.encoder
    prior = ScorerWeights.build_prior(300)

    is_disabled = {
        "spectral_init": not np.allclose(initial[has_events], spectral[has_events], atol=1e-5),
        "gated_unit": encoder["user_layer.filters"].shape == (len(DECAYS) * WIDTH, WIDTH),
        "later_targets": batch.groups.hard_negative_pairs.size == 0
        and np.count_nonzero(batch.groups.target_weight) == len(batch.queries.last_basket),
        "time_gaps": not (encoder["user_layer.pauses"].any() or encoder["user_layer.gains"].any()),
        "temporal_popularity": batch.negative_lifts is None
        and not batch.groups.target_offset.any(),
        "gating": np.array_equal(encoder["balance"], prior.gating.weights),
    }
    assert is_disabled == {name: name == ablation for name in get_args(Ablation)}


def test_held_out_events_reach_the_final_model_but_not_validation():
    """Each user's last item occurs in no other event."""
    dataset = build_dataset(build_histories(*([user, 100 + user] for user in range(100))), 200)
    snapshot = train_model(dataset, CONFIG).snapshot
    assert snapshot.metrics["held_out"] > 0
    assert snapshot.metrics["hr@10"] == 0
    score = serve_users(snapshot, dataset, build_histories(*([user] for user in range(100))))[1]
    assert (score[:, 100:].argmax(axis=1) == np.arange(100)).all()


def test_validation_holds_out_newest_events_or_last_baskets(shop):
    split = split_newest(shop)
    assert split.training_sequences.time.max() < shop.events.time[split.is_held_out].min()
    assert split.is_held_out.mean() == pytest.approx(0.1, abs=0.01)

    dataset = build_dataset(
        build_events([(user, item, item // 3) for user in range(10) for item in range(6)]), 6
    )
    split = split_newest(dataset)
    assert dataset.events.item[split.is_held_out].tolist() == [3, 4, 5] * 2
    assert split.queries.get_targets().item.tolist() == [3, 4, 5] * 2
    assert split.queries.get_histories().item.max() == 2


def test_validation_covers_many_users_despite_a_crawler_or_coarse_dates(shop):
    crawler = build_events([(1500, n % 300, shop.events.time.max() + n) for n in range(4000)])
    crawled = replace(shop, events=concatenate_events(shop.events, crawler))
    assert np.mean(split_newest(crawled).queries.user == 1500) < 0.15
    days = shop.events.time // (30 * DAY) * DAY + START
    by_day = split_newest(replace(shop, events=replace(shop.events, time=days)))
    assert len(set(by_day.queries.user)) > 100


def test_scores_are_calibrated_when_each_user_has_one_basket():
    dataset = generate_grocery_dataset(np.random.default_rng(0))
    guests = replace(dataset.events, user=np.arange(len(dataset.events)) // 4, user_count=1200)
    dataset = replace(dataset, events=guests)
    logits = serve_users(
        train_model(dataset, CONFIG).snapshot,
        dataset,
        build_histories(*([2 * pair] for pair in range(20))),
    )[1]
    assert (logits.argmax(axis=1) == 2 * np.arange(20) + 1).all()
    assert 1.5 < expit(logits).sum(axis=1).mean() < 4  # A basket has three more lines.


def test_model_significantly_worse_than_popularity_is_rejected(shop, shop_model):
    encoder = shop_model.encoder | {"balance": gating_fit.build_gating_prior().weights}
    corrupted = replace(shop_model, item_vectors=-shop_model.item_vectors, encoder=encoder)
    corrupted.item_vectors[:, :WIDTH] = np.roll(shop_model.item_vectors[:, :WIDTH], 1, axis=1)
    event_counts = np.bincount(shop.events.item, minlength=len(shop.items))
    corrupted.item_vectors[:, WIDTH] = -100 * np.log1p(event_counts)
    with pytest.raises(ModelRejected, match="below popularity"):
        validate_model(TrainingResult(corrupted).load_model(), split_newest(shop))


@pytest.mark.parametrize("users", [20, 200, 1000])
def test_model_equal_to_popularity_is_accepted(users):
    """Popularity is all there is to learn here, so no model can beat it."""
    random = np.random.default_rng(users)
    events = build_histories(*(random.zipf(1.3, 4) % 100 for _ in range(users)))
    assert train_model(build_dataset(events, 100), CONFIG).snapshot.metrics["check"]["steps"] > 0


@pytest.fixture
def warm(monkeypatch, shop, shop_model):
    monkeypatch.setattr(warm_start, "MIN_EVENTS", 0)
    return WarmStart(shop_model, len(shop.events))


def test_warm_run_remaps_item_rows_and_learns_new_items(replay, shop, shop_model, warm):
    now = shop.events.time.max() + 1
    new = build_events(
        [
            (1500 + user, item, now + 2 * user + n)
            for user in range(40)
            for n, item in enumerate((7, 300))
        ]
    )

    def reverse_item_rows(events):
        items = Vocabulary.from_ids(["new", *reversed(shop.items.get_ids())])
        features = replace(shop.features, item=300 - shop.features.item)
        return Dataset(replace(events, item=300 - events.item), items, features)

    dataset = reverse_item_rows(concatenate_events(shop.events, new))
    snapshot = train_model(dataset, CONFIG, warm).snapshot

    metrics, earlier = snapshot.metrics, shop_model.metrics
    assert metrics["warm"]
    assert metrics["curve"][-1]["step"] < earlier["curve"][-1]["step"] / 5
    assert 0 < metrics["check"]["steps"] <= 40
    assert metrics["pooled"]["steps"] == metrics["check"]["steps"] + earlier["pooled"]["steps"]
    moved = replace(
        Replay.from_dataset(reverse_item_rows(replay.dataset.events), FeedbackConfig()),
        round_starts=replay.round_starts,
    )
    before, after = measure_replay_ndcg(replay, shop_model), measure_replay_ndcg(moved, snapshot)
    assert after["live", "unseen"] > 0.98 * before["live", "unseen"]
    assert (
        0
        in np.argsort(
            -serve_users(snapshot, dataset, build_events([(0, 300 - 7, now)]), now)[1][0]
        )[:10]
    )


def test_changed_config_or_dataset_prevents_a_warm_start(shop, warm):
    inputs = build_inputs(shop)
    assert warm_start.can_resume(warm, replace(inputs, config=build_config(device="cpu")))
    assert not warm_start.can_resume(
        warm, replace(inputs, config=build_config(event_weights={"cart": 3}))
    )
    assert not warm_start.can_resume(replace(warm, known_event_count=100), inputs)
    assert not warm_start.can_resume(warm, build_inputs(build_dataset(shop.events, 300)))
    by_day = replace(shop.events, time=shop.events.time // DAY * DAY)
    assert not warm_start.can_resume(warm, build_inputs(replace(shop, events=by_day)))


@pytest.mark.parametrize(
    ("items", "events", "expected"), [(500, 2000, True), (500, 60_000, True), (5000, 60_000, False)]
)
def test_gated_unit_is_disabled_only_for_large_sparse_datasets(items, events, expected):
    inputs = build_inputs(generate_shop(events // 10, items, events))
    assert LiveHyperparameters.from_baskets(inputs.baskets, CONFIG).use_gated_unit == expected
