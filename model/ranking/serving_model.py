"""A snapshot with its encoder, ready to rank with."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pgcn.model.arrays import Floats, Mask
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.ranking.ann_index import AnnIndex
from pgcn.model.ranking.correction_model import CorrectionModel
from pgcn.model.ranking.encoder import Encoder

_EMPTY_SNAPSHOT = Snapshot(Vocabulary.from_ids([]), np.zeros((0, 0), np.float32), 0, {}, {})


@dataclass(eq=False)
class ServingModel:
    """With no arguments it knows no item, and every list is of popular items."""

    snapshot: Snapshot = field(default_factory=lambda: _EMPTY_SNAPSHOT)
    encoder: Encoder = field(default_factory=Encoder)
    version: int | None = None

    @cached_property
    def ann_index(self) -> AnnIndex | None:
        """Loaded at first use, so that a process that trains need not load faiss."""
        return AnnIndex.load(self.snapshot.index)

    @cached_property
    def correction(self) -> CorrectionModel | None:
        return CorrectionModel.from_snapshot(self.snapshot)

    @cached_property
    def has_direction(self) -> Mask:
        return self._norms > 0

    @cached_property
    def unit_vectors(self) -> Floats:
        """The item vectors with directions of length 1: the snapshot's array, if it has those."""
        if np.allclose(self._norms[self.has_direction], 1, atol=1e-4):
            return self.snapshot.item_vectors
        return np.asarray(self.snapshot.item_vectors / self._norms.clip(min=1e-6)[:, None])

    @cached_property
    def _norms(self) -> Floats:
        directions = self.snapshot.item_vectors[:, : self.snapshot.direction_width]
        norms: Floats = np.sqrt(np.einsum("ij,ij->i", directions, directions))
        return norms
