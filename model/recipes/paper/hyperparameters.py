"""The hyperparameters of the paper's recipes: the user's settings, with defaults for the rest."""

from dataclasses import dataclass
from typing import Self

from pgcn.model.recipes.config import PaperConfig

DIMENSIONS = 64
NEGATIVES_PER_EDGE = 4
MAX_BATCH_SIZE = 1 << 20
REFIT_EPOCH_SHARE = 1 / 3  # the refit's epochs, relative to those of the fit


@dataclass(frozen=True)
class PaperHyperparameters:
    use_attention: bool
    graphs: str
    layers: int
    filter_size: int
    neighbours: int
    subsequence_length: int
    batch_size: int
    learning_rate: float
    l2: float
    max_epochs: int

    @classmethod
    def from_config(cls, config: PaperConfig, edge_count: int) -> Self:
        """Fill in defaults. Each step convolves the whole graph, so they use few, large batches."""
        use_attention = config.recipe == "pgcn-a"
        steps_per_epoch = 6 if use_attention else 8
        batch_size = min(
            (1 + NEGATIVES_PER_EDGE) * edge_count // steps_per_epoch + 1, MAX_BATCH_SIZE
        )
        return cls(
            use_attention=use_attention,
            graphs=config.graphs,
            layers=config.layers,
            filter_size=config.filter_size,
            neighbours=config.neighbours or (10 if use_attention else 20),
            subsequence_length=config.subsequence_length,
            batch_size=config.batch_size or batch_size,
            learning_rate=config.learning_rate or 0.06,
            # The loss is a mean, so each edge's gradient shrinks as `edge_count` grows.
            l2=min(1e-4, 1 / edge_count) if config.l2 is None else config.l2,
            max_epochs=config.epochs or (10 if use_attention else 16),
        )
