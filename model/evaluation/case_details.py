"""The user, time and targets of each test case, for a report's per-case rows."""

from typing import NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Ints, Mask, pack_pairs, unpack_pairs
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.splits import Cases, mask_seen_items


class CaseDetails(NamedTuple):
    """The cases of the group `all`. Those with an unseen target form the group `unseen`."""

    user: Ints  # (case_count,)
    time: Ints
    history_length: Ints  # in events
    target_case: Ints  # (target_count,), ascending
    target_item: Ints
    is_target_seen: Mask

    @classmethod
    def from_queries(cls, queries: TestQueries) -> Self:
        """Describe a replay, in which a case has the distinct items of a basket as its targets."""
        targets, user = queries.get_targets(), queries.user
        case, item = unpack_pairs(np.unique(pack_pairs(targets.user, targets.item)))
        is_seen = mask_seen_items(queries.timeline.events, user[case], item, queries.end[case])
        return cls(user, queries.time, queries.end - queries.start, case, item, is_seen)

    @classmethod
    def from_cases(cls, cases: Cases) -> Self:
        """Describe a static split, in which a case has one target."""
        time, history_length = cases.events.time[cases.target], cases.end - cases.start
        return cls(
            cases.user, time, history_length, np.arange(len(cases)), cases.item, cases.is_repeat()
        )
