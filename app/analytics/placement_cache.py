"""A worker's cache of placements and their experiments, and the assignment of users to variants."""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from sqlalchemy import Connection
from xxhash import xxh3_64_intdigest

from pgcn.store.analytics import experiments, placements, report_keys
from pgcn.store.analytics.experiments import Experiment
from pgcn.store.analytics.placements import PlacementRecord
from pgcn.store.analytics.variant_options import resolve_options
from pgcn.store.database import Store


@dataclass(frozen=True, eq=False, slots=True)
class PlacementVariant:
    """A placement's options under one variant. Edits create new instances, so it is a cache key."""

    placement: str  # the placement's report key
    options: dict[str, Any]
    experiment: int | None = None
    variant: int = 0
    variant_name: str | None = None
    is_holdout: bool = False


class VariantAssigner:
    """Assigns users to variants by a hash of the user id and the experiment's name."""

    def __init__(self, name: str, weights: Sequence[float]) -> None:
        *cumulative_weights, total_weight = accumulate(weights)
        self._name, self._bounds = (
            name,
            [int(weight / total_weight * 2**64) for weight in cumulative_weights],
        )

    def assign_variant(self, user_id: str) -> int:
        """Return the index of the variant of `user_id`."""
        return bisect_right(self._bounds, xxh3_64_intdigest(f"{self._name}\n{user_id}".encode()))


class PlacementCache:
    """All placements and running experiments, reloaded when the store's edit count changes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._refresh_lock = threading.Lock()
        self._edit_count = 0
        self._by_name: dict[str, tuple[list[PlacementVariant], VariantAssigner | None]] = {}

    def __contains__(self, placement: str) -> bool:
        return placement in self._by_name

    def select_variant(self, placement: str, user_id: str | None) -> PlacementVariant:
        """Return the cached variant for `user_id`, or the control if it is None.

        Raises:
            NotFound: There is no such `placement`.
        """
        if not (entry := self._by_name.get(placement)):
            raise placements.build_not_found_error(placement)
        variants, assigner = entry
        return variants[assigner.assign_variant(user_id) if assigner and user_id else 0]

    @contextmanager
    def begin_edit(self) -> Iterator[Connection]:
        """Open a write transaction, and refresh after it. Other workers refresh periodically."""
        with self._store.write() as connection:
            yield connection
            # Roll back an edit that would leave a variant unable to serve.
            for experiment in experiments.list_running(connection):
                for variant in experiment.variants:
                    experiment.resolve_options(variant)
        self.refresh()

    def refresh(self) -> None:
        """Reload the placements and experiments if any has been edited."""
        with self._refresh_lock, self._store.read() as connection:
            if (edit_count := placements.get_edit_count(connection)) != self._edit_count:
                running = {
                    experiment.placement: experiment
                    for experiment in experiments.list_running(connection)
                }
                keys = report_keys.get_report_keys(connection)
                self._by_name = {
                    placement.name: _build_variants(
                        placement,
                        keys.get(placement.name, placement.name),
                        running.get(placement.name),
                    )
                    for placement in placements.list_placements(connection)
                }
                self._edit_count = edit_count


def _build_variants(
    placement: PlacementRecord, report_key: str, experiment: Experiment | None
) -> tuple[list[PlacementVariant], VariantAssigner | None]:
    if not experiment:
        return [PlacementVariant(report_key, placement.options)], None
    variants = [
        PlacementVariant(
            report_key,
            resolve_options(variant.options, experiment.base_options, placement.options),
            experiment.number,
            index,
            variant.name,
            variant.holdout,
        )
        for index, variant in enumerate(experiment.variants)
    ]
    return variants, VariantAssigner(
        experiment.name, [variant.weight for variant in experiment.variants]
    )
