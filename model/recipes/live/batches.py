"""Training batches: windows of users' baskets, their targets, and shared negatives.

An entry is one item of one basket: an index into `Baskets.basket_items`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask, concatenate_ranges, find_sorted
from pgcn.model.data.baskets import Baskets
from pgcn.model.recipes.live.hyperparameters import (
    LiveHyperparameters,
    compute_basket_costs,
    mask_input_baskets,
)
from pgcn.model.recipes.live.temporal_popularity import fit_temporal_popularity
from pgcn.model.recipes.live.user_layer import IN_BASKET, WINDOW, bucket_time_gaps

LATER_TARGET_HORIZON = 20  # in entries
NEW_BASKET_CONTEXT = 5  # how many preceding baskets are oversampled with a new one
_MAX_TARGETS_PER_QUERY = 24
_MAX_PARTIAL_BASKETS = 3  # sampled from one basket
_SINGLE_ITEM_PROBABILITY = 0.4  # that a partial basket has one item
_PARTIAL_BASKET_WEIGHT = 0.5  # in the loss


class GroupedEntries(NamedTuple):
    """Entries, each with the index of the basket or query that it belongs to."""

    entry: Ints
    group: Ints


class Windows(NamedTuple):
    """Windows of consecutive baskets, packed like torch's PackedSequence.

    The packed order has every window's first basket, longest window first, then every second.
    """

    batch_sizes: list[int]  # how many windows have a first basket, a second, and so on
    item: Ints  # (entry_count,)
    weight: Floats  # (entry_count,)
    basket: Ints  # (entry_count,): the index of the entry's basket in the packed order
    subsequence: Ints  # (basket_count,): a row of the embeddings, of which the last means none


class TrainingQueries(NamedTuple):
    """The next-basket queries, followed by the partial baskets."""

    last_basket: Ints  # of each next-basket query, in the packed order
    partial_baskets: GroupedEntries  # indices into the entries of the windows
    gap_bucket: Ints  # (query_count,)


class SoftmaxGroups(NamedTuple):
    """Each group is the targets of one query that share a set of negatives."""

    query: Ints  # (group_count,)
    time_bin: Ints
    masked_window: Ints  # whose user's items are not negatives; the window count means none
    target_group: Ints  # (target_count,)
    target_item: Ints
    target_weight: Floats
    target_offset: Floats  # added to the logit
    hard_negative_pairs: Ints  # (2, pair_count): a next target, and a later one as its negative


@dataclass(frozen=True)
class TrainingBatch:
    windows: Windows
    queries: TrainingQueries
    groups: SoftmaxGroups
    negatives: Ints  # ascending
    negative_weights: Floats  # the inverse of each one's sampling probability
    negative_lifts: Floats | None  # (time_bin_count, negative_count)
    seen_negatives: Ints  # (2, pair_count): a window, and a negative that its user has


class BatchSampler:
    """Samples training batches from `baskets`."""

    def __init__(
        self,
        baskets: Baskets,
        subsequence_keys: Ints,
        hyperparameters: LiveHyperparameters,
        random: np.random.Generator,
    ) -> None:
        self._baskets, self._entries, self._random = baskets, baskets.basket_items, random
        self._later_target_weight = hyperparameters.later_target_weight
        keys = baskets.subsequences(self._entries.item_count)
        self._subsequence_rows = find_sorted(subsequence_keys, keys).astype(np.int32)
        self._no_subsequence_row = len(subsequence_keys)
        self._popularity = (
            fit_temporal_popularity(baskets) if hyperparameters.use_temporal_popularity else None
        )
        self._negatives = iterate_negatives(
            self._entries.count_item_events(), hyperparameters.negative_count, random
        )

    def iterate_batches(
        self, batch_size: int, is_new: Mask, extra_epochs: float, update_count: int
    ) -> Iterator[TrainingBatch]:
        """Yield batches without end.

        Args:
            batch_size: The approximate total cost of a batch's baskets.
            is_new: Shape (basket_count,). These baskets are oversampled.
            extra_epochs: How many extra times each is sampled in `update_count` batches.
            update_count: How many batches the caller will take.
        """
        baskets, costs, random = self._baskets, compute_basket_costs(self._baskets), self._random
        is_oversampled = is_new & (baskets.sizes > 1)
        for distance in range(1, NEW_BASKET_CONTEXT + 1):
            is_oversampled[:-distance] |= is_new[distance:] & (baskets.ages[:-distance] >= distance)
        extra_cost = extra_epochs * costs[is_oversampled].sum()
        extra_size = min(batch_size // 2, round(extra_cost / update_count))
        is_input = mask_input_baskets(baskets)
        streams = [_iterate_windows(is_input, baskets.user, costs, batch_size - extra_size, random)]
        if extra_size:
            streams.append(
                _iterate_windows(is_oversampled, baskets.user, costs, extra_size, random)
            )
        for windows in zip(*streams, strict=True):
            yield self._build_batch(*np.concatenate(windows, axis=1))

    def _build_batch(self, starts: Ints, lengths: Ints) -> TrainingBatch:
        baskets, entries = self._baskets, self._entries
        starts = starts[np.argsort(-lengths, kind="stable")]
        batch_sizes = len(lengths) - np.bincount(lengths).cumsum()[:-1]
        window = concatenate_ranges(np.zeros_like(batch_sizes), batch_sizes)
        offset = np.arange(len(batch_sizes)).repeat(batch_sizes)
        basket = starts[window] + offset
        entry, packed_index = self._get_entries(basket)
        subsequence = np.where(offset > 0, self._subsequence_rows[basket], self._no_subsequence_row)
        windows = Windows(
            batch_sizes.tolist(),
            entries.item[entry],
            entries.weight[entry],
            packed_index,
            subsequence,
        )

        with_next = np.flatnonzero(baskets.ages[basket] > 0)
        next_basket = basket[with_next] + 1
        partial, partial_inputs, partial_targets = self._sample_partial_baskets(basket)
        gap_bucket = bucket_time_gaps(baskets.time[next_basket] - baskets.time[next_basket - 1])
        gap_bucket = np.append(gap_bucket, np.full(len(partial), IN_BASKET))
        queries = TrainingQueries(with_next, partial_inputs, gap_bucket)
        groups = self._build_groups(
            next_basket, window[with_next], len(starts), basket[partial], partial_targets
        )
        negatives, weights = next(self._negatives)
        lifts = self._popularity and self._popularity.lift[:, negatives]
        seen_negatives = self._find_seen_negatives(baskets.user[starts], negatives)
        return TrainingBatch(windows, queries, groups, negatives, weights, lifts, seen_negatives)

    def _get_entries(self, basket: Ints) -> GroupedEntries:
        sizes = self._baskets.sizes[basket]
        entry = concatenate_ranges(self._baskets.starts[basket], sizes)
        return GroupedEntries(entry, np.arange(len(basket)).repeat(sizes))

    def _shuffle_entries(self, basket: Ints) -> tuple[GroupedEntries, Ints]:
        """Return the entries shuffled within each basket, and each one's new offset in it."""
        entry, group = self._get_entries(basket)
        offset = entry - self._baskets.starts[basket][group]
        if len(entry) > len(basket):
            entry = entry[np.argsort(group + self._random.random(len(entry)))]
        return GroupedEntries(entry, group), offset

    def _sample_partial_baskets(self, basket: Ints) -> tuple[Ints, GroupedEntries, GroupedEntries]:
        """Return each partial basket's index in `basket`, its input entries and its targets."""
        sizes = self._baskets.sizes[basket]
        sample_counts = np.minimum((sizes + 3) // 4, _MAX_PARTIAL_BASKETS) * (sizes > 1)
        partial = np.arange(len(basket)).repeat(sample_counts)
        single_draw, share = self._random.random((2, len(partial)))
        input_count = np.where(
            single_draw < _SINGLE_ITEM_PROBABILITY, 1, 1 + 0.7 * share * (sizes[partial] - 1)
        )
        (entry, group), offset = self._shuffle_entries(basket[partial])
        target_index = offset - input_count.astype(int)[group]
        packed_shift = sizes.cumsum() - sizes - self._baskets.starts[basket]
        packed_entry = entry + packed_shift[partial][group]
        is_input = target_index < 0
        is_target = ~is_input & (target_index < _MAX_TARGETS_PER_QUERY // 2)
        inputs = GroupedEntries(packed_entry[is_input], group[is_input])
        return partial, inputs, GroupedEntries(entry[is_target], group[is_target])

    def _build_groups(
        self,
        next_basket: Ints,
        window: Ints,
        window_count: int,
        partial_basket: Ints,
        partial_targets: GroupedEntries,
    ) -> SoftmaxGroups:
        """Group the targets by query, and by whether the user's own items are negatives.

        They are for a repeated item and for a partial basket's targets, but not for a new item.
        """
        baskets, entries, query_count = self._baskets, self._entries, len(next_basket)
        (entry, query), offset = self._shuffle_entries(next_basket)
        is_kept = offset < _MAX_TARGETS_PER_QUERY
        entry, query = entry[is_kept], query[is_kept]
        is_unmasked = entries.is_repeat[entry]
        weight = (1 - self._later_target_weight) * np.bincount(query)[query] ** -0.5

        first_entry = baskets.starts[next_basket]
        remaining_count = entries.starts[baskets.user[next_basket] + 1] - first_entry
        horizon = np.minimum(remaining_count, LATER_TARGET_HORIZON)
        later_entry = first_entry + self._random.integers(horizon)
        first_target = query.searchsorted(np.arange(query_count))
        is_hard_negative = (
            (baskets.basket_index[later_entry] > next_basket)
            & (entries.item[later_entry] != entries.item[entry[first_target]])
            & (self._later_target_weight > 0)
        )
        later_target = len(entry) + np.arange(query_count)
        hard_negative_pairs = np.stack((first_target, later_target))[:, is_hard_negative]

        partial_entry, partial_query = partial_targets
        entry = np.concatenate((entry, later_entry, partial_entry))
        query = np.concatenate((query, np.arange(query_count), query_count + partial_query))
        is_unmasked = np.concatenate(
            (is_unmasked, is_unmasked[first_target], np.ones(len(partial_entry), bool))
        )
        later_weight = np.full(query_count, self._later_target_weight)
        partial_weight = _PARTIAL_BASKET_WEIGHT * np.bincount(partial_query)[partial_query] ** -0.5
        weight = np.concatenate((weight, later_weight, partial_weight))
        group_keys, target_group = np.unique(2 * query + is_unmasked, return_inverse=True)
        group_query = group_keys // 2
        if self._popularity:
            time_bin = self._popularity.basket_bin[np.append(next_basket, partial_basket)]
            time_bin, target_offset = time_bin[group_query], self._popularity.log_lift[entry]
        else:
            time_bin, target_offset = np.zeros_like(group_query), np.zeros(len(entry), np.float32)
        group_window = np.append(window, 0).take(group_query, mode="clip")
        return SoftmaxGroups(
            query=group_query,
            time_bin=time_bin,
            masked_window=np.where(group_keys % 2, window_count, group_window),
            target_group=target_group,
            target_item=entries.item[entry],
            target_weight=(weight / weight.sum()).astype(np.float32),
            target_offset=target_offset,
            hard_negative_pairs=hard_negative_pairs,
        )

    def _find_seen_negatives(self, users: Ints, negatives: Ints) -> Ints:
        lengths = self._entries.lengths[users]
        items = self._entries.item[concatenate_ranges(self._entries.starts[users], lengths)]
        indices = find_sorted(negatives, items)
        is_found = indices < len(negatives)
        return np.stack((np.repeat(np.arange(len(users)), lengths)[is_found], indices[is_found]))


def _iterate_windows(
    is_input: Mask, user: Ints, costs: Floats, batch_size: int, random: np.random.Generator
) -> Iterator[Ints]:
    """Yield without end the (starts, lengths) of windows with a total cost of about `batch_size`.

    Each epoch cuts every run of a user's input baskets at new offsets, and shuffles the windows.
    """
    basket = np.flatnonzero(is_input)
    starts_run = (np.diff(basket, prepend=-2) > 1) | (np.diff(user[basket], prepend=-1) != 0)
    cumulative_cost = np.append(0, costs[basket].cumsum(dtype=np.float64))
    run = starts_run.cumsum() - 1
    run_bounds = cumulative_cost[np.flatnonzero(np.append(starts_run, True))]
    cost_in_run, is_long = cumulative_cost[:-1] - run_bounds[run], np.diff(run_bounds) > WINDOW
    queue, queue_costs = np.zeros((2, 0), np.int64), np.zeros(0)
    while True:
        shifts = is_long * random.integers(WINDOW, size=len(is_long))
        is_cut = np.diff((cost_in_run + shifts[run]).astype(np.int32) // WINDOW, prepend=0) != 0
        bounds = np.flatnonzero(np.append(starts_run | is_cut, True))
        order = random.permutation(len(bounds) - 1)
        queue = np.hstack((queue, np.stack((basket[bounds[:-1]], np.diff(bounds)))[:, order]))
        queue_costs = np.append(queue_costs, np.diff(cumulative_cost[bounds])[order])
        while (totals := queue_costs[:batch_size].cumsum()).size and totals[-1] >= batch_size:
            count = max(1, totals.searchsorted(batch_size, side="right"))
            yield queue[:, :count]
            queue, queue_costs = queue[:, count:], queue_costs[count:]


def iterate_negatives(
    event_counts: Ints, sample_size: int, random: np.random.Generator
) -> Iterator[tuple[Ints, Floats]]:
    """Yield samples of distinct items with probability ∝ √`event_counts`, and their inverses.

    Systematic sampling from the shuffled items needs no rejection, so it always terminates.
    """
    items = np.flatnonzero(event_counts)
    while len(items) <= sample_size:
        yield items, np.ones(len(items), np.float32)
    probabilities = np.sqrt(event_counts)
    for _ in range(20):
        probabilities = np.minimum(probabilities * sample_size / probabilities.sum(), 1)
    while True:
        random.shuffle(items)
        totals = probabilities[items].cumsum()
        for _ in range(max(8, len(items) // sample_size)):
            points = (np.arange(sample_size) + random.random()) * totals[-1] / sample_size
            sample = np.sort(items.take(totals.searchsorted(points), mode="clip"))
            yield sample, (1 / probabilities[sample]).astype(np.float32)
