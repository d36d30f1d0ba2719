"""hᵤ for a user who was absent from training, which the paper leaves open."""

import numpy as np

from pgcn.model.arrays import Floats, Mask, make_readonly
from pgcn.model.data.histories import Histories, select_recent_events
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.features.item_vectors import ItemVectors
from pgcn.model.jit import kernel
from pgcn.model.ranking.encoder import Encoder, EncoderInput, UserEncoding

WINDOW = 100  # events
RIDGE = 1e-3  # relative to the regression's mean eigenvalue


def fit_fold_in_table(sequences: Sequences, users: Floats, items: Floats) -> Floats:
    """Regress hᵤ on the history's mean hᵢ, and return the image of each hᵢ under that linear map.

    Args:
        users: Shape (user_count, width).
        items: Shape (item_count, width), which is also the shape of the result.
    """
    features, starts = append_ones(items), sequences.starts
    histories = Histories(starts, starts[:-1], sequences.item, sequences.time, sequences.weight)
    has_vector = make_readonly(np.ones(len(items), bool))
    means, has_events = _average_rows(histories, has_vector, make_readonly(features))
    means = means[has_events].astype(np.float64)
    gram = means.T @ means
    gram += RIDGE * gram.diagonal().mean() * np.eye(len(gram))
    table: Floats = features @ np.linalg.solve(gram, means.T @ users[has_events]).astype(np.float32)
    return table


class FoldInEncoder(Encoder):
    has_user_vectors = True

    def __init__(self, snapshot: Snapshot) -> None:
        self._table = make_readonly(snapshot.encoder["fold_in"])
        self._has_vector = make_readonly(snapshot.encoder["has_vector"])

    def encode(self, users: EncoderInput, items: ItemVectors) -> UserEncoding:
        means, is_usable = _average_rows(users.histories, self._has_vector, self._table)
        vectors = np.zeros((len(means), items.width), np.float32)
        vectors[:, : means.shape[1] + 1] = append_ones(means)
        return UserEncoding(vectors, is_usable)


def append_ones(vectors: Floats) -> Floats:
    """Append a column of ones."""
    return np.column_stack((vectors, np.ones(len(vectors), np.float32)))


@kernel
def _average_rows(histories: Histories, has_vector: Mask, table: Floats) -> tuple[Floats, Mask]:
    """Return the weighted mean of `table` over each user's last items, and who has any."""
    count = len(histories.recent_starts)
    means, has_events = np.zeros((count, table.shape[1]), np.float32), np.empty(count, np.bool_)
    for user in range(count):
        item, weight = select_recent_events(histories, user, has_vector)
        first = max(0, len(item) - WINDOW)
        total, has_events[user] = weight[first:].sum(), len(item) > 0
        for event in range(first, len(item)):
            for column in range(table.shape[1]):
                means[user, column] += weight[event] / total * table[item[event], column]
    return means, has_events
