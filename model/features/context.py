"""The `Context` features of a request, and the recent baskets that they are computed from."""

from itertools import chain, product

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.baskets import UserBaskets, group_baskets
from pgcn.model.data.dataset import HOUR, SECOND
from pgcn.model.data.histories import Histories, deduplicate_keys
from pgcn.model.data.sequences import RECENT_EVENT_LIMIT
from pgcn.model.features.item_vectors import ItemMatrices, get_learned_columns
from pgcn.model.features.schema import Context
from pgcn.model.jit import kernel

# A list is requested right after a click, so training must not rely on shorter gaps.
MIN_TIME_GAP = 60 * SECOND
SESSION_TIMEOUT = HOUR // 2
_MAX_TIME_GAP_FEATURE = 2.5  # about 30 months
_MAX_LOG_LENGTH = np.log1p(RECENT_EVENT_LIMIT) / 2
# For each kind of request, the lowest and the highest value of the features that are not 0.
_CONTEXT_RANGES: tuple[dict[Context, tuple[float, ...]], ...] = (
    {Context.INTERCEPT: (1,)},
    {Context.IS_BASKET: (1,), Context.BASKET_SIZE: (0, _MAX_LOG_LENGTH)},
    {
        Context.INTERCEPT: (1,),
        Context.HAS_HISTORY: (1,),
        Context.TIME_GAP: (np.log(MIN_TIME_GAP / HOUR) / 4, _MAX_TIME_GAP_FEATURE),
        Context.IN_SESSION: (-0.5, 0.5),
        Context.HISTORY_LENGTH: (np.log(2) / 2 - 1.5, _MAX_LOG_LENGTH - 1.5),
        Context.REPEAT_RATE: (0, 2),
        Context.LAST_BASKET_SIZE: (0, _MAX_LOG_LENGTH),
    },
)


def build_extreme_contexts() -> Floats:
    """Return contexts whose convex hull holds every request's: (context_count, CONTEXT_WIDTH)."""
    corners = [product(*(ranges.get(f, (0,)) for f in Context)) for ranges in _CONTEXT_RANGES]
    return np.array(list(chain.from_iterable(corners)), np.float32)


@kernel
def get_recent_baskets(histories: Histories, user: int, items: ItemMatrices) -> UserBaskets:
    """Group the user's recent events into baskets, omitting items that have no embedding."""
    start, end = histories.recent_starts[user], histories.offsets[user + 1]
    item, time = np.empty(end - start, np.int32), np.empty(end - start, np.int64)
    weight, count = np.empty(end - start, np.float32), 0
    for event in range(start, end):
        if get_learned_columns(items, histories.item[event])[0] != 0:
            item[count], time[count] = histories.item[event], histories.time[event]
            weight[count] = histories.weight[event]
            count += 1
    return group_baskets(item[:count], time[:count], weight[:count])


@kernel
def compute_time_gap(histories: Histories, user: int, timestamp: int, bounds: Ints) -> int:
    """Return the time since the user's last event, clipped to the range `bounds` of training.

    It is rounded to half a doubling, so that a list does not change between its pages.
    """
    end = histories.offsets[user + 1]
    last_time = histories.time[end - 1] if end > histories.recent_starts[user] else 0
    gap = min(max(timestamp - last_time, bounds[0]), bounds[1])
    return int(MIN_TIME_GAP * 2 ** (np.rint(2 * np.log2(gap / MIN_TIME_GAP)) / 2))


@kernel
def fill_context_features(
    features: Floats, baskets: UserBaskets, time_gap: int, is_basket: bool
) -> None:
    """Set one user's row of zeros, `features`. Each value is scaled to about unit size."""
    event_count = len(baskets.item)
    if not event_count:
        features[Context.INTERCEPT] = 1
        return
    last_basket_size = min(np.log(baskets.starts[-1] - baskets.starts[-2]) / 2, _MAX_LOG_LENGTH)
    if is_basket:
        features[Context.IS_BASKET] = 1
        features[Context.BASKET_SIZE] = last_basket_size
        return
    repeat_count = event_count - deduplicate_keys(baskets.item.astype(np.int64))
    features[Context.INTERCEPT] = features[Context.HAS_HISTORY] = 1
    features[Context.TIME_GAP] = min(np.log(time_gap / HOUR) / 4, _MAX_TIME_GAP_FEATURE)
    features[Context.IN_SESSION] = 0.5 if time_gap < SESSION_TIMEOUT else -0.5
    features[Context.HISTORY_LENGTH] = min(np.log1p(event_count) / 2, _MAX_LOG_LENGTH) - 1.5
    features[Context.REPEAT_RATE] = 2 * repeat_count / (event_count + 2)
    features[Context.LAST_BASKET_SIZE] = last_basket_size
