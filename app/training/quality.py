"""A run's validation metrics for display, each with its case count."""

from typing import Any, NamedTuple

# With fewer cases, neither the mean nor its interval is reliable.
MIN_CASE_COUNT = 30
GROUPS = {"new": "New to the user", "all": "All items", "first_visit": "First visits"}
RANKERS = {"model": "Model", "popular": "Popularity", "own": "Own items"}


class MetricEstimate(NamedTuple):
    ranker: str
    mean: float
    margin: float | None  # half of a 95% interval

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.margin is None else f" ±{self.margin:.3f}")


class BaselineComparison(NamedTuple):
    """NDCG@10 of the model and of its baselines, on the same cases."""

    cases: int
    estimates: list[MetricEstimate]  # the model's first

    @property
    def has_enough_cases(self) -> bool:
        return self.cases >= MIN_CASE_COUNT


class ModelQuality(NamedTuple):
    """A run's comparisons, keyed by each of the `GROUPS` that had cases."""

    single_run: dict[str, BaselineComparison]
    pooled: dict[str, BaselineComparison]  # including the runs that it was warm-started from
    last_events: BaselineComparison | None  # the only metric of release 0.1.0

    def format_summary(self) -> tuple[str, str, str]:
        """Return the model's NDCG, popularity's NDCG and the case count, or three empty strings.

        A warm run has few cases of its own, so the pooled comparison is used.
        """
        if not (comparison := self.pooled.get("new") or self.pooled.get("all") or self.last_events):
            return "", "", ""
        return str(comparison.estimates[0]), str(comparison.estimates[1]), f"{comparison.cases:,}"


def parse_quality(metrics: dict[str, Any] | None) -> ModelQuality:
    """Parse the stored `metrics` of a run from any release."""
    metrics = metrics or {}
    if "check" in metrics:
        single_run = _parse_comparisons(metrics["check"])
        return ModelQuality(
            single_run, single_run | _parse_comparisons(metrics.get("pooled")), None
        )
    if not metrics.get("held_out"):
        return ModelQuality({}, {}, None)
    estimates = [
        MetricEstimate(RANKERS["model"], metrics["ndcg@10"], None),
        MetricEstimate(RANKERS["popular"], metrics["popular_ndcg@10"], None),
    ]
    return ModelQuality({}, {}, BaselineComparison(metrics["held_out"], estimates))


def _parse_comparisons(validation: dict[str, Any] | None) -> dict[str, BaselineComparison]:
    return {
        group: BaselineComparison(
            group_metrics["cases"],
            [
                MetricEstimate(name, group_metrics[key]["mean"], group_metrics[key]["margin"])
                for key, name in RANKERS.items()
                if group_metrics.get(key)
            ],
        )
        for group in GROUPS
        if (group_metrics := (validation or {}).get(group)) and group_metrics["cases"]
    }
