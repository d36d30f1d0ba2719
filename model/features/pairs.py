"""The `Pair` features: of items in a user's history, and of items that co-occur with a basket."""

from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, binary_search, dot_product
from pgcn.model.data.baskets import UserBaskets, group_baskets
from pgcn.model.data.dataset import HOUR
from pgcn.model.data.histories import Histories, deduplicate_keys
from pgcn.model.features.context import get_recent_baskets
from pgcn.model.features.item_vectors import ItemMatrices, get_learned_columns
from pgcn.model.features.schema import PAIR_WIDTH, Affinity, Pair, Popularity
from pgcn.model.jit import kernel

# Each frequency decays by its factor with every later basket.
_FREQUENCY_DECAYS = (
    (Pair.FREQUENCY_SHORT.value, 0.5),
    (Pair.FREQUENCY_MEDIUM.value, 0.9),
    (Pair.FREQUENCY_LONG.value, 0.98),
)
PAIR_POPULARITY_SCALE = 0.5
_UNIT_COOCCURRENCE = 0.005  # a share of the other items in an item's baskets


class PairStatistics(NamedTuple):
    """What training measured for these features. The graph is in compressed sparse row form."""

    edge_offsets: Ints  # (model_item_count + 1,)
    edge_items: Ints
    edge_shares: Floats
    repeat_rates: Floats  # (model_item_count + 1,): log-odds; the last is for newer items
    max_time_gap: int


@kernel
def find_pair_items(
    histories: Histories,
    items: ItemMatrices,
    statistics: PairStatistics,
    with_repeats: bool,
    with_cooccurrence: bool,
) -> tuple[Ints, Ints]:
    """Return the fields of the `ItemSets` of the items that have pair features for each user."""
    capacity = len(histories.item)
    if with_cooccurrence:
        for item in histories.item:
            capacity += len(_get_edges(statistics, item))
    offsets, rows = np.zeros(len(histories.offsets), np.int64), np.empty(capacity, np.int64)
    for user in range(len(offsets) - 1):
        start = end = offsets[user]
        if with_repeats:
            for event in range(histories.offsets[user], histories.offsets[user + 1]):
                rows[end] = histories.item[event]
                end += 1
        if with_cooccurrence:
            for item in get_recent_baskets(histories, user, items).item:
                for edge in _get_edges(statistics, item):
                    rows[end] = statistics.edge_items[edge]
                    end += 1
        offsets[user + 1] = start + deduplicate_keys(rows[start:end])
    return offsets, rows[: offsets[-1]]


@kernel
def compute_pair_features(
    offsets: Ints,
    pair_items: Ints,
    histories: Histories,
    time_gaps: Ints,
    user_embeddings: Floats,
    items: ItemMatrices,
    statistics: PairStatistics,
    with_repeats: bool,
    with_cooccurrence: bool,
) -> Floats:
    """Return shape (pair_count, PAIR_WIDTH), for the pairs from `find_pair_items`."""
    all_features = np.zeros((len(pair_items), PAIR_WIDTH), np.float32)
    for user in range(len(offsets) - 1):
        rows = pair_items[offsets[user] : offsets[user + 1]]
        features = all_features[offsets[user] : offsets[user + 1]]
        if with_repeats:
            events = slice(histories.offsets[user], histories.offsets[user + 1])
            item, time = histories.item[events], histories.time[events]
            baskets = group_baskets(item, time, histories.weight[events])
            _fill_repeat_features(features, rows, baskets, time_gaps[user], statistics.max_time_gap)
        if with_cooccurrence:
            baskets = get_recent_baskets(histories, user, items)
            _fill_cooccurrence_features(features, rows, baskets, statistics)
        embedding = user_embeddings[user, Affinity.NETWORK.value]
        _fill_item_features(features, rows, embedding, items, statistics.repeat_rates)
    return all_features


@kernel
def _get_edges(statistics: PairStatistics, item: int) -> range:
    last = len(statistics.edge_offsets) - 1  # An item that is newer than the model has no edges.
    return range(
        statistics.edge_offsets[min(item, last)], statistics.edge_offsets[min(item + 1, last)]
    )


@kernel
def _fill_repeat_features(
    features: Floats, rows: Ints, baskets: UserBaskets, time_gap: int, max_time_gap: int
) -> None:
    basket_count = len(baskets.time)
    decayed = np.ones(len(_FREQUENCY_DECAYS))
    decayed_total = np.zeros(len(_FREQUENCY_DECAYS))
    for age in range(basket_count):
        basket = basket_count - 1 - age
        for entry in range(baskets.starts[basket], baskets.starts[basket + 1]):
            pair = features[binary_search(rows, 0, len(rows), baskets.item[entry])]
            if not pair[Pair.IS_REPEAT]:  # This is the item's latest basket.
                elapsed = min(baskets.time[-1] - baskets.time[basket] + time_gap, max_time_gap)
                pair[Pair.IS_REPEAT] = 1
                pair[Pair.BASKETS_SINCE_LAST] = np.log1p(age) / 2
                pair[Pair.IN_LAST_BASKET] = age == 0
                pair[Pair.TIME_SINCE_LAST] = np.log(elapsed / HOUR) / 4
                pair[Pair.LAST_WEIGHT] = np.log(baskets.weight[entry])
            pair[Pair.BASKET_COUNT] += 1
            for index, (column, _) in enumerate(_FREQUENCY_DECAYS):
                pair[column] += decayed[index]
        for index, (_, decay) in enumerate(_FREQUENCY_DECAYS):
            decayed_total[index] += decayed[index]
            decayed[index] = max(decay * decayed[index], 1e-17)  # Subnormal numbers are slow.
    for pair in features:
        if pair[Pair.IS_REPEAT]:
            pair[Pair.BASKET_COUNT] = np.log(pair[Pair.BASKET_COUNT])
            for index, (column, _) in enumerate(_FREQUENCY_DECAYS):
                pair[column] = np.log((pair[column] + 0.02) / (decayed_total[index] + 0.5)) / 2 + 1


@kernel
def _fill_cooccurrence_features(
    features: Floats, rows: Ints, baskets: UserBaskets, statistics: PairStatistics
) -> None:
    """One vector blurs a long basket. These edges of Gᴵ keep what goes with each of its items."""
    for item in baskets.item:
        for edge in _get_edges(statistics, item):
            pair = features[binary_search(rows, 0, len(rows), statistics.edge_items[edge])]
            if not pair[Pair.IS_REPEAT]:
                strength = statistics.edge_shares[edge] / _UNIT_COOCCURRENCE
                pair[Pair.COOCCURS] = 1
                pair[Pair.COOCCURRENCE_SUM] += strength
                pair[Pair.COOCCURRENCE_MAX] = max(pair[Pair.COOCCURRENCE_MAX], strength)
    for pair in features:
        if pair[Pair.COOCCURS]:
            pair[Pair.COOCCURRENCE_MEAN] = np.log1p(pair[Pair.COOCCURRENCE_SUM] / len(baskets.item))
            pair[Pair.COOCCURRENCE_SUM] = np.log1p(pair[Pair.COOCCURRENCE_SUM])
            pair[Pair.COOCCURRENCE_MAX] = np.log1p(pair[Pair.COOCCURRENCE_MAX])


@kernel
def _fill_item_features(
    features: Floats, rows: Ints, user_embedding: Floats, items: ItemMatrices, repeat_rates: Floats
) -> None:
    for index, row in enumerate(rows):
        pair, popularity = features[index], items.popularity[row]
        affinity = dot_product(user_embedding, get_learned_columns(items, row))
        pair[Pair.NETWORK_AFFINITY] = affinity / 3 - 1
        pair[Pair.ITEM_REPEAT_RATE] = repeat_rates[min(row, len(repeat_rates) - 1)]
        recent, all_time = (
            popularity[Popularity.SHARE_3_DAYS],
            popularity[Popularity.SHARE_ALL_TIME],
        )
        pair[Pair.RECENT_POPULARITY] = PAIR_POPULARITY_SCALE * recent + 3.5
        pair[Pair.ALL_TIME_POPULARITY] = PAIR_POPULARITY_SCALE * all_time + 3.5
