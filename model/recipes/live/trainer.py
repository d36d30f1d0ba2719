"""Gradient descent on the network of `live`, and its export as a snapshot."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np

from pgcn.model.arrays import Floats, Mask
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.graphs import deduplicate_by_user, find_frequent_keys
from pgcn.model.data.paths import normalize_rows
from pgcn.model.data.repeats import drop_outliers, limit_repeats
from pgcn.model.data.snapshot import Arrays, Snapshot
from pgcn.model.features.context import MIN_TIME_GAP
from pgcn.model.features.popularity import compute_all_time_log_lift
from pgcn.model.features.schema import SCHEMA, Item
from pgcn.model.recipes import parallel
from pgcn.model.recipes.contract import TrainingInput
from pgcn.model.recipes.devices import choose_device
from pgcn.model.recipes.live import neighbours, warm_start
from pgcn.model.recipes.live.batches import BatchSampler
from pgcn.model.recipes.live.content_features import ContentFeatures
from pgcn.model.recipes.live.cooccurrence import compute_cooccurrence
from pgcn.model.recipes.live.gating import BIAS_POPULARITY_OFFSET
from pgcn.model.recipes.live.hyperparameters import LiveHyperparameters
from pgcn.model.recipes.live.network import LiveNetwork
from pgcn.model.recipes.live.objective import SampledSoftmaxLoss
from pgcn.model.recipes.live.operations import AdamW, compute_learning_rate_multiplier
from pgcn.model.recipes.live.spectral import compute_spectral_embeddings
from pgcn.model.recipes.live.user_layer import (
    DECAYS,
    GAP_BUCKET_COUNT,
    IN_BASKET,
    WIDTH,
    bucket_time_gaps,
    normalize_vectors,
)
from pgcn.model.recipes.loss_curve import LossCurve

NEW_EVENT_EPOCHS = 3  # extra epochs over the events that the network has not been trained on
MIN_SUBSEQUENCE_USERS = 3
MAX_SUBSEQUENCES = 100_000
INITIAL_EMBEDDING_NORM = 0.34
INITIAL_BIAS_SCALE = 0.3  # multiplies an item's log event count
_MIN_GAP_BUCKET_EXAMPLES = 50


class LiveTrainer:
    """Holds the network and its optimizer, and trains on `baskets` until `set_baskets`."""

    def __init__(self, inputs: TrainingInput, baskets: Baskets) -> None:
        self._inputs, self._all_baskets = inputs, drop_outliers(baskets)
        self._baskets = baskets = limit_repeats(self._all_baskets)
        dataset, start = inputs.dataset, inputs.warm_start
        self.random = np.random.default_rng([inputs.config.seed, parallel.get_rank()])
        self.hyperparameters = LiveHyperparameters.from_baskets(
            inputs.baskets, inputs.config, parallel.get_world_size(), inputs.ablations
        )
        if start:
            new_share = 1 - start.known_event_count / len(dataset.events)
            self.hyperparameters = self.hyperparameters.adapt_to_warm_start(new_share)
        self._use_basket_path = neighbours.has_multi_item_baskets(inputs.baskets)
        self._content = ContentFeatures(dataset, inputs.sequences.count_item_events())
        self._feature_graph = self._content.vertex_graph
        self.subsequence_keys = find_frequent_keys(
            deduplicate_by_user(baskets.user, baskets.subsequences(len(dataset.items))),
            MIN_SUBSEQUENCE_USERS,
            MAX_SUBSEQUENCES,
        )
        self._paths = neighbours.build_item_paths(
            baskets, self.hyperparameters.max_neighbours, self._use_basket_path
        )

        event_counts = baskets.basket_items.count_item_events()
        self.network = LiveNetwork(
            neighbours.stack_clusters(self._paths, self._feature_graph),
            self._initialize_embeddings(),
            INITIAL_BIAS_SCALE * np.log(event_counts + 0.5, dtype=np.float32),
            len(self.subsequence_keys),
            self.hyperparameters,
            choose_device(inputs.config.device),
        )
        self._total_update_count = 0  # including the runs that this one resumes
        if start:
            self._total_update_count = warm_start.load_training_state(
                self.network, start.snapshot, dataset, self._content, self.subsequence_keys
            )
        parallel.broadcast_from_rank_zero([self.network.vertices.vectors])
        self._optimizer = AdamW(list(self.network.parameters()))
        self.loss_curve = LossCurve()

    def _initialize_embeddings(self) -> Floats:
        """Return the embeddings of the items, then of the features. A warm run loads its own."""
        entries, feature_graph = self._baskets.basket_items, self._feature_graph
        if self._inputs.warm_start:
            return np.zeros((sum(feature_graph.shape), WIDTH), np.float32)
        if self.hyperparameters.use_spectral_init:
            items = compute_spectral_embeddings(entries, self.random)
        else:
            shape = entries.item_count, WIDTH
            items = normalize_vectors(self.random.standard_normal(shape, np.float32))
        items *= INITIAL_EMBEDDING_NORM * (entries.count_item_events() > 0)[:, None]
        return np.vstack((items, normalize_rows(feature_graph.T) @ items), dtype=np.float32)

    def set_baskets(self, baskets: Baskets) -> None:
        """Replace the training data, and rebuild the item graphs from it."""
        self._all_baskets = drop_outliers(baskets)
        self._baskets = baskets = limit_repeats(self._all_baskets)
        self._paths = neighbours.build_item_paths(
            baskets, self.hyperparameters.max_neighbours, self._use_basket_path
        )
        self.network.clusters = neighbours.stack_clusters(self._paths, self._feature_graph)

    def train(self, update_count: int, is_new_event: Mask) -> None:
        """Run the next `update_count` updates of the schedule.

        Args:
            update_count: The number of batches.
            is_new_event: For each event of the dataset, whether to oversample its basket.

        Raises:
            ModelRejected: The loss is not finite.
        """
        hyperparameters, baskets, network = self.hyperparameters, self._baskets, self.network
        compute_loss = SampledSoftmaxLoss(network, self.random)
        world_size = parallel.get_world_size()
        is_new_entry = is_new_event[baskets.basket_items.event]
        sampler = BatchSampler(baskets, self.subsequence_keys, hyperparameters, self.random)
        batches = sampler.iterate_batches(
            math.ceil(hyperparameters.batch_size / world_size),
            np.logical_or.reduceat(is_new_entry, baskets.starts[:-1]),
            NEW_EVENT_EPOCHS / world_size,
            update_count,
        )
        for batch in islice(batches, update_count):
            loss = compute_loss(batch)
            (loss / world_size).backward()  # type: ignore[no-untyped-call]
            self.loss_curve.record(loss.item())
            self._total_update_count += 1
            step = self.loss_curve.step_count
            multiplier = compute_learning_rate_multiplier(step, hyperparameters.update_count)
            learning_rate = hyperparameters.learning_rate * multiplier
            parallel.sum_over_ranks(
                [weight.grad for weight in network.parameters() if weight.grad is not None]
            )
            self._optimizer.step(learning_rate)
            for table in network.tables.values():
                table.apply_gradient(learning_rate, self._total_update_count)
            self._inputs.on_progress(step / hyperparameters.update_count)

    def build_snapshot(self) -> Snapshot:
        """Copy the network into a snapshot that lacks only the scorer's weights.

        An item's row has its direction, its bias, and 1 if those were learned from its events.
        The fewer events an item has, the more of its direction comes from its content.
        """
        network, baskets = self.network, self._baskets
        event_counts = baskets.basket_items.count_item_events()
        items, has_events = network.export_item_vectors(), event_counts > 0
        items[:, WIDTH + Item.BIAS] -= items[has_events, WIDTH + Item.BIAS].mean()
        popularity = compute_all_time_log_lift(baskets.basket_items.count_item_users())
        items[:, WIDTH + Item.BIAS] -= BIAS_POPULARITY_OFFSET * popularity
        items[:, WIDTH + Item.IS_TRAINED] = 1
        items[~has_events] = 0
        content_arrays = self._content.update_directions(items[:, :WIDTH], event_counts)

        user_weights = network.user_layer.named_parameters("user_layer")
        cooccurrence = compute_cooccurrence(self._all_baskets)  # It has its own bound by pair.
        encoder = {
            **{name: weight.numpy(force=True).copy() for name, weight in user_weights},
            **content_arrays,
            **{f"companions/{name}": array for name, array in cooccurrence.items()},
            "subsequence_keys": self.subsequence_keys,
            "subsequences": network.subsequences.vectors.numpy(force=True).copy(),
            "decays": DECAYS,
            "sharpness": np.array([1 / self.hyperparameters.temperature], np.float32),
            **_compute_time_gap_statistics(baskets),
            "repeat_rates": _compute_repeat_log_odds(baskets),
        }
        config = self._inputs.config.model_dump()
        return Snapshot(self._inputs.dataset.items, items, WIDTH, config, encoder, schema=SCHEMA)

    def build_final_snapshot(self) -> Snapshot:
        """As `build_snapshot`, with the state for a warm start and the dashboard's neighbours."""
        return replace(
            self.build_snapshot(),
            training=warm_start.export_training_state(
                self.network, self._content, self._total_update_count
            ),
            neighbours=neighbours.export_top_neighbours(self._paths),
        )


def _compute_time_gap_statistics(baskets: Baskets) -> Arrays:
    """Return the range of time gaps in training, to which the encoder limits a request's gap."""
    gaps = np.diff(baskets.time)[baskets.ages[:-1] > 0]
    gaps = np.append(gaps, MIN_TIME_GAP).clip(MIN_TIME_GAP)
    example_counts = np.bincount(bucket_time_gaps(gaps), minlength=GAP_BUCKET_COUNT)
    example_counts[IN_BASKET] = baskets.count_multi_item_baskets()
    min_count = min(_MIN_GAP_BUCKET_EXAMPLES, int(example_counts.max()))
    trained_buckets = np.flatnonzero(example_counts >= min_count)
    distances = np.abs(np.arange(GAP_BUCKET_COUNT)[:, None] - trained_buckets)
    distances += GAP_BUCKET_COUNT * (trained_buckets == IN_BASKET)
    nearest_bucket = trained_buckets[distances.argmin(axis=1)]
    nearest_bucket[trained_buckets] = trained_buckets
    spans = baskets.time[baskets.last[baskets.user]] - baskets.time
    return {
        "knows_only_baskets": np.array([trained_buckets.tolist() == [IN_BASKET]]),
        "met_pauses": np.eye(GAP_BUCKET_COUNT, dtype=np.float32)[nearest_bucket],
        "pause_bounds": np.quantile(gaps, (0.01, 0.99)).astype(np.int64),
        "longest_pause": np.array([max(spans.max(), MIN_TIME_GAP)]),
    }


def _compute_repeat_log_odds(baskets: Baskets) -> Floats:
    """Return each item's smoothed log odds ratio of a repeat, then a 0 for items added later."""
    entries = baskets.basket_items
    event_counts = entries.count_item_events()
    repeat_counts = np.bincount(entries.item, entries.is_repeat, len(event_counts))
    mean_rate = (entries.is_repeat.sum() + 1) / (len(entries) + 2)
    rates = (repeat_counts + 5 * mean_rate) / (event_counts + 5)
    log_odds = np.log(rates / (1 - rates) * (1 - mean_rate) / mean_rate)
    return np.append(log_odds, 0).astype(np.float32)
