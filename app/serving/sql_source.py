"""The pipeline's data source in the service: the SQL store."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.contexts import USER_PREFIX, ContextValues, encode_contexts, merge_context
from pgcn.model.data.dataset import Events
from pgcn.model.data.sequences import RECENT_EVENT_LIMIT
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.data_source import History, encode_histories
from pgcn.model.ranking.exposure import Impressions
from pgcn.model.ranking.item_index import ItemIndex
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.serving.event_window import compute_user_keys
from pgcn.store import catalog, histories, snapshots, user_attributes
from pgcn.store.analytics import user_lists


@dataclass(slots=True)
class SqlDataSource:
    """Implements `DataSource` on one connection."""

    connection: Connection
    model_version: int | None
    _prefetched: dict[str, History] = field(default_factory=dict)
    _attributes: dict[str, ContextValues | None] = field(default_factory=dict)

    def prefetch_histories(self, user_ids: Sequence[str]) -> set[str]:
        """Read the users' recent events in one statement, for all later calls.

        Returns:
            The users whose histories are too long to prefetch whole.
        """
        recent = histories.read_recent(self.connection, user_ids, RECENT_EVENT_LIMIT)
        self._prefetched = dict(zip(user_ids, recent, strict=True))
        return {
            user for user, events in self._prefetched.items() if len(events) == RECENT_EVENT_LIMIT
        }

    def read_histories(self, user_ids: Sequence[str], limit: int, index: ItemIndex) -> Events:
        if self._prefetched:
            return encode_histories([self._prefetched.get(user, ()) for user in user_ids], index)
        return encode_histories(histories.read_recent(self.connection, user_ids, limit), index)

    def read_item_events(self, user_id: str, rows: Ints, index: ItemIndex) -> Events:
        events = histories.read_item_events(self.connection, user_id, index.get_ids(rows))
        return encode_histories([events], index)

    def read_seen_items(self, user_id: str, types: Collection[str], index: ItemIndex) -> Ints:
        return index.get_rows(histories.read_seen_items(self.connection, user_id, types))

    def read_impressions(
        self, user_ids: Sequence[str], request: RecommendationRequest, timestamp: int
    ) -> Impressions:
        paged_placement = request.placement if request.offset else None
        return user_lists.read_impressions(self.connection, user_ids, timestamp, paged_placement)

    def read_user_vectors(self, user_ids: Sequence[str]) -> Mapping[str, Floats]:
        return snapshots.load_user_vectors(self.connection, self.model_version or 0, user_ids)

    def read_contexts(
        self, user_ids: Sequence[str], request_context: ContextValues | None, fields: Sequence[str]
    ) -> Ints:
        if not any(name.startswith(USER_PREFIX) for name in fields):
            user_ids = [""] * len(user_ids)  # Anonymous visitors need no statement.
        attributes = self.read_user_attributes(user_ids)
        return encode_contexts(fields, [merge_context(request_context, a) for a in attributes])

    def read_user_attributes(self, user_ids: Sequence[str]) -> Sequence[ContextValues]:
        if any(user and user not in self._attributes for user in user_ids):
            # One statement serves every group of a prefetched batch.
            batch_users = {*user_ids, *self._prefetched}
            stored = user_attributes.read_attributes(self.connection, batch_users)
            self._attributes |= dict.fromkeys(batch_users) | stored
        return [self._attributes.get(user) or {} for user in user_ids]

    def get_user_keys(self, user_ids: Sequence[str]) -> Ints:
        return compute_user_keys(user_ids)

    def read_titles(self, item_ids: Sequence[str]) -> Mapping[str, str]:
        return catalog.get_titles(self.connection, item_ids)

    def read_catalog_items(self, item_ids: Sequence[str]) -> Mapping[str, CatalogItem]:
        return catalog.get_catalog_items(self.connection, item_ids)
