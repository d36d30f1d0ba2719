"""A worker's buffer of served lists, and the batched writes that store them."""

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import Connection

from pgcn import times
from pgcn.analytics.placement_cache import PlacementVariant
from pgcn.errors import Unavailable
from pgcn.store.analytics import (
    assignments,
    attribution,
    experiments,
    placement_metrics,
    placement_sales,
    serving_log,
    trials,
    user_lists,
)
from pgcn.store.analytics.assignments import Assignment
from pgcn.store.analytics.placement_metrics import PlacementDay
from pgcn.store.analytics.trials import ExploredItem
from pgcn.store.analytics.user_lists import UserList
from pgcn.store.database import Store

logger = logging.getLogger(__name__)

# Sizes are in units of one item id's memory. A list costs its items plus this overhead.
_LIST_OVERHEAD = 30
_MAX_BLOCK_SIZE = 2_000
_MAX_TRANSACTION_SIZE = 20_000  # Small, since event writes wait for the same write lock.
_MAX_BUFFER_SIZE = 4_000_000
_MAX_CACHED_ITEMS = 1_000_000
_MAINTENANCE_MAX_STEPS = 100
_REPORT_MAX_STEPS = 10
_BACKFILL_MAX_STEPS = 4
_PRUNING_INTERVAL_SECONDS = 60

# variant, user_id, timestamp, offset and item_ids
_ServedList = tuple[PlacementVariant, str | None, int, int, list[str]]


@dataclass(slots=True)
class _Block:
    name: str
    day: int
    lists: list[_ServedList] = field(default_factory=list)
    user_lists: list[UserList] = field(default_factory=list)
    explored: list[ExploredItem] = field(default_factory=list)
    size: int = 0


class ServingLogBuffer:
    """Buffers served lists in memory, and writes them and their totals in batches."""

    def __init__(self, store: Store, on_dropped: Callable[[int], None] = lambda _: None) -> None:
        self._store, self._on_dropped = store, on_dropped
        self._buffer_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._blocks: deque[_Block] = deque()
        self._open_block: _Block | None = None
        self._in_flight: list[_Block] = []  # the leading blocks whose write has begun
        self._size = 0
        self._stored_items: dict[PlacementDay, set[str]] = {}
        self._next_pruning = 0.0

    def add(
        self,
        placement_variant: PlacementVariant,
        user_id: str | None,
        timestamp: int,
        offset: int,
        item_ids: list[str],
        has_rotation: bool = False,
        explored: Sequence[ExploredItem] = (),
    ) -> str:
        """Buffer a served list and return its recommendation id, without waiting for the store.

        If the buffer is full, the list is dropped and reported to `on_dropped`.

        Args:
            has_rotation: Whether to store the list under its user too, for `rotation` to read.
            explored: The items of the list that are on trial.
        """
        size, day = _LIST_OVERHEAD + len(item_ids), timestamp // times.DAY
        with self._buffer_lock:
            if self._size >= _MAX_BUFFER_SIZE:
                self._on_dropped(1)
                return "unlogged-" + serving_log.generate_block_id(timestamp)
            block = self._open_block
            if not block or block.size >= _MAX_BLOCK_SIZE or block.day != day:
                block = self._open_block = _Block(serving_log.generate_block_id(timestamp), day)
                self._blocks.append(block)
            block.lists.append((placement_variant, user_id, timestamp, offset, item_ids))
            if has_rotation and user_id and item_ids:
                block.user_lists.append(
                    UserList(user_id, timestamp, placement_variant.placement, offset, item_ids)
                )
            block.explored += explored
            block.size += size
            self._size += size
            return serving_log.format_recommendation_id(block.name, len(block.lists) - 1)

    def run_maintenance(self) -> None:
        """Flush the buffer, attribute new events, and periodically delete expired rows."""
        self.flush()
        attribution.attribute_new_events(self._store, _MAINTENANCE_MAX_STEPS)
        placement_sales.backfill_sales(self._store, _BACKFILL_MAX_STEPS)
        if time.monotonic() >= self._next_pruning:
            self._next_pruning = time.monotonic() + _PRUNING_INTERVAL_SECONDS
            serving_log.delete_expired_blocks(self._store)
            assignments.delete_finalized(self._store)

    def refresh_totals(self) -> None:
        """Do a bounded update before a report. If the store is unavailable, totals stay stale."""
        with suppress(Unavailable):
            self.flush()
            attribution.attribute_new_events(self._store, _REPORT_MAX_STEPS)
            placement_sales.backfill_sales(self._store, _BACKFILL_MAX_STEPS)

    def try_flush(self) -> None:
        """Flush, unless the store is unavailable."""
        with suppress(Unavailable):
            self.flush()

    def flush(self) -> None:
        """Write the buffered lists. After an error, the unwritten ones stay buffered."""
        with self._flush_lock:
            with self._buffer_lock:
                pending_blocks, self._open_block = deque(self._blocks), None
            while pending_blocks:
                # A failed write may have committed, so the retry must send the same blocks.
                self._in_flight = self._in_flight or _select_batch(pending_blocks)
                self._write(self._in_flight)
                with self._buffer_lock:
                    for _ in self._in_flight:
                        pending_blocks.popleft()
                        self._size -= self._blocks.popleft().size
                self._in_flight = []

    def close(self) -> None:
        """Flush, and report any lists that could not be written."""
        try:
            self.flush()
        finally:
            if lost_count := sum(len(block.lists) for block in self._blocks):
                self._on_dropped(lost_count)
                logger.warning("%s lists were served but could not be logged", lost_count)

    def _write(self, blocks: Sequence[_Block]) -> None:
        """Write `blocks` in one transaction, computing the summary before taking the write lock."""
        if sum(map(len, self._stored_items.values())) > _MAX_CACHED_ITEMS:
            self._stored_items.clear()
        with self._store.read() as connection:
            summary = _BatchSummary(connection, blocks)
            new_items = {
                key: placement_metrics.find_known_items(
                    connection, ids - self._stored_items.get(key, set())
                )
                for key, ids in summary.items.items()
            }
        with self._store.write() as connection:
            if serving_log.append_blocks(connection, summary.serialized_blocks):
                for placement_day, spans in summary.spans.items():
                    placement_metrics.add_lists(
                        connection, placement_day, spans, new_items[placement_day]
                    )
                experiments.add_totals(connection, summary.variant_lists)
                if summary.new_assignments:
                    assignments.insert_assignments(connection, summary.new_assignments)
                if lists := [each for block in blocks for each in block.user_lists]:
                    user_lists.append_lists(connection, lists)
                if explored := [item for block in blocks for item in block.explored]:
                    trials.add_exposure(connection, explored)
                attribution.attribute_pending_clicks(connection, summary.serialized_blocks)
        today = blocks[-1].day
        self._stored_items = {
            key: ids for key, ids in self._stored_items.items() if key[1] == today
        }
        for placement_day, item_ids in new_items.items():
            self._stored_items.setdefault(placement_day, set()).update(item_ids)


class _BatchSummary:
    """Serialized blocks, and the increments that they add to the stored totals."""

    def __init__(self, connection: Connection, blocks: Sequence[_Block]) -> None:
        self.serialized_blocks = {block.name: _serialize_block(block) for block in blocks}
        self.spans: dict[PlacementDay, Counter[tuple[int, int]]] = defaultdict(Counter)
        self.items: dict[PlacementDay, set[str]] = defaultdict(set)
        self.variant_lists: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
        self.new_assignments: list[Assignment] = []

        lists_by_variant_and_day: dict[tuple[PlacementVariant, int], list[_ServedList]] = (
            defaultdict(list)
        )
        for block in blocks:
            for served in block.lists:
                lists_by_variant_and_day[served[0], block.day].append(served)
        for (placement_variant, day), lists in lists_by_variant_and_day.items():
            if not placement_variant.is_holdout:
                *_, offsets, items = zip(*lists, strict=True)
                self.spans[placement_variant.placement, day].update(
                    zip(offsets, map(len, items), strict=True)
                )
                self.items[placement_variant.placement, day].update(*items)
            if placement_variant.experiment:
                self._add_to_experiment(
                    connection, placement_variant.experiment, placement_variant.variant, lists
                )

    def _add_to_experiment(
        self, connection: Connection, experiment_number: int, variant: int, lists: list[_ServedList]
    ) -> None:
        # A worker sees a stop only at its next refresh, so some lists are later than `end_time`.
        end_time = experiments.get_end_time(connection, experiment_number)
        before_end = [
            (user_id, timestamp) for _, user_id, timestamp, _, _ in lists if timestamp <= end_time
        ]
        exposures = [
            (user_id, experiment_number, variant, timestamp)
            for user_id, timestamp in before_end
            if user_id
        ]
        counts = {"lists": len(exposures), "anonymous_lists": len(before_end) - len(exposures)}
        self.variant_lists[experiment_number, variant].update(counts)
        self.new_assignments += assignments.find_new_assignments(connection, exposures)


def _select_batch(pending_blocks: Iterable[_Block]) -> list[_Block]:
    batch, size = [], 0
    for block in pending_blocks:
        batch.append(block)
        if (size := size + block.size) >= _MAX_TRANSACTION_SIZE:
            break
    return batch


def _serialize_block(block: _Block) -> bytes:
    return serving_log.serialize_lists(
        [
            (
                None if placement_variant.is_holdout else placement_variant.placement,
                placement_variant.experiment if user_id else None,
                offset,
                item_ids,
            )
            for placement_variant, user_id, _, offset, item_ids in block.lists
        ]
    )
