"""The feature schema: the name and the column of every input of the scorer.

A logit is Σ gate × candidate feature, and the gates are a linear map of the context features.
The correction's MLP reads the groups Context, Candidate and LivePath.
To add a feature, add a member here, and set its column in the module that computes its group.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum, auto

import numpy as np

from pgcn.model.arrays import Floats


class FeatureGroup(IntEnum):
    """A member's value is its column within the group."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Context(FeatureGroup):
    """Of the request. A first visit has only INTERCEPT, and a basket only the last two."""

    INTERCEPT = auto()
    HAS_HISTORY = auto()
    TIME_GAP = auto()
    IN_SESSION = auto()
    HISTORY_LENGTH = auto()
    REPEAT_RATE = auto()
    LAST_BASKET_SIZE = auto()
    IS_BASKET = auto()
    BASKET_SIZE = auto()


class Affinity(FeatureGroup):
    """The inner product of the item's direction with one of the user's embeddings."""

    NETWORK = auto()
    LAST_BASKET = auto()
    HISTORY = auto()


class Item(FeatureGroup):
    """The learned columns of hᵢ that follow its direction."""

    BIAS = auto()
    IS_TRAINED = auto()


class Popularity(FeatureGroup):
    """The last columns of hᵢ. A share is the log of the item's share of decayed counts."""

    SHARE_1_HOUR = auto()
    SHARE_6_HOURS = auto()
    SHARE_1_DAY = auto()
    SHARE_3_DAYS = auto()
    SHARE_14_DAYS = auto()
    SHARE_90_DAYS = auto()
    SHARE_ALL_TIME = auto()
    AGE = auto()
    IDLE_TIME = auto()
    DORMANCY = auto()
    CONSTANT = auto()


class Pair(FeatureGroup):
    """Of a user and an item that is in their history, or co-occurs with their basket."""

    IS_REPEAT = auto()
    BASKET_COUNT = auto()
    FREQUENCY_SHORT = auto()
    FREQUENCY_MEDIUM = auto()
    FREQUENCY_LONG = auto()
    BASKETS_SINCE_LAST = auto()
    IN_LAST_BASKET = auto()
    TIME_SINCE_LAST = auto()
    LAST_WEIGHT = auto()
    COOCCURS = auto()
    COOCCURRENCE_SUM = auto()
    COOCCURRENCE_MAX = auto()
    COOCCURRENCE_MEAN = auto()
    NETWORK_AFFINITY = auto()
    ITEM_REPEAT_RATE = auto()
    RECENT_POPULARITY = auto()
    ALL_TIME_POPULARITY = auto()


class Dislike(FeatureGroup):
    """Minus the item's similarity to those that the user has recently disliked in this way."""

    LOW_RATING = auto()
    EXPLICIT = auto()


class Candidate(FeatureGroup):
    """What the correction's MLP knows of a candidate, apart from the paths to it."""

    LOGIT = auto()  # before the correction, less that of the best unseen candidate
    IS_REPEAT = auto()
    SHARE_1_HOUR = auto()
    SHARE_1_DAY = auto()
    SHARE_14_DAYS = auto()
    SHARE_ALL_TIME = auto()


class LivePath(FeatureGroup):
    """The votes that an item gets along one live path, which fade over the span in the name."""

    USERS_1_DAY = auto()  # of the users who share the user's latest items
    USERS_30_DAYS = auto()
    USERS_ALL_TIME = auto()
    LONG_TERM_USERS_30_DAYS = auto()  # of those who share any of the user's recent items
    SESSIONS_1_DAY = auto()
    SESSIONS_ALL_TIME = auto()
    CONTENT = auto()
    CONTEXT = auto()


# The gates of all groups but Pair fold into hᵤ.
CANDIDATE_GROUPS: tuple[type[FeatureGroup], ...] = (Affinity, Item, Popularity, Pair, Dislike)

Schema = Mapping[str, Sequence[str]]


def _list_names(*groups: type[FeatureGroup]) -> list[str]:
    return [f"{group.__name__}.{feature.name}".lower() for group in groups for feature in group]


SCHEMA: Schema = {
    "context": _list_names(Context),
    "candidate": _list_names(*CANDIDATE_GROUPS),
    "correction_candidate": _list_names(Candidate, LivePath),
    # Here a path has its highest sum of votes.
    "correction_query": [*_list_names(Context, LivePath), "top_logit"],
}
CONTEXT_WIDTH, CANDIDATE_WIDTH, CORRECTION_CANDIDATE_WIDTH, CORRECTION_QUERY_WIDTH = map(
    len, SCHEMA.values()
)
POPULARITY_WIDTH, PAIR_WIDTH, PATH_WIDTH = len(Popularity), len(Pair), len(LivePath)

_FORMAT_2_CONTEXT = """
    context.intercept context.has_history context.time_gap context.in_session
    context.history_length context.repeat_rate context.last_basket_size context.is_basket
    context.basket_size
"""
_FORMAT_2_CANDIDATE = """
    affinity.network affinity.last_basket affinity.history item.bias item.is_trained
    popularity.share_1_hour popularity.share_6_hours popularity.share_1_day
    popularity.share_3_days popularity.share_14_days popularity.share_90_days
    popularity.share_all_time popularity.age popularity.idle_time popularity.dormancy
    popularity.constant pair.is_repeat pair.basket_count pair.frequency_short
    pair.frequency_medium pair.frequency_long pair.baskets_since_last pair.in_last_basket
    pair.time_since_last pair.last_weight pair.cooccurs pair.cooccurrence_sum
    pair.cooccurrence_max pair.cooccurrence_mean pair.network_affinity pair.item_repeat_rate
    pair.recent_popularity pair.all_time_popularity
"""


def get_columns(group: type[FeatureGroup]) -> slice:
    """Return the columns of `group` among all candidate features."""
    start = sum(map(len, CANDIDATE_GROUPS[: CANDIDATE_GROUPS.index(group)]))
    return slice(start, start + len(group))


def get_column(feature: FeatureGroup) -> int:
    """Return the column of `feature` among all candidate features."""
    return int(get_columns(type(feature)).start + feature)


def get_vector_column(feature: Popularity) -> int:
    """Return the column of `feature` in hᵤ and hᵢ, as a negative index."""
    return feature - POPULARITY_WIDTH


def get_stored_schema(stored: Schema) -> Schema:
    """Return a snapshot's schema. Format 2 stored none, and had the features listed here."""
    return stored or {
        "context": _FORMAT_2_CONTEXT.split(),
        "candidate": _FORMAT_2_CANDIDATE.split(),
    }


def align_weights(weights: Floats, stored: Schema, axes: Sequence[str]) -> Floats:
    """Reorder a snapshot's weights to SCHEMA. A feature that the snapshot lacks gets weight 0.

    Args:
        weights: An array whose leading axes follow `stored`.
        stored: The schema in the snapshot.
        axes: A key of SCHEMA, for each leading axis.
    """
    for axis, kind in enumerate(axes):
        columns = {name: column for column, name in enumerate(stored[kind])}
        padded = np.insert(weights, len(columns), 0, axis)
        weights = padded.take([columns.get(name, len(columns)) for name in SCHEMA[kind]], axis)
    return weights
