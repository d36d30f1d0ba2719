"""The linear scorer: its fit, and that training and serving compute one logit."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.features.schema import (
    CANDIDATE_WIDTH,
    CONTEXT_WIDTH,
    Affinity,
    Context,
    Dislike,
    Pair,
    Popularity,
    get_column,
    get_columns,
)
from pgcn.model.ranking.data_source import HistoryEvent
from pgcn.model.ranking.memory_source import build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import build_config, load_model
from pgcn.model.recipes.live.examples import compute_candidate_features
from pgcn.model.recipes.live.gating import MIN_CALIBRATION, MIN_GATES
from pgcn.model.recipes.live.gating_fit import RankingExamples, build_gating_prior, fit_gating
from pgcn.model.training.run import train_model
from tests.model.synthetic_catalogs import DictDataSource


def test_fit_recovers_planted_weights_and_keeps_the_prior_without_evidence():
    random, prior = np.random.default_rng(0), build_gating_prior()
    context = np.zeros((3000, CONTEXT_WIDTH), np.float32)
    context[:, [Context.INTERCEPT, Context.HAS_HISTORY]] = 1
    context[:, Context.TIME_GAP] = random.normal(size=3000)
    features = random.normal(size=(3000, 20, CANDIDATE_WIDTH)).astype(np.float32)
    planted = prior.weights.copy()
    planted[Context.TIME_GAP, get_column(Affinity.NETWORK)] = -0.4
    planted[Context.INTERCEPT, get_column(Popularity.SHARE_1_HOUR)] = 0.5
    ones = np.ones((3000, 20), np.float32)
    examples = RankingExamples(context, features, ones, None)
    chosen = (examples.compute_logits(planted, MIN_GATES) + random.gumbel(size=ones.shape)).argmax(
        1
    )
    examples = examples._replace(labels=np.eye(20, dtype=np.float32)[chosen])

    assert_allclose(context @ fit_gating(examples, prior).weights, context @ planted, atol=0.3)
    folded = slice(get_columns(Pair).start)
    weights = fit_gating(examples.take(slice(1)), prior).weights
    assert_allclose(weights[:, folded], prior.weights[:, folded], atol=0.1)


@pytest.mark.parametrize(
    ("planted", "expected"), [((0.5, 2), (0.5, 2)), ((-2, 1), (0, 1)), ((-1, -1), (0, 0))]
)
def test_each_dislike_penalty_is_learned_and_never_becomes_a_reward(planted, expected):
    random, prior, columns = np.random.default_rng(0), build_gating_prior(), get_columns(Dislike)
    context = np.zeros((2000, CONTEXT_WIDTH), np.float32)
    context[:, [Context.INTERCEPT, Context.HAS_HISTORY]] = 1
    context[:, Context.TIME_GAP] = random.normal(size=2000)
    features = np.zeros((2000, 20, CANDIDATE_WIDTH), np.float32)
    features[..., columns] = random.normal(scale=0.3, size=(2000, 20, len(Dislike)))
    chosen = (features[..., columns] @ planted + random.gumbel(size=(2000, 20))).argmax(axis=1)
    labels = np.eye(20, dtype=np.float32)[chosen]

    examples = RankingExamples(context, features, np.ones_like(labels), labels)
    gates = context @ fit_gating(examples, prior).weights[:, columns]
    assert_allclose(gates, np.broadcast_to(expected, gates.shape), atol=0.25)
    assert gates.min() > -1e-4


def test_first_visit_never_prefers_items_for_being_unpopular_or_new():
    random, columns = np.random.default_rng(0), get_columns(Popularity)
    context = np.zeros((500, CONTEXT_WIDTH), np.float32)
    context[:, Context.INTERCEPT] = 1
    features = np.zeros((500, 20, CANDIDATE_WIDTH), np.float32)
    features[..., columns] = random.normal(size=(500, 20, len(Popularity)))
    planted = np.full(len(Popularity), -1.0)
    planted[Popularity.SHARE_1_DAY] = 2
    chosen = (features[..., columns] @ planted + random.gumbel(size=(500, 20))).argmax(axis=1)
    labels = np.eye(20, dtype=np.float32)[chosen]

    examples = RankingExamples(context, features, np.ones_like(labels), labels)
    weights = fit_gating(examples, build_gating_prior()).weights[Context.INTERCEPT, columns]
    assert weights[Popularity.SHARE_1_DAY] > 0.3
    others = np.delete(weights[: Popularity.DORMANCY], Popularity.SHARE_1_DAY)
    assert_allclose(others, 0, atol=1e-4)


@pytest.fixture(scope="module")
def dataset():
    return generate_shop(200, 80, 3000)


@pytest.fixture(scope="module")
def snapshot(dataset):
    return train_model(dataset, build_config(epochs=1)).snapshot


def build_user(dataset, *types):
    now = int(dataset.events.time.max())
    events = [
        HistoryEvent(dataset.items.get_id(row), name, now - row) for row, name in enumerate(types)
    ]
    return DictDataSource(ann=events), now


@pytest.mark.parametrize("stored_basket", [False, True])
@pytest.mark.parametrize("network_weight", [1, -5])
def test_training_logits_equal_served_logits(dataset, snapshot, stored_basket, network_weight):
    weights = snapshot.encoder["balance"].copy()
    weights[[Context.HAS_HISTORY, Context.IS_BASKET], get_column(Affinity.NETWORK)] = network_weight
    snapshot = replace(snapshot, encoder=snapshot.encoder | {"balance": weights})
    pipeline = Pipeline(build_item_store(load_model(snapshot), dataset, FeedbackConfig()))
    source, now = build_user(dataset, "purchase", "dislike", "view", "rating")
    source["ann"][-1] = source["ann"][-1]._replace(value=1)
    request = RecommendationRequest(k=80, exclude_seen=False, stored_basket=stored_basket)
    pages = pipeline.rank(request, ["ann"], source, now)

    queries, rows = pages.queries, pages.listed.row[None]
    features = compute_candidate_features(queries, rows, queries.items.popularity[rows])
    examples = RankingExamples(queries.encoding.context_features, features, None, None)
    logits = examples.compute_logits(weights, MIN_GATES)
    examples = examples._replace(candidate_features=np.stack((logits, np.ones_like(logits)), -1))
    calibrated = examples.compute_logits(snapshot.encoder["calibration"], MIN_CALIBRATION)
    assert features[..., get_columns(Dislike)].any(axis=1).all()
    assert_allclose(calibrated[0], pages.listed.logit, atol=1e-4)


def test_explanation_is_the_served_logit_lost_including_the_repeat_term(dataset, snapshot):
    pipeline = Pipeline(build_item_store(load_model(snapshot), dataset, FeedbackConfig()))
    source, now = build_user(dataset, "view", "view")
    own = source["ann"][1]
    source["ann"] += [own._replace(time=own.time - n) for n in range(1, 40)]
    request = RecommendationRequest(user_id="ann", candidates=[own.item_id], exclude_seen=False)
    [explained] = pipeline.recommend([request._replace(explain=True)], source, now)[0]["items"]
    [with_item, without_item] = (
        pipeline.rank(request, ["ann"], DictDataSource(ann=events), now).listed.logit[0]
        for events in (source["ann"], source["ann"][:1])
    )
    expected = pytest.approx(with_item - without_item, abs=1e-3)
    assert explained["because"][0] == {"item_id": own.item_id, "weight": expected}
