import numpy as np
import pytest
from hypothesis import assume, given

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences
from pgcn.model.recipes import build_config
from pgcn.model.recipes.paper.objective import EdgeSampler
from pgcn.model.training.run import train_model
from tests.model.small_datasets import (
    ITEMS,
    build_dataset,
    build_events,
    build_histories,
    build_two_segments,
    event_rows,
    serve_users,
)

RECIPES = ["pgcn-c", "pgcn-a"]
DATASET = build_dataset(build_two_segments(users=60, items=40), 41)  # nobody has item 40
LOWER, UPPER = slice(0, 20), slice(20, 40)


@pytest.fixture(scope="module", params=RECIPES)
def trained(request):
    return train_model(DATASET, build_config(recipe=request.param, epochs=4))


def test_users_score_their_preferred_items_higher(trained):
    scores = trained.user_vectors @ trained.snapshot.item_vectors.T
    prefers_upper = scores[:, UPPER].mean(axis=1) > scores[:, LOWER].mean(axis=1)
    assert prefers_upper.tolist() == [False, True] * 30


def test_item_without_events_ranks_last(trained):
    _, folded_in = serve_users(
        trained.snapshot, DATASET, build_histories(*([item] for item in range(40)))
    )
    scores = np.vstack((trained.user_vectors @ trained.snapshot.item_vectors.T, folded_in))
    assert (scores.argmin(axis=1) == 40).all()


def test_held_out_events_reach_the_final_model():
    """Each user's last item occurs in no other event."""
    events = build_histories(*([user % 5, 5 + user % 3, 8 + user] for user in range(20)))
    trained = train_model(build_dataset(events, 28), build_config(recipe="pgcn-c", epochs=12))
    scores = trained.user_vectors @ trained.snapshot.item_vectors[8:].T
    assert trained.snapshot.metrics["held_out"] > 0
    assert (scores.diagonal() > np.median(scores, axis=1)).all()
    higher_scoring_users = (scores > scores.diagonal()).sum(axis=0)
    assert higher_scoring_users.max() < 4  # four users share each first item


def test_early_stopping_ends_training():
    trained = train_model(DATASET, build_config(recipe="pgcn-c", layers=0, epochs=1000))
    assert trained.snapshot.metrics["epochs"] < 40


@given(rows=event_rows)
def test_epoch_has_every_edge_once_and_only_unseen_negatives(rows):
    assume(rows)
    sampler = EdgeSampler(Sequences.from_events(build_events(rows), ITEMS, FeedbackConfig()))
    seen, positives = {(user, item) for user, item, _ in rows}, []
    for batch in sampler.iterate_epoch(20, np.random.default_rng(0)):
        for user, items, is_valid in zip(batch.user, batch.item, batch.is_valid, strict=True):
            positives.append((user, items[0]))
            assert is_valid[0]
            assert not seen & {(user, item) for item in items[is_valid][1:]}
    assert sorted(positives) == sorted(seen)
