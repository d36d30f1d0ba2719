"""Prometheus metrics. Counters are summed over a host's workers; the rest come from the store."""

import os
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from sqlalchemy import Connection

from pgcn import times
from pgcn.analytics.reports import sum_metrics
from pgcn.errors import Unavailable
from pgcn.model.ranking.requests import ItemList
from pgcn.serving.recommender import Recommender
from pgcn.settings import Settings
from pgcn.store import registry, trainers
from pgcn.store.analytics import placement_metrics
from pgcn.store.database import Store
from pgcn.store.events import ingestion_errors
from pgcn.store.events.event_log import AppendCounts
from pgcn.store.state import read_state

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class ServiceMetrics:
    """The metrics that `/metrics` exposes."""

    def __init__(self, store: Store, recommender: Recommender, settings: Settings) -> None:
        self._worker_registry = worker_registry = CollectorRegistry()
        self._store_registry = CollectorRegistry()
        self._store_registry.register(_StoreCollector(store, recommender, settings))
        # A label lookup costs more than an increment, so lookups are cached.
        self._get_request_counter = cache(
            Counter(
                "pgcn_requests",
                "HTTP requests.",
                ["method", "route", "status"],
                registry=worker_registry,
            ).labels
        )
        self._get_latency_histogram = cache(
            Histogram(
                "pgcn_request_duration_seconds",
                "Time to answer a request.",
                ["method", "route"],
                buckets=_LATENCY_BUCKETS,
                registry=worker_registry,
            ).labels
        )
        events = Counter("pgcn_events", "Events posted.", ["outcome"], registry=worker_registry)
        self._accepted_events, self._duplicate_events = (
            events.labels("accepted"),
            events.labels("duplicate"),
        )
        recommendations = Counter(
            "pgcn_recommendations",
            "Lists for a user, by their first scored or popular item.",
            ["source"],
            registry=worker_registry,
        )
        self._recommendation_counters = {
            source: recommendations.labels(source) for source in ("pgcn", "popular")
        }
        self.count_dropped_lists = Counter(
            "pgcn_dropped_lists", "Lists that were served but not logged.", registry=worker_registry
        ).inc

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        """Record one HTTP request and its duration in `seconds`."""
        self._get_request_counter(method, route, status).inc()
        self._get_latency_histogram(method, route).observe(seconds)

    def count_events(self, counts: AppendCounts) -> None:
        """Record the accepted and duplicate events of one write."""
        self._accepted_events.inc(counts.accepted)
        if counts.duplicates:
            self._duplicate_events.inc(counts.duplicates)

    def count_recommendation(self, item_list: ItemList) -> None:
        """Count `item_list` under the source of its first scored or popular item."""
        for item in item_list["items"]:
            if item["source"] in self._recommendation_counters:
                self._recommendation_counters[item["source"]].inc()
                break

    def render(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        counters = self._worker_registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            MultiProcessCollector(counters := CollectorRegistry())  # type: ignore[no-untyped-call]
        return generate_latest(counters) + generate_latest(self._store_registry)


class _StoreCollector(Collector):
    def __init__(self, store: Store, recommender: Recommender, settings: Settings) -> None:
        self._store, self._recommender, self._settings = store, recommender, settings

    def collect(self) -> Iterator[Metric]:
        try:
            with self._store.read() as connection:
                state, runs = read_state(connection), registry.list_runs(connection)
                trainer_count = len(trainers.list_live_trainers(connection))
                families = [
                    *self._collect_ingestion_metrics(connection),
                    *_collect_placement_metrics(connection),
                ]
        except Unavailable:
            state = None
        is_up = state is not None and self._is_writable()
        yield GaugeMetricFamily("pgcn_store_up", "Whether the store takes reads and writes.", is_up)
        if state is None:
            return
        yield GaugeMetricFamily("pgcn_stored_events", "Events in the store.", state.events)
        yield from families
        yield GaugeMetricFamily("pgcn_trainers", "Trainers that are alive.", trainer_count)
        yield CounterMetricFamily(
            "pgcn_training_failures", "Runs that failed, died or were rejected.", state.failed_runs
        )
        serving_version = self._recommender.serving_version
        yield GaugeMetricFamily(
            "pgcn_model_version", "The serving model, or 0.", serving_version or 0
        )
        for run in runs:
            if run.version == serving_version and run.finished_at:
                age = (times.now() - run.finished_at) / times.SECOND
                duration = (run.finished_at - run.started_at) / times.SECOND
                yield GaugeMetricFamily("pgcn_model_age_seconds", "Since it was published.", age)
                yield GaugeMetricFamily("pgcn_training_duration_seconds", "Of its run.", duration)

    def _is_writable(self) -> bool:
        try:
            self._store.check_writable()
        except Unavailable:
            return False
        return True

    def _collect_ingestion_metrics(self, connection: Connection) -> Iterator[Metric]:
        rejected_events = CounterMetricFamily(
            "pgcn_rejected_events", "Events not stored, on all hosts.", labels=["outcome", "reason"]
        )
        for labels, event_count in ingestion_errors.get_total_counts(connection).items():
            rejected_events.add_metric(labels, event_count)
        unknown_type_events = GaugeMetricFamily(
            "pgcn_unknown_type_events", "Stored events of a type with no meaning.", labels=["type"]
        )
        for name, event_count in ingestion_errors.count_unknown_types(
            connection, self._settings.event_weights
        ).items():
            unknown_type_events.add_metric([name], event_count)
        yield from (rejected_events, unknown_type_events)


def _collect_placement_metrics(connection: Connection) -> Iterator[Metric]:
    """Yield the totals as gauges, because returns, erasure and retention decrease them."""
    by_placement = placement_metrics.sum_by_placement(connection)
    totals = {
        name: sum_metrics(placement_totals)
        for (name, is_deleted), placement_totals in by_placement.items()
        if not (is_deleted and (name, False) in by_placement)
    }
    for metric_name in ("lists", "clicks", "purchases", "revenue"):
        gauge = GaugeMetricFamily(
            f"pgcn_placement_{metric_name}",
            f"A placement's {metric_name}, on all hosts.",
            labels=["placement"],
        )
        for name, metrics in totals.items():
            gauge.add_metric([name], getattr(metrics, metric_name))
        yield gauge
