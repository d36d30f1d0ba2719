"""Which items a user's events keep out of their list: the disliked ones, and the seen ones."""

from collections.abc import Collection

import numpy as np

from pgcn.model.arrays import Mask
from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import get_canonical_type
from pgcn.model.data.feedback import ImplicitFeedback


def has_seen_type(events: Events, seen_types: Collection[str]) -> Mask:
    """Return whether each event makes its item seen. With no `seen_types`, any event does."""
    is_seen = [
        not seen_types or get_canonical_type(name) in seen_types for name in events.type_names
    ]
    return np.array(is_seen, bool).take(events.type)


def find_excluding_events(
    events: Events, feedback: ImplicitFeedback, excludes_seen: bool, seen_types: Collection[str]
) -> Mask:
    """Return whether each event keeps its item out of its user's list."""
    return (
        feedback.disliked | has_seen_type(events, seen_types)
        if excludes_seen
        else feedback.disliked
    )
