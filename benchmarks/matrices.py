"""Events as the users × items matrices that the peers read."""

import numpy as np
from scipy.sparse import csr_matrix

from pgcn.model.data.dataset import Events


def build_count_matrix(events: Events, item_count: int) -> csr_matrix:
    """Users × items: the number of events."""
    ones = np.ones(len(events), np.float32)
    return csr_matrix((ones, (events.user, events.item)), (events.user_count, item_count))


def build_seen_matrix(events: Events, item_count: int) -> csr_matrix:
    return build_count_matrix(events, item_count).sign()
