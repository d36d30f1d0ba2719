"""The result of `pgcn.evaluate`."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.evaluation.metrics import CASE_METRICS
from pgcn.model.evaluation.replay import LIST_KINDS
from pgcn.model.evaluation.report import EvaluationReport


class Report(dict[str, Any]):
    """The dict that `pgcn evaluate --json` prints. `cases` has a row per case, group and method."""

    cases: pa.Table

    @classmethod
    def from_evaluation(
        cls, source: EvaluationReport, users: Vocabulary, items: Vocabulary
    ) -> Self:
        """Convert `source`, whose user and item rows refer to `users` and `items`."""
        report = cls(source.as_json())
        report.cases = pa.concat_tables(_build_case_tables(source, users, items))
        return report


def _build_case_tables(
    report: EvaluationReport, users: Vocabulary, items: Vocabulary
) -> Iterator[pa.Table]:
    """Yield a table for each group and method. Those of one group share their case columns."""
    details = report.outcomes.cases
    user_ids, item_ids = pa.array(users.get_ids()), pa.array(items.get_ids())
    for group in LIST_KINDS:
        is_target = ~details.is_target_seen | (group == "all")
        cases, target_counts = np.unique(details.target_case[is_target], return_counts=True)
        case_columns = {
            "case": cases.astype(np.int64),
            "user_id": user_ids.take(details.user[cases]),
            "timestamp": pa.array(details.time[cases], pa.timestamp("us", "UTC")),
            "history_length": details.history_length[cases].astype(np.int64),
            "targets": pa.ListArray.from_arrays(
                np.append(0, target_counts.cumsum()), item_ids.take(details.target_item[is_target])
            ),
            "group": pa.repeat(group, len(cases)),
        }
        for method, by_group in report.outcomes.methods.items():
            outcomes = by_group[group]
            method_columns = {
                "method": pa.repeat(method, len(cases)),
                "rank": pa.array(outcomes.hits.argmax(axis=1) + 1, mask=~outcomes.hits.any(axis=1)),
            }
            metric_columns = {
                f"{name}@{k}": compute_metric(outcomes, k)
                for name, compute_metric in CASE_METRICS.items()
                for k in report.headline.ndcg
            }
            yield pa.table(case_columns | method_columns | metric_columns)
