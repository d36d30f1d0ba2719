"""The `LivePath` features: votes for items, along paths from one user's history and context.

Each path reads a bounded number of edges, newest first, however large the store is.
"""

from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, assign_indices
from pgcn.model.data.baskets import UserBaskets
from pgcn.model.data.dataset import DAY
from pgcn.model.features.context import SESSION_TIMEOUT
from pgcn.model.features.event_graph import END_OF_TIME, EventGraph
from pgcn.model.features.schema import PATH_WIDTH, LivePath
from pgcn.model.jit import kernel
from pgcn.model.top_k import select_largest

_MAX_SEEDS, _SEED_DECAY = 32, 0.9  # A seed's weight decays with each later basket.
_EDGES_TO_USERS, _MAX_EDGES_PER_SEED = 3000, 500  # The seeds share the first number.
_SIMILAR_USER_COUNT, _EDGES_PER_SIMILAR_USER = 50, 100
_SESSION_SEEDS, _SESSIONS_PER_SEED, _SESSION_RADIUS = 8, 40, 8
_EDGES_PER_CONTEXT_VALUE = 1000
_PRIOR_EDGES = 3.0  # The votes of a vertex with few edges shrink toward 0.


class PathWeights(NamedTuple):
    """What training measured for these features. The graph is in compressed sparse row form."""

    content_offsets: Ints  # (model_item_count + 1,)
    content_items: Ints
    content_weights: Floats
    field_weights: Floats  # for each context field of the `EventGraph`


class Viewpoint(NamedTuple):
    """Who reads the graph, and when."""

    user: int  # in the graph, or NOT_FOUND. A user gets no votes from their own edges.
    cutoff: int  # Edges from this timestamp on are not read.
    now: int  # the timestamp at which an edge has its full weight


class Seeds(NamedTuple):
    """The user's latest distinct items, newest first, where the paths start."""

    item: Ints
    weight: Floats
    session_count: int  # how many of them are of the user's last session


class Votes(NamedTuple):
    """Vote `n` adds `weights[n]` to the adjacent features of `item[n]`, from `first_column` on."""

    item: Ints
    weights: Floats
    first_column: int


@kernel
def sum_path_votes(
    known_items: Ints,
    baskets: UserBaskets,
    context: Ints,
    viewpoint: Viewpoint,
    graph: EventGraph,
    weights: PathWeights,
) -> tuple[Ints, Floats, Ints]:
    """Walk all paths for one user.

    Args:
        known_items: Rows that get the first indices, in order, even if no path reaches them.
        baskets: The user's recent history.
        context: The request's hashed value of each of the graph's context fields.

    Returns:
        Distinct item rows, their sums of shape (item_count, PATH_WIDTH), and the index of each of
        `known_items` among those rows.
    """
    seeds = _select_seeds(baskets)
    paths = (
        _walk_similar_users(seeds, viewpoint, graph),
        _walk_similar_sessions(seeds, viewpoint, graph),
        _walk_content(seeds, weights),
        _walk_context(context, viewpoint, graph, weights.field_weights),
    )
    count = len(known_items)
    for votes in paths:
        count += len(votes.item)
    keys, end = np.empty(count, np.int32), len(known_items)
    for index in range(end):
        keys[index] = known_items[index]
    for votes in paths:
        for item in votes.item:
            keys[end] = item
            end += 1

    items, indices = assign_indices(keys)
    sums, end = np.zeros((len(items), PATH_WIDTH), np.float32), len(known_items)
    for item, values, first_column in paths:
        for vote in range(len(item)):
            for column in range(values.shape[1]):
                sums[indices[end], first_column + column] += values[vote, column]
            end += 1
    return items, sums, indices[: len(known_items)]


@kernel
def _select_seeds(baskets: UserBaskets) -> Seeds:
    items, weights = np.empty(_MAX_SEEDS, np.int32), np.empty(_MAX_SEEDS, np.float32)
    count, session_count, weight, is_in_session = 0, 0, 1.0, True
    for basket in range(len(baskets.time) - 1, -1, -1):
        for item in baskets.item[baskets.starts[basket] : baskets.starts[basket + 1]]:
            is_new = count < _MAX_SEEDS
            for seed in range(count):
                is_new &= items[seed] != item
            if is_new:
                items[count], weights[count] = item, weight
                count, session_count = count + 1, session_count + is_in_session
        if count == _MAX_SEEDS:
            break
        weight *= _SEED_DECAY
        is_in_session &= baskets.time[basket] - baskets.time[basket - 1] < SESSION_TIMEOUT
    return Seeds(items[:count], weights[:count], np.int64(session_count))  # type: ignore[arg-type]


@kernel
def _walk_similar_users(seeds: Seeds, viewpoint: Viewpoint, graph: EventGraph) -> Votes:
    """The path user → item → user → item in Gᴿ. A user votes once for an item."""
    users, similarities = _find_similar_users(seeds, viewpoint, graph)
    capacity, count = len(users) * _EDGES_PER_SIMILAR_USER, 0
    items, weights = np.empty(capacity, np.int32), np.empty((capacity, 4), np.float32)
    offsets, item, time, next_time = graph.user_offsets, graph.item, graph.time, graph.next_time
    for index, user in enumerate(users):
        recent, overall = similarities[index, 0] ** 3, similarities[index, 1] ** 3
        end = _find_user_end(offsets, time, user, viewpoint.cutoff)
        for edge in range(max(offsets[user], end - _EDGES_PER_SIMILAR_USER), end):
            if next_time[edge] >= viewpoint.cutoff:
                monthly = _compute_decay(viewpoint.now - time[edge], 30 * DAY)
                weights[count, 0] = recent * _compute_decay(viewpoint.now - time[edge], DAY)
                weights[count, 1], weights[count, 2] = recent * monthly, recent
                weights[count, 3], items[count] = overall * monthly, item[edge]
                count += 1
    return Votes(items[:count], weights[:count], np.int64(LivePath.USERS_1_DAY.value))  # type: ignore[arg-type]


@kernel
def _find_similar_users(
    seeds: Seeds, viewpoint: Viewpoint, graph: EventGraph
) -> tuple[Ints, Floats]:
    """Return users, and their similarity to the weighted seeds and to the unweighted ones.

    It is the sum of the IDF weights of shared items, over √(the other's length), scaled to 1.
    """
    limit = min(_MAX_EDGES_PER_SEED, _EDGES_TO_USERS // max(1, len(seeds.item)))
    keys, ends = np.empty(_EDGES_TO_USERS, np.int32), np.zeros(len(seeds.item) + 1, np.int64)
    idf, user, next_time = np.empty(len(seeds.item), np.float32), graph.user, graph.next_time
    for seed, item in enumerate(seeds.item):
        edges, count = _get_item_edges(graph, item, viewpoint.cutoff), ends[seed]
        idf[seed] = np.log1p(graph.user_count / (1 + len(edges)))
        for edge in edges[::-1][:limit]:
            if user[edge] != viewpoint.user and next_time[edge] >= viewpoint.cutoff:
                keys[count] = user[edge]
                count += 1
        ends[seed + 1] = count

    users, indices = assign_indices(keys[: ends[-1]])
    similarities = np.zeros((len(users), 2), np.float32)
    for seed, weight in enumerate(seeds.weight):
        for index in indices[ends[seed] : ends[seed + 1]]:
            similarities[index, 0] += idf[seed] * weight
            similarities[index, 1] += idf[seed]
    offsets, time, maxima = graph.user_offsets, graph.time, np.zeros(2, np.float32)
    for index, other in enumerate(users):
        length = _find_user_end(offsets, time, other, viewpoint.cutoff) - offsets[other]
        scale = np.float32(1 / np.sqrt(length + _PRIOR_EDGES))
        for column in range(2):
            similarities[index, column] *= scale
            maxima[column] = max(maxima[column], similarities[index, column])
    priority = np.empty(len(users), np.float32)
    for index in range(len(users)):
        for column in range(2):
            similarities[index, column] /= maxima[column]
        priority[index] = max(similarities[index, 0], similarities[index, 1])

    selected = select_largest(priority, _SIMILAR_USER_COUNT)
    best_users, best = np.empty(len(selected), np.int32), np.empty((len(selected), 2), np.float32)
    for rank, index in enumerate(selected):
        best_users[rank] = users[index]
        best[rank, 0], best[rank, 1] = similarities[index, 0], similarities[index, 1]
    return best_users, best


@kernel
def _walk_similar_sessions(seeds: Seeds, viewpoint: Viewpoint, graph: EventGraph) -> Votes:
    """The items that other users had just before or after the items of the user's last session."""
    capacity, count = _SESSION_SEEDS * _SESSIONS_PER_SEED * 2 * _SESSION_RADIUS, 0
    items, weights = np.empty(capacity, np.int32), np.empty((capacity, 2), np.float32)
    offsets, user, item, time = graph.user_offsets, graph.user, graph.item, graph.time
    for seed in range(min(seeds.session_count, _SESSION_SEEDS)):
        edges = _get_item_edges(graph, seeds.item[seed], viewpoint.cutoff)[-_SESSIONS_PER_SEED:]
        weight = seeds.weight[seed] ** 2 / np.sqrt(len(edges) + _PRIOR_EDGES)
        for edge in edges:
            if user[edge] == viewpoint.user or graph.next_time[edge] < viewpoint.cutoff:
                continue
            daily = weight * _compute_decay(viewpoint.now - time[edge], DAY)
            start = max(offsets[user[edge]], edge - _SESSION_RADIUS)
            for other in range(start, min(offsets[user[edge] + 1], edge + _SESSION_RADIUS + 1)):
                is_near = abs(time[other] - time[edge]) < SESSION_TIMEOUT
                if is_near and other != edge and time[other] < viewpoint.cutoff:
                    items[count], weights[count, 0], weights[count, 1] = item[other], daily, weight
                    count += 1
    return Votes(items[:count], weights[:count], np.int64(LivePath.SESSIONS_1_DAY.value))  # type: ignore[arg-type]


@kernel
def _walk_content(seeds: Seeds, weights: PathWeights) -> Votes:
    """The path item → content feature → item, which training has reduced to edges."""
    offsets, capacity, count = weights.content_offsets, 0, 0
    for item in seeds.item:
        capacity += offsets[item + 1] - offsets[item] if item + 1 < len(offsets) else 0
    items, values = np.empty(capacity, np.int32), np.empty((capacity, 1), np.float32)
    for seed, item in enumerate(seeds.item):
        if item + 1 < len(offsets):
            for edge in range(offsets[item], offsets[item + 1]):
                items[count] = weights.content_items[edge]
                values[count, 0] = seeds.weight[seed] * weights.content_weights[edge]
                count += 1
    return Votes(items, values, np.int64(LivePath.CONTENT.value))  # type: ignore[arg-type]


@kernel
def _walk_context(
    context: Ints, viewpoint: Viewpoint, graph: EventGraph, field_weights: Floats
) -> Votes:
    """The path context value → item: each item's share of the value's newest edges."""
    capacity, count = len(context) * _EDGES_PER_CONTEXT_VALUE, 0
    items, weights = np.empty(capacity, np.int32), np.empty((capacity, 1), np.float32)
    user, item, next_time = graph.user, graph.item, graph.next_time
    for field, value in enumerate(context):
        if not value:
            continue
        values = graph.context_values[field]
        start, end = (
            np.searchsorted(values, value - 1, "right"),
            np.searchsorted(values, value, "right"),
        )
        edges = _cut_edges(graph.context_edges[field][start:end], graph.time, viewpoint.cutoff)
        edges = edges[-_EDGES_PER_CONTEXT_VALUE:]
        weight = field_weights[field] / (len(edges) + _PRIOR_EDGES)
        for edge in edges:
            if user[edge] != viewpoint.user and next_time[edge] >= viewpoint.cutoff:
                items[count], weights[count, 0] = item[edge], weight
                count += 1
    return Votes(items[:count], weights[:count], np.int64(LivePath.CONTEXT.value))  # type: ignore[arg-type]


@kernel
def _get_item_edges(graph: EventGraph, item: int, cutoff: int) -> Ints:
    last = len(graph.item_offsets) - 1  # An item that is newer than the graph has no edges.
    start, end = graph.item_offsets[min(item, last)], graph.item_offsets[min(item + 1, last)]
    return _cut_edges(graph.item_edges[start:end], graph.time, cutoff)


@kernel
def _cut_edges(edges: Ints, time: Ints, cutoff: int) -> Ints:
    """Return those of `edges`, which are in order of time, that precede `cutoff`."""
    low, high = 0, len(edges)
    while low < high and time[edges[high - 1]] >= cutoff:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if time[edges[middle]] < cutoff else (low, middle)
    return edges[:high]


@kernel
def _find_user_end(offsets: Ints, time: Ints, user: int, cutoff: int) -> int:
    """Return the end of the user's edges that precede `cutoff`."""
    start, end = offsets[user], offsets[user + 1]
    if cutoff == END_OF_TIME:
        return int(end)
    return int(start + np.searchsorted(time[start:end], cutoff - 1, "right"))


@kernel
def _compute_decay(age: int, scale: int) -> float:
    """A quarter at the age `scale`. It is much cheaper than an exponential, and ranks as well."""
    ratio = np.float32(scale) / np.float32(scale + max(age, 0))
    return ratio * ratio  # type: ignore[return-value]
