"""The evaluator: HR@K, NDCG@K and coverage of recommendation lists, for every kind of split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask, is_in_sorted, pack_pairs, unpack_pairs
from pgcn.model.data.vocabulary import UNKNOWN

Averaging = Literal["per_user", "per_case"]
"""Whether each user or each case has equal weight in a mean."""

HEADLINE_K = 10
_Z_95 = 1.96


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% confidence interval."""

    mean: float
    margin: float  # half the width of the interval


def estimate_mean(values: Floats, user: Ints, averaging: Averaging) -> Estimate:
    """Average a value over cases. The interval treats users, not cases, as independent.

    Args:
        values: Shape (case_count,), with at least one case and a range of about 1.
        user: The user of each case.
        averaging: `"per_user"` averages each user's cases first. `"per_case"` does not.

    Returns:
        The estimate. Its margin is 1 if all cases have the same user.
    """
    _, user_index, case_counts = np.unique(user, return_inverse=True, return_counts=True)
    user_count = len(case_counts)
    if user_count == 1:
        return Estimate(float(values.mean()), 1.0)
    if averaging == "per_user":
        user_means = np.bincount(user_index, values) / case_counts
        margin = _Z_95 * user_means.std(ddof=1) / np.sqrt(user_count)
        return Estimate(float(user_means.mean()), float(margin))
    mean = float(values.mean())
    squared_error = (
        (np.bincount(user_index, values - mean) ** 2).sum() * user_count / (user_count - 1)
    )
    # Adding 1 keeps the margin above zero when a few cases all have the same value.
    return Estimate(mean, float(_Z_95 * np.sqrt(squared_error + 1) / len(values)))


class Outcomes(NamedTuple):
    """The hits in the list of each case. A case has at least one target item."""

    user: Ints  # (case_count,)
    top_items: Ints  # (case_count, list_length), for coverage; padded with UNKNOWN
    hits: Mask  # (case_count, k): whether the item at each rank is a target
    target_count: Ints  # (case_count,)

    @classmethod
    def from_lists(cls, user: Ints, lists: Ints, targets: Ints) -> Self:
        """Compare lists with their targets, and drop those that have no target.

        Args:
            user: The user of each list.
            lists: Shape (list_count, k): item rows, best first, padded with UNKNOWN.
            targets: `pack_pairs(list_index, item)` of each target, sorted and distinct.
        """
        pairs = pack_pairs(np.arange(len(user))[:, None], lists)
        hits = is_in_sorted(targets, pairs) & (lists != UNKNOWN)
        target_count = np.bincount(unpack_pairs(targets)[0], minlength=len(user))
        return cls(user, lists, hits, target_count).take(target_count > 0)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the cases of `parts`, in order."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def case_count(self) -> int:
        return len(self.user)

    def take(self, selection: Mask) -> Self:
        """Return the selected cases."""
        return type(self)(*map(itemgetter(selection), self))

    def compute_ndcg(self, k: int) -> Floats:
        """Return NDCG@`k` of each case."""
        discounts = 1 / np.log2(np.arange(k) + 2)
        ideal_dcg = discounts.cumsum()[self.target_count.clip(max=k) - 1]
        ndcg: Floats = self.hits[:, :k] @ discounts / ideal_dcg
        return ndcg

    def compute_hit_rate(self, k: int) -> Floats:
        """Return HR@`k` of each case: 1 if a target is among its first `k` items, else 0."""
        return np.asarray(self.hits[:, :k].any(axis=1), float)

    def estimate_ndcg(self, k: int, averaging: Averaging) -> Estimate:
        """Return the mean NDCG@`k`."""
        return estimate_mean(self.compute_ndcg(k), self.user, averaging)

    def estimate_hit_rate(self, k: int, averaging: Averaging) -> Estimate:
        """Return the mean HR@`k`."""
        return estimate_mean(self.compute_hit_rate(k), self.user, averaging)


CASE_METRICS: dict[str, Callable[[Outcomes, int], Floats]] = {
    "hr": Outcomes.compute_hit_rate,
    "ndcg": Outcomes.compute_ndcg,
}
"""By the metric's name in reports."""


def estimate_differences(
    model: Outcomes, baseline: Outcomes, ks: Sequence[int], averaging: Averaging
) -> dict[str, Estimate]:
    """Estimate `model` minus `baseline`, paired by case, under keys such as `"ndcg@10"`."""
    return {
        f"{name}@{k}": estimate_mean(
            compute_metric(model, k) - compute_metric(baseline, k), model.user, averaging
        )
        for name, compute_metric in CASE_METRICS.items()
        for k in ks
    }


@dataclass(frozen=True)
class Metrics:
    """The metrics of one method on one group of cases."""

    user_count: int
    case_count: int
    hit_rate: dict[int, Estimate]  # by K
    ndcg: dict[int, Estimate]
    coverage: float | None  # of the top HEADLINE_K; None with sampled negatives
    differences: dict[str, Estimate]  # from `estimate_differences`; empty for the model itself

    def as_json(self) -> dict[str, Any]:
        """Return the metrics under the keys that docs/evaluation.md lists."""
        fields = {"users": self.user_count, "cases": self.case_count, "coverage": self.coverage}
        for name, estimates in (("hr", self.hit_rate), ("ndcg", self.ndcg)):
            for k, estimate in estimates.items():
                fields |= {f"{name}@{k}": estimate.mean, f"{name}@{k}_margin": estimate.margin}
        for name, difference in self.differences.items():
            fields[f"{name}_difference"] = difference.mean
            fields[f"{name}_difference_margin"] = difference.margin
        return fields


def compute_metrics(
    outcomes: Outcomes,
    ks: Sequence[int],
    item_count: int,
    averaging: Averaging,
    model: Outcomes | None = None,
) -> Metrics:
    """Compute HR@K and NDCG@K for each of `ks`, and the coverage of `item_count` items.

    For a baseline, `model` has the model's outcomes on the same cases, for paired differences.
    """
    top_items = outcomes.top_items[:, :HEADLINE_K]
    covered_count = len(np.unique(top_items[top_items != UNKNOWN]))
    return Metrics(
        user_count=len(np.unique(outcomes.user)),
        case_count=outcomes.case_count,
        hit_rate={k: outcomes.estimate_hit_rate(k, averaging) for k in ks},
        ndcg={k: outcomes.estimate_ndcg(k, averaging) for k in ks},
        coverage=covered_count / item_count if top_items.size else None,
        differences={} if model is None else estimate_differences(model, outcomes, ks, averaging),
    )
