"""The hyperparameters of `live`, derived from the statistics of the dataset."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pgcn.model.arrays import Floats, Mask
from pgcn.model.data.baskets import Baskets, has_real_dates
from pgcn.model.data.sequences import RECENT_EVENT_LIMIT
from pgcn.model.recipes.config import RecipeConfig
from pgcn.model.recipes.contract import Ablation
from pgcn.model.recipes.live.user_layer import WINDOW

MIN_UPDATES = 60
_SPARSE_EVENTS_PER_ITEM = 30
_LARGE_BASKET_SIZE = 4


@dataclass(frozen=True)
class LiveHyperparameters:
    update_count: int
    batch_size: int  # the total cost of an update's baskets, over all ranks
    negative_count: int
    later_target_weight: float  # the share of the loss for predicting an event after the next
    input_dropout: float
    output_dropout: float
    temperature: float
    learning_rate: float
    max_neighbours: int
    use_spectral_init: bool
    use_gated_unit: bool
    use_time_gaps: bool
    use_temporal_popularity: bool

    @classmethod
    def from_baskets(
        cls,
        baskets: Baskets,
        config: RecipeConfig,
        world_size: int = 1,
        ablations: frozenset[Ablation] = frozenset(),
    ) -> Self:
        """Derive the hyperparameters of a cold run. Values set in `config` take precedence."""
        entries = baskets.basket_items
        example_count = int(compute_basket_costs(baskets)[mask_input_baskets(baskets)].sum())
        item_count = int(np.count_nonzero(entries.count_item_events()))
        # Separating a repeated item from its nearest neighbours needs a lower temperature.
        repeat_rate = np.mean((np.diff(entries.item) == 0) & (np.diff(entries.user) == 0))
        # With real dates, the popularity features explain part of the data.
        max_epochs = 8 if has_real_dates(baskets.user, baskets.time) else 12
        epochs = config.epochs or min(max_epochs, max(2, 9 * (example_count / 1e6) ** -0.5))
        total_cost = example_count * epochs
        is_small = total_cost < 5e6
        # Click data does about as well with fewer updates at a higher learning rate. Tiny
        # datasets and those with large baskets already get few updates.
        use_short_schedule = (
            is_small and total_cost > 2e5 and len(entries) < _LARGE_BASKET_SIZE * len(baskets)
        )
        is_sparse = use_short_schedule and len(entries) < _SPARSE_EVENTS_PER_ITEM * item_count
        schedule_scale, learning_rate = (
            (0.6, 0.008) if is_sparse else (0.75, 0.007) if use_short_schedule else (1.0, 0.005)
        )
        max_batch_size = 1024 if is_sparse else 2048 if is_small else 4096 * world_size
        batch_size = config.batch_size or min(
            max_batch_size, 2 ** int(np.log2(max(256, total_cost / 150)))
        )
        update_count = round((1 if config.epochs else schedule_scale) * total_cost / batch_size)
        # With few events per item, the next item alone is too weak a signal.
        later_target_weight = min(0.25, 2 * item_count / len(entries))
        return cls(
            update_count=max(4 if config.epochs else MIN_UPDATES, update_count),
            batch_size=batch_size,
            negative_count=2048 if is_small and not is_sparse and item_count > 8192 else 1024,
            later_target_weight=0.0 if "later_targets" in ablations else later_target_weight,
            input_dropout=_interpolate_dropout(example_count, 0.15 if is_sparse else 0.25, 0.1),
            output_dropout=_interpolate_dropout(example_count, 0.07, 0.05),
            temperature=float(np.interp(repeat_rate, (0.02, 0.1), (0.1, 0.075))),
            learning_rate=config.learning_rate or learning_rate,
            max_neighbours=config.neighbours or (10 if is_sparse else 20),
            use_spectral_init="spectral_init" not in ablations,
            use_gated_unit="gated_unit" not in ablations and not is_sparse,
            use_time_gaps="time_gaps" not in ablations,
            use_temporal_popularity="temporal_popularity" not in ablations,
        )

    def adapt_to_warm_start(self, new_event_share: float) -> Self:
        """Keep a few updates plus `new_event_share` of a cold run's, at a lower learning rate."""
        count = round(min(0.06 * self.update_count, 80) + new_event_share * self.update_count)
        # A few updates do not average out their own noise.
        learning_rate = self.learning_rate * float(np.interp(count, (20, 40), (0.2, 0.4)))
        return replace(self, update_count=max(4, count), learning_rate=learning_rate)


def compute_basket_costs(baskets: Baskets) -> Floats:
    """Return each basket's share of a window of WINDOW: at least 1, and less than 1 per item."""
    return (baskets.sizes * (WINDOW / RECENT_EVENT_LIMIT)).clip(1, WINDOW).astype(np.float32)


def mask_input_baskets(baskets: Baskets) -> Mask:
    """Return which baskets have targets: a next basket, or items that predict each other."""
    return (baskets.ages > 0) | (baskets.sizes > 1)


def _interpolate_dropout(example_count: int, small_rate: float, large_rate: float) -> float:
    """Interpolate on a log scale from `small_rate` at 10⁵ examples to `large_rate` at 10⁶."""
    return float(np.interp(np.log(example_count), np.log((1e5, 1e6)), (small_rate, large_rate)))
