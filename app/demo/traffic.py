"""The demo's placements, and three weeks of simulated visits to them.

No model generates these lists, and the experiment's lift is hard-coded. They populate the
dashboard, and do not predict a real shop's results.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

from pgcn import times
from pgcn.analytics.placement_cache import PlacementCache
from pgcn.analytics.serving_log_buffer import ServingLogBuffer
from pgcn.demo.catalog_data import PRODUCTS_BY_CATEGORY
from pgcn.demo.shop import build_purchase, get_complement_row
from pgcn.store.analytics import attribution, experiments, placements
from pgcn.store.analytics.experiments import VariantConfig
from pgcn.store.database import Store
from pgcn.store.events import event_log
from pgcn.validation import Event, ItemFields

_PLACEMENTS: dict[str, dict[str, Any]] = {
    "home": {"k": 8, "filter": "stock > 0", "max_per": {"family": 1}},
    "product-page": {"k": 6, "filter": "stock > 0", "max_per": {"family": 2}},
    "basket": {
        "k": 4,
        "filter": "stock > 0 AND price < 60",
        "boost": [{"filter": "margin > 0.4", "factor": 2}],
    },
}
_VARIANTS = [
    VariantConfig("best sellers", 1, {"strategy": "popular"}),
    VariantConfig("personal", 1, {}),
]
_DAY_COUNT, _VISIT_COUNT = 21, 5000
_CLICK_PROBABILITIES = {
    "best sellers": 0.07,
    "personal": 0.14,
    None: 0.25,
}  # by variant
_PURCHASE_PROBABILITY, _RETURN_PROBABILITY = 0.4, 0.06
_MINUTE = 60 * times.SECOND


def simulate_traffic(store: Store, items: list[ItemFields]) -> list[Event]:
    """Store the placements, an experiment and the visitors' events, and return the events."""
    now = times.now()
    start = now - _DAY_COUNT * times.DAY
    with store.write() as connection:
        for name, options in _PLACEMENTS.items():
            placements.upsert_placement(connection, name, options)
        name = "personal-against-best-sellers"
        experiments.start_experiment(connection, name, "home", _VARIANTS, simulated_since=start)
    simulator = _TrafficSimulator(store, items)
    visit_events = [
        event
        for number in range(_VISIT_COUNT)
        # The exponent makes traffic grow over time.
        for timestamp in [
            start + int((now - start - 10 * _MINUTE) * (number / _VISIT_COUNT) ** 0.85)
        ]
        for event in simulator.visit(f"visitor-{number + 1}", timestamp)
    ]
    simulator.serving_log.flush()
    with store.write() as connection:
        event_log.append_batches(connection, [visit_events])
    attribution.attribute_new_events(store, max_steps=len(visit_events))
    return visit_events


class _TrafficSimulator:
    def __init__(self, store: Store, items: list[ItemFields]) -> None:
        self.serving_log, self._placement_cache = ServingLogBuffer(store), PlacementCache(store)
        self._placement_cache.refresh()
        self._items, self._rng = items, Random(0)

    def visit(self, user_id: str, timestamp: int) -> Iterator[Event]:
        """Yield one visit's events. Each click leads to the next placement in `_PLACEMENTS`."""
        rows = self._sample_category(self._rng.randrange(len(PRODUCTS_BY_CATEGORY)), 8)
        for placement in _PLACEMENTS:
            variant = self._placement_cache.select_variant(placement, user_id)
            if variant.options.get("strategy") == "popular":
                rows = list(range(len(rows)))
            item_ids = [self._items[row]["item_id"] for row in rows[: variant.options["k"]]]
            list_id = self.serving_log.add(variant, user_id, timestamp, 0, item_ids)
            if self._rng.random() > _CLICK_PROBABILITIES[variant.variant_name]:
                return
            position = int(len(item_ids) * self._rng.random() ** 1.8)
            row, timestamp = rows[position], timestamp + _MINUTE
            yield Event(user_id, item_ids[position], "view", timestamp, recommendation_id=list_id)
            if self._rng.random() < _PURCHASE_PROBABILITY:
                purchase = build_purchase(user_id, self._items[row], timestamp + _MINUTE // 2)
                yield purchase
                if self._rng.random() < _RETURN_PROBABILITY:
                    yield purchase._replace(type="return", timestamp=timestamp + _MINUTE)
            rows = list(dict.fromkeys([get_complement_row(row), *self._sample_category(row, 6)]))

    def _sample_category(self, row: int, count: int) -> list[int]:
        category_rows = range(
            row % len(PRODUCTS_BY_CATEGORY), len(self._items) * 2 // 3, len(PRODUCTS_BY_CATEGORY)
        )
        return self._rng.sample(category_rows, count)
