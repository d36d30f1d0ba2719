"""The MLP that turns live paths into a correction of the logits, as a snapshot stores it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import orjson

from pgcn.model.arrays import make_readonly
from pgcn.model.data.snapshot import Arrays, Snapshot, select_by_prefix
from pgcn.model.features.live_paths import PathWeights
from pgcn.model.features.schema import align_weights

Matrix = Any  # a numpy array or a torch tensor
_PREFIX = "correction/"
# The schema's axis that the rows of each weight matrix follow.
_AXES = {
    "candidate": "correction_candidate",
    "query": "correction_query",
    "offset": "correction_query",
}


@dataclass(frozen=True)
class CorrectionModel:
    layers: Arrays  # see `compute_corrections`
    paths: PathWeights
    fields: list[str]  # the context fields that `paths.field_weights` are for
    min_timestamp: int  # The event graph needs no older event.

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self | None:
        """Return None if the store does not use a correction."""
        if not (arrays := select_by_prefix(_PREFIX, snapshot.encoder)):
            return None
        layers = select_by_prefix("layers/", arrays)
        for name, axis in _AXES.items():
            layers[name] = align_weights(layers[name], snapshot.schema, [axis])
        paths = PathWeights(*(make_readonly(arrays[name]) for name in PathWeights._fields))
        return cls(layers, paths, **orjson.loads(arrays["details"].tobytes()))

    def add_to_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with this model among its encoder's arrays."""
        details = orjson.dumps({"fields": self.fields, "min_timestamp": self.min_timestamp})
        arrays = {
            **{f"layers/{name}": weights for name, weights in self.layers.items()},
            **self.paths._asdict(),
            "details": np.frombuffer(details, np.uint8),
        }
        prefixed = {_PREFIX + name: array for name, array in arrays.items()}
        return replace(snapshot, encoder=snapshot.encoder | prefixed)


def compute_corrections(
    candidate_features: Matrix, query_features: Matrix, layers: Mapping[str, Matrix]
) -> tuple[Matrix, Matrix]:
    """Run the MLP: torch does so in training, and numpy at request time.

    Args:
        candidate_features: (query_count, candidate_count, CORRECTION_CANDIDATE_WIDTH).
        query_features: (query_count, CORRECTION_QUERY_WIDTH).
        layers: `candidate` and `query` map those to the hidden units, of which the first is linear.
            `output` weighs the others, and `offset` is a linear map of the query's features.

    Returns:
        Each candidate's correction, and for each query an offset that calibrates all its logits.
    """
    hidden = candidate_features @ layers["candidate"] + (query_features @ layers["query"])[:, None]
    corrections = hidden[..., 0] + hidden.clip(0) @ layers["output"]
    return corrections, query_features @ layers["offset"]
