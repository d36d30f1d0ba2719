"""The contract that every recipe meets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from pgcn.model.data.snapshot import Snapshot
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.errors import BadSetting, ModelError, NotEnoughData
from pgcn.model.recipes import RECIPES, SETTINGS, build_config
from pgcn.model.recipes.devices import choose_device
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

DATASET = build_dataset(build_two_segments(users=60, items=40), 41)  # nobody has item 40
OTHER_VALUES = {
    "event_weights": {"view": 3},
    "max_rating": 10,
    "seed": 1,
    "epochs": 3,
    "batch_size": 50,
    "learning_rate": 0.02,
    "neighbours": 2,
    "graphs": "R",
    "layers": 1,
    "filter_size": 1,
    "subsequence_length": 3,
    "l2": 0.1,
}


@pytest.fixture(scope="module", params=RECIPES)
def recipe(request):
    return request.param


@pytest.fixture(scope="module")
def trained(recipe):
    # With more epochs, the paper's recipes overfit a dataset of this size.
    return train_model(DATASET, build_config(recipe, epochs=8 if recipe == "live" else 4))


def test_saved_snapshot_serves_the_preferences_of_unknown_users(trained, tmp_path):
    trained.snapshot.save(tmp_path / "model")
    new_users = build_histories([1, 2, 3], [], [UNKNOWN, 40], [25, UNKNOWN, 30])
    queries, logits = serve_users(Snapshot.open(tmp_path / "model"), DATASET, new_users)
    assert queries.is_usable.tolist() == [True, False, False, True]
    assert_array_equal(logits, serve_users(trained.snapshot, DATASET, new_users)[1])
    best = np.argsort(-logits)[:, :10]
    assert (best[0] < 20).sum() >= 9
    assert (best[3] >= 20).sum() >= 9


def test_user_vector_depends_only_on_the_users_recent_history(trained):
    long = [item % 40 for item in range(700)]
    together = serve_users(trained.snapshot, DATASET, build_histories([5, 6], [], long))[0].vectors
    assert_allclose(
        together[0],
        serve_users(trained.snapshot, DATASET, build_histories([5, 6]))[0].vectors[0],
        atol=1e-5,
    )
    assert_allclose(
        together[2],
        serve_users(trained.snapshot, DATASET, build_histories(long[-300:]))[0].vectors[0],
        atol=1e-5,
    )


def test_item_without_events_or_features_is_in_no_top_ten(trained):
    _, logits = serve_users(
        trained.snapshot, DATASET, build_histories(*([item] for item in range(40)))
    )
    assert (logits[:, 40] < np.sort(logits)[:, -10]).all()


def test_snapshot_holds_no_per_user_array(recipe, trained):
    snapshot = trained.snapshot
    parts = snapshot.encoder | snapshot.training | snapshot.neighbours
    assert not [name for name, part in parts.items() if DATASET.events.user_count in part.shape]
    assert (trained.user_vectors is not None) == RECIPES[recipe].encoder.has_user_vectors


def test_validation_metrics_include_both_baselines(trained):
    check = trained.snapshot.metrics["check"]
    assert set(check["new"]) == {"cases", "model", "popular", "own"}
    assert 0 < check["new"]["cases"] <= check["steps"]
    assert check["new"]["model"]["margin"] > 0.1


def test_setting_changes_the_model_or_is_rejected(recipe):
    assert set(OTHER_VALUES) == SETTINGS - {"recipe", "device"}
    is_rating = DATASET.events.item % 8 == 0
    events = replace(
        DATASET.events,
        type=np.where(is_rating, 2, DATASET.events.item % 2),
        value=np.where(is_rating, 4, DATASET.events.value),
        type_names=["view", "purchase", "rating"],
    )
    dataset = replace(DATASET, events=events)

    def train_vectors(**settings):
        return train_model(
            dataset, build_config(recipe, **{"epochs": 1, **settings})
        ).snapshot.item_vectors

    default_vectors = train_vectors()
    assert_array_equal(default_vectors, train_vectors())
    for name, value in OTHER_VALUES.items():
        if name in RECIPES[recipe].config.model_fields:
            assert not np.array_equal(default_vectors, train_vectors(**{name: value})), name
        else:
            with pytest.raises(
                BadSetting, match=f"{name}: is not a setting of the recipe {recipe}"
            ):
                build_config(recipe, **{name: value})


@pytest.mark.parametrize("users", [[], [[0]], [[0, 0, 0]], [[0], [1], [2]]])
def test_dataset_without_transitions_raises_not_enough_data(recipe, users):
    with pytest.raises(NotEnoughData):
        train_model(build_dataset(build_histories(*users), 3), build_config(recipe))


@settings(max_examples=20)
@example(rows=[(0, item, item) for item in range(4)])
@given(
    rows=event_rows.filter(
        lambda rows: len({row[:2] for row in rows}) > len({row[0] for row in rows})
    )
)
def test_tiny_dataset_learns_exactly_the_items_with_events(recipe, rows):
    users, items, _ = map(set, zip(*rows, strict=True))
    for start, interval in ((0, 1), (1_700_000_000 * 10**6, 10**11)):  # without and with dates
        events = build_events([(user, item, start + interval * time) for user, item, time in rows])
        dataset = build_dataset(events, ITEMS)
        snapshot = train_model(dataset, build_config(recipe, epochs=1)).snapshot
        directions = snapshot.item_vectors[:, : snapshot.direction_width]
        assert set(np.flatnonzero(directions.any(axis=1))) == items
        assert (snapshot.metrics["events"], snapshot.metrics["users"]) == (
            len(rows),
            len(users),
        )
        queries, logits = serve_users(snapshot, dataset, events)
        assert set(np.flatnonzero(queries.is_usable)) == users
        assert np.isfinite(logits).all()


def test_users_who_have_seen_every_item_are_learned(recipe):
    """Every user has items 0 to 4 in order, so no unseen item can be sampled as a negative."""
    dataset = build_dataset(build_histories(*[range(5)] * 10), 5)
    result = train_model(dataset, build_config(recipe, epochs=30 if recipe == "live" else 2))
    if recipe == "live":
        prefixes = build_histories(*(range(length) for length in range(1, 5)))
        assert serve_users(result.snapshot, dataset, prefixes)[1].argmax(axis=1).tolist() == [
            1,
            2,
            3,
            4,
        ]
    else:
        is_learned = expit(result.user_vectors @ result.snapshot.item_vectors.T) > 0.9
        # Until the refit, item 4 is a negative for the two users whose last event is held out.
        assert is_learned[:, :4].all()
        assert is_learned[:, 4].sum() >= 8


def test_missing_gpu_error_names_the_device(recipe):
    with pytest.raises(ModelError, match="cuda:99"):
        train_model(DATASET, build_config(recipe, device="cuda:99"))


def test_auto_device_falls_back_to_cpu_when_the_gpu_fails(monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    assert choose_device("auto").type == "cpu"
    assert "no kernel image" in caplog.text
