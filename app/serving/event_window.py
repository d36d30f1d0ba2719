"""A worker's copy of the newest events, from which it builds the graph of the live paths."""

import time
from collections.abc import Sequence

import numpy as np
from sqlalchemy import Connection

from pgcn.model.arrays import Array, Ints
from pgcn.model.data.contexts import ContextTable, encode_contexts
from pgcn.model.data.dataset import Events, align_orders, encode_order_ids, encode_values
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.vocabulary import LabelEncoder, hash_ids
from pgcn.model.features.event_graph import MAX_GRAPH_EVENTS, EventGraph, build_event_graph
from pgcn.model.ranking.correction_model import CorrectionModel
from pgcn.model.ranking.item_index import ItemIndex
from pgcn.serving.time_budget import TimeBudget
from pgcn.store import dataset_loader
from pgcn.store.state import StoreState


def compute_user_keys(user_ids: Sequence[str]) -> Ints:
    """Return the key that each user has in a worker's `EventGraph`."""
    return hash_ids(user_ids).view(np.int64)


class EventWindow:
    """The newest MAX_GRAPH_EVENTS events, with the item rows of one model. It holds no user id."""

    def __init__(self, model: CorrectionModel, feedback_config: FeedbackConfig) -> None:
        self._model, self._feedback_config = model, feedback_config
        self._types, self._columns = LabelEncoder(), dict[str, Array]()
        self._last_event, self._edits = 0, -1
        self._budget = TimeBudget()  # The graph is rebuilt whole, so a large one less often.

    def is_stale(self, state: StoreState) -> bool:
        """Return whether `update` is due. After an edit, such as an erasure, it is due at once."""
        has_new_events = state.last_event > self._last_event
        return state.edits != self._edits or (has_new_events and self._budget.is_available)

    def update(self, connection: Connection, state: StoreState, index: ItemIndex) -> EventGraph:
        """Drop deleted events and read new ones. New items get rows by `index.assign_rows`."""
        columns, since = self._columns, self._model.min_timestamp
        if (is_edit := state.edits != self._edits) and len(columns.get("id", ())):
            after = int(columns["id"][0]) - 1
            remaining = dataset_loader.read_event_ids(connection, after, self._last_event, since)
            is_kept = np.isin(columns["id"], remaining)
            columns = {name: column[is_kept] for name, column in columns.items()}
        added = self._read_new_events(connection, state.last_event, index)
        self._columns = columns = {
            name: np.concatenate((columns.get(name, column[:0]), column))[-MAX_GRAPH_EVENTS:]
            for name, column in added.items()
        }
        self._last_event, self._edits = state.last_event, state.edits
        start_time = time.monotonic()
        graph = self._build_graph()
        if not is_edit:
            self._budget = self._budget.spend(start_time)
        return graph

    def _read_new_events(
        self, connection: Connection, last_event: int, index: ItemIndex
    ) -> dict[str, Array]:
        ids, columns, contexts = dataset_loader.read_newest_events(
            connection, self._last_event, last_event, self._model.min_timestamp, MAX_GRAPH_EVENTS
        )
        return {
            "id": ids,
            "user": compute_user_keys(columns.user_ids),
            "item": index.assign_rows(columns.item_ids),
            "time": np.array(columns.times, np.int64),
            "type": self._types.number(columns.types),
            "value": encode_values(columns.values),
            "order": encode_order_ids(columns.order_ids),
            "context": encode_contexts(self._model.fields, contexts),
        }

    def _build_graph(self) -> EventGraph:
        columns, fields = self._columns, self._model.fields
        user_keys, user = np.unique(columns["user"], return_inverse=True)
        events = Events(
            user.astype(np.int32),
            columns["item"],
            columns["time"].copy(),
            columns["type"],
            columns["value"],
            list(self._types),
            len(user_keys),
            np.arange(len(user)),
        )
        align_orders(events, columns["order"])
        contexts = ContextTable(fields, columns["context"])
        return build_event_graph(events, user_keys, self._feedback_config, contexts, fields)
