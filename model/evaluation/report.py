"""The metrics of a model and of its baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pgcn.model.evaluation.case_details import CaseDetails
from pgcn.model.evaluation.metrics import HEADLINE_K, Averaging, Metrics, Outcomes, compute_metrics
from pgcn.model.evaluation.splits import SplitName

DEFAULT_KS = (5, 10, 20)

Group = Literal["unseen", "all", "repeat", "new"]
"""`unseen` excludes seen items from the lists. `all` allows them, and divides into the cases whose
target is in the history (`repeat`) and the others (`new`).
"""

MetricsByMethod = dict[str, dict[Group, Metrics]]
"""The model comes first. A group with no case is omitted."""


@dataclass(frozen=True)
class EvaluationOutcomes:
    """The outcomes of every method on the same cases, in the same order."""

    cases: CaseDetails
    methods: dict[str, dict[Group, Outcomes]]  # The model comes first.
    averaging: Averaging

    def summarize_methods(self, ks: Sequence[int], item_count: int) -> MetricsByMethod:
        """Compute each method's metrics, and each baseline's differences from the model."""
        model = next(iter(self.methods.values()))
        return {
            name: {
                group: compute_metrics(
                    outcomes,
                    ks,
                    item_count,
                    self.averaging,
                    None if groups is model else model[group],
                )
                for group, outcomes in groups.items()
                if outcomes.case_count
            }
            for name, groups in self.methods.items()
        }


@dataclass(frozen=True)
class EvaluationReport:
    recipe: str
    split: SplitName | Literal["test"]
    negatives: int | None
    headline_group: Group
    methods: MetricsByMethod
    outcomes: EvaluationOutcomes

    @property
    def headline(self) -> Metrics:
        return self.methods[self.recipe][self.headline_group]

    def as_json(self) -> dict[str, Any]:
        """Return the report under the keys that docs/evaluation.md lists."""
        groups = self.methods[self.recipe]
        ndcg = {group: metrics.ndcg[HEADLINE_K].mean for group, metrics in groups.items()}
        return {
            "split": self.split,
            "negatives": self.negatives,
            "recipe": self.recipe,
            "group": self.headline_group,
            "new": ndcg.get("unseen"),
            "all": ndcg.get("all"),
            **self.headline.as_json(),
            "methods": {
                method: {group: metrics.as_json() for group, metrics in by_group.items()}
                for method, by_group in self.methods.items()
            },
        }
