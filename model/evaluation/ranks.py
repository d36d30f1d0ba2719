"""The rank of each held-out item among all items, or among sampled negatives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.evaluation.metrics import Outcomes
from pgcn.model.evaluation.splits import Cases

CaseScorer = Callable[[Cases], Floats]
"""Returns scores of shape (case_count, item_count), which callers do not modify."""

MAX_SCORES_PER_BATCH = 1 << 21
_LAST_RANK = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Ranks:
    """The rank of each case's target item."""

    user: Ints
    rank: Ints  # how many other candidates scored at least as high
    is_repeat: Mask  # whether the target is in the history
    top_items: Ints  # (case_count, list_length): the best candidates, padded with UNKNOWN

    @classmethod
    def from_lists(cls, cases: Cases, lists: Ints, *, repeats: bool, list_length: int) -> Self:
        """Find each case's target in its row of `lists`. A target that is absent ranks last.

        `repeats` and `list_length` are as for `rank_cases`.
        """
        hits = lists == cases.item[:, None]
        rank = np.where(hits.any(axis=1), hits.argmax(axis=1), _LAST_RANK)
        ranks = cls(cases.user, rank, cases.is_repeat(), lists[:, :list_length])
        return ranks if repeats else ranks.take(~ranks.is_repeat)

    def __len__(self) -> int:
        return len(self.rank)

    def take(self, selection: Mask) -> Self:
        """Return the selected cases."""
        return replace(self, **{name: array[selection] for name, array in vars(self).items()})

    def to_outcomes(self, k: int) -> Outcomes:
        """Return the evaluator's input, for metrics with a cutoff of at most `k`."""
        hits = self.rank[:, None] == np.arange(k)
        return Outcomes(self.user, self.top_items, hits, np.ones_like(self.rank))


def rank_cases(
    cases: Cases,
    scorer: CaseScorer,
    item_count: int,
    *,
    repeats: bool = False,
    negatives: int | None = None,
    list_length: int = 0,
) -> Ranks:
    """Rank each case's target by the scores of `scorer`. Ties and NaN count against the target.

    Args:
        cases: The held-out events.
        scorer: Called on batches of `cases`.
        item_count: The number of items in the catalog.
        repeats: Whether seen items are candidates. If not, cases with a seen target are dropped.
        negatives: Rank among this many sampled unseen items, the same for every scorer.
        list_length: How many of the best candidates to keep, unsorted, in `top_items`.
    """
    negative_items = sample_negatives(cases, item_count, negatives) if negatives else None
    ranks = Ranks(
        user=cases.user,
        rank=np.zeros(len(cases), np.int64),
        is_repeat=cases.is_repeat(),
        top_items=np.full((len(cases), min(list_length, item_count)), UNKNOWN),
    )
    for rows in _iterate_batches(len(cases), item_count):
        batch = cases.take(rows)
        targets = np.arange(len(batch)), batch.item
        if negative_items is not None:
            is_candidate = np.zeros((len(batch), item_count + 1), bool)  # UNKNOWN is the last.
            np.put_along_axis(is_candidate, negative_items[rows], True, axis=1)
            is_candidate = is_candidate[:, :-1]
        else:
            is_candidate = _mask_unseen(batch, item_count) | repeats
        is_candidate[targets] = True

        scores = scorer(batch)
        is_not_lower = is_candidate & ~(scores < scores[targets][:, None])
        ranks.rank[rows] = is_not_lower.sum(axis=1, dtype=np.int32) - 1
        if list_length:
            ranks.top_items[rows] = _select_top_k(scores, is_candidate, list_length)
    return ranks if repeats else ranks.take(~ranks.is_repeat)


def sample_negatives(cases: Cases, item_count: int, count: int) -> Ints:
    """Sample `count` unseen items other than the target for each case, padded with UNKNOWN."""
    random = np.random.default_rng(0)
    negatives = np.full((len(cases), min(count, item_count)), UNKNOWN)
    for rows in _iterate_batches(len(cases), item_count):
        batch = cases.take(rows)
        is_candidate = _mask_unseen(batch, item_count)
        is_candidate[np.arange(len(batch)), batch.item] = False
        random_scores = random.random(is_candidate.shape, np.float32)
        negatives[rows] = _select_top_k(random_scores, is_candidate, count)
    return negatives


def _iterate_batches(case_count: int, item_count: int) -> Iterator[slice]:
    batch_size = max(1, MAX_SCORES_PER_BATCH // max(1, item_count))
    return (slice(start, start + batch_size) for start in range(0, case_count, batch_size))


def _select_top_k(scores: Floats, is_candidate: Mask, k: int) -> Ints:
    k = min(k, scores.shape[1])
    top_items = np.where(is_candidate, -scores, np.inf).argpartition(k - 1, axis=1)[:, :k]
    return np.where(np.take_along_axis(is_candidate, top_items, axis=1), top_items, UNKNOWN)


def _mask_unseen(cases: Cases, item_count: int) -> Mask:
    history = cases.get_histories()
    is_unseen = np.ones((len(cases), item_count), bool)
    is_unseen[history.user, history.item] = False
    return is_unseen
