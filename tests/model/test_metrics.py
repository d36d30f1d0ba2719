import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcn.model.evaluation.metrics import compute_metrics, estimate_differences, estimate_mean
from pgcn.model.evaluation.ranks import Ranks, rank_cases
from pgcn.model.evaluation.splits import leave_last_out
from tests.model.small_datasets import ITEMS, USERS, build_events, build_histories, event_rows


def build_last_cases(events):
    return leave_last_out(events).cases


def build_fixed_scorer(scores):
    return lambda cases: np.tile(np.asarray(scores, np.float32), (len(cases), 1))


@given(rows=event_rows, repeats=st.booleans(), seed=st.integers(0, 99))
def test_ranks_match_a_reference_count(rows, repeats, seed):
    scores = np.random.default_rng(seed).integers(0, 4, (USERS, ITEMS)).astype(np.float32)
    cases = build_last_cases(build_events(rows))
    history, expected = cases.get_histories(), []
    for case, (user, item) in enumerate(zip(cases.user, cases.item, strict=True)):
        removed = set() if repeats else set(history.item[history.user == case])
        if item not in removed:
            others = set(range(ITEMS)) - removed - {item}
            expected.append(sum(scores[user, other] >= scores[user, item] for other in others))
    ranks = rank_cases(cases, lambda batch: scores[batch.user], ITEMS, repeats=repeats)
    assert ranks.rank.tolist() == expected


@pytest.mark.parametrize("score", [0.0, np.nan, -np.inf])
@pytest.mark.parametrize("negatives", [None, 20])
def test_constant_scorer_has_no_hits(score, negatives):
    ranks = rank_cases(
        build_last_cases(build_histories([5, 6, 0])),
        build_fixed_scorer([score] * 50),
        50,
        negatives=negatives,
    )
    assert ranks.to_outcomes(10).estimate_hit_rate(10, "per_user").mean == 0


def test_negatives_are_distinct_unseen_and_padded():
    cases = build_last_cases(build_histories([0, 1, 2], [0, 1, 0], range(28)))
    ranks = rank_cases(
        cases, build_fixed_scorer(np.zeros(30)), 30, repeats=True, negatives=9, list_length=30
    )
    assert ranks.rank.tolist() == [9, 9, 2]
    assert ranks.is_repeat.tolist() == [False, True, False]
    assert not {0, 1} & set(ranks.top_items[0])
    assert set(ranks.top_items[2]) == {-1, 27, 28, 29}


def test_scorer_is_called_in_bounded_batches(monkeypatch):
    monkeypatch.setattr("pgcn.model.evaluation.ranks.MAX_SCORES_PER_BATCH", 30)
    sizes = []

    def scorer(cases):
        sizes.append(len(cases))
        return build_fixed_scorer(-np.arange(10))(cases)

    ranks = rank_cases(
        build_last_cases(build_histories(*([0, 1, last] for last in range(2, 10)))), scorer, 10
    )
    assert sizes == [3, 3, 2]
    assert ranks.rank.tolist() == list(range(8))


def test_averaging_weights_users_or_cases_equally():
    ranks = Ranks(np.array([0, 0, 1]), np.array([0, 10, 2]), np.zeros(3, bool), np.zeros((3, 0)))
    per_user, per_case = (
        compute_metrics(ranks.to_outcomes(10), [10], 20, averaging)
        for averaging in ("per_user", "per_case")
    )
    assert per_user.hit_rate[10].mean == (1 / 2 + 1) / 2
    assert per_user.ndcg[10].mean == (1 / 2 + 1 / np.log2(4)) / 2
    assert per_case.hit_rate[10].mean == 2 / 3
    assert per_case.ndcg[10].mean == (1 + 1 / np.log2(4)) / 3


def test_coverage_counts_the_items_in_any_list():
    cases = build_last_cases(build_histories([0, 1, 9], [7, 8, 9]))
    ranks = rank_cases(cases, build_fixed_scorer(-np.arange(10)), 10, list_length=3)
    assert compute_metrics(ranks.to_outcomes(1), [1], 10, "per_user").coverage == 0.5


@pytest.mark.parametrize("averaging", ["per_user", "per_case"])
def test_confidence_interval_has_95_percent_coverage(averaging):
    """Each user has two equal cases, which must not narrow the interval."""
    samples = (np.random.default_rng(0).random((2000, 400)) < 0.3).astype(float).repeat(2, axis=1)
    estimates = [estimate_mean(sample, np.arange(800) // 2, averaging) for sample in samples]
    is_covered = [abs(estimate.mean - 0.3) <= estimate.margin for estimate in estimates]
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("averaging", ["per_user", "per_case"])
def test_paired_interval_has_95_percent_coverage_and_is_narrower(averaging):
    """The methods agree on most cases: their hit rates are 0.5 and 0.45."""
    user, is_covered = np.arange(800), []
    for seed in range(1000):
        difficulty = np.random.default_rng(seed).random(len(user))
        model, baseline = (
            Ranks(user, difficulty > rate, user < 0, np.zeros((len(user), 0))).to_outcomes(1)
            for rate in (0.5, 0.45)
        )
        difference = estimate_differences(model, baseline, [1], averaging)["hr@1"]
        is_covered.append(abs(difference.mean - 0.05) <= difference.margin)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.02)
    assert difference.margin < model.estimate_hit_rate(1, averaging).margin * 0.6
