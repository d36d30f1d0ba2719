"""Traffic to run during an injected failure, and the totals to verify the store against."""

import threading
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import orjson
from sqlalchemy import select

from pgcn.store import schema
from pgcn.store.analytics import attribution, serving_log
from pgcn.store.events import aggregates
from pgcn.store.state import read_state
from tests.app.analytics.helpers import ShopClient, parse_success
from tests.processes import wait_until

# The serving log does not store a list's variant, so its length identifies it.
_VARIANT_BY_LENGTH = {4: "control", 2: "short"}
_VARIANTS = [{"name": name, "options": {"k": k}} for k, name in _VARIANT_BY_LENGTH.items()]
_METRIC_NAMES = ("lists", "clicks", "purchases", "revenue")


def build_order_message(user_id, item_id, price, order_id):
    """As Segment's libraries send it."""
    properties = {"order_id": order_id, "products": [{"product_id": item_id, "price": price}]}
    return {
        "type": "track",
        "event": "Order Completed",
        "userId": user_id,
        "messageId": order_id,
        "properties": properties,
    }


class Visit(NamedTuple):
    visitor: str
    account: str
    variant: str
    list_id: str
    item_id: str
    price: int


class TrafficGenerator:
    """Each visitor gets a list in an experiment, clicks, signs in and buys through Segment.

    Every request is retried until it succeeds.
    """

    def __init__(self, http):
        self.http, self.visits = http, []
        self.error_responses = set()  # (status code, Retry-After) pairs
        self._shop = ShopClient(http).set_up_shop()
        parse_success(self._shop.start_experiment(variants=_VARIANTS))
        self._visitor_numbers, self._stop_event = count(1), threading.Event()

    @contextmanager
    def running(self, client_count=4):
        with ThreadPoolExecutor(client_count) as executor:
            futures = [executor.submit(self._run_visits) for _ in range(client_count)]
            try:
                yield self
            finally:
                self._stop_event.set()
        for future in futures:
            future.result()

    def wait_for_visits(self, count=8):
        target_count = len(self.visits) + count
        wait_until(lambda: len(self.visits) >= target_count)

    def assert_counted_once(self, store, other_events=0, may_lose_lists=False):
        """Assert that each visit is stored and attributed exactly once.

        `may_lose_lists` is for a killed worker, which loses its buffered lists and their credit.
        """
        self._assert_stored_once(store, other_events)
        # It flushes the log, so it comes first.
        self._shop.get_report()
        attribution.attribute_new_events(store, max_steps=len(self.visits))
        logged = read_logged_lengths(store)
        credited = [visit for visit in self.visits if visit.list_id in logged]
        assert credited
        assert may_lose_lists or credited == self.visits

        expected = defaultdict(Counter)
        for length in logged.values():
            expected[_VARIANT_BY_LENGTH[length]].update(users=1, lists=1)
        for visit in credited:
            expected[visit.variant].update(clicks=1, purchases=1, revenue=visit.price)
        assert self._shop.get_variant_totals("users", *_METRIC_NAMES) == {
            name: tuple(counts[metric_name] for metric_name in ("users", *_METRIC_NAMES))
            for name, counts in expected.items()
        }
        report, totals = self._shop.get_report(), sum(expected.values(), Counter())
        assert [report[name] for name in _METRIC_NAMES] == [totals[name] for name in _METRIC_NAMES]
        second = report["positions"][1]
        assert (second["shown"], second["clicks"]) == (len(logged), len(credited))

        for visit in self.visits[:: len(self.visits) // 20 + 1]:
            assert self._shop.get_list(visit.visitor)["variant"] == visit.variant

    def _assert_stored_once(self, store, other_events):
        event = schema.events.c
        query = select(event.user_id, event.item_id, event.type, event.recommendation_id)
        aggregates.aggregate_new_events(store)
        with store.read() as connection:
            stored = Counter(map(tuple, connection.execute(query)))
            assert read_state(connection).events == stored.total()
        sent = [(visit.account, visit.item_id, "view", visit.list_id) for visit in self.visits]
        sent += [(visit.account, visit.item_id, "purchase", None) for visit in self.visits]
        assert [event for event in sent if stored[event] != 1] == []
        assert stored.total() == len(sent) + other_events

    def _run_visits(self):
        while not self._stop_event.is_set():
            number, item_list = wait_until(self._request_new_visitor_list)
            visitor, account = f"visitor-{number}", f"account-{number}"
            list_id, item_id = item_list["recommendation_id"], item_list["items"][1]["item_id"]
            order = build_order_message(account, item_id, number, f"order-{number}")
            sign_in = self._click_through_segment if number % 2 else self._click_and_merge
            messages = [*sign_in(visitor, account, item_id, list_id), order]
            self._retry_until_success("POST", "/v1/batch", json={"batch": messages})
            self.visits.append(
                Visit(visitor, account, item_list["variant"], list_id, item_id, number)
            )
            if number % 5 == 0:  # A report forces a roll-up, so more failures hit one.
                self._retry_until_success("GET", "/placements/home/report")

    def _click_through_segment(self, visitor, account, item_id, list_id):
        """Send an anonymous click, and return the messages that sign its visitor in."""
        click = {"event": "Product Viewed", "anonymousId": visitor, "messageId": visitor}
        properties = {"product_id": item_id, "recommendation_id": list_id}
        self._retry_until_success("POST", "/v1/track", json=click | {"properties": properties})
        return [{"type": "identify", "anonymousId": visitor, "userId": account}]

    def _click_and_merge(self, visitor, account, item_id, list_id):
        """Click and sign in through the native routes, which leaves no message to send."""
        click = {"user_id": visitor, "item_id": item_id, "recommendation_id": list_id}
        self._retry_until_success(
            "POST", "/interactions", json=click, headers={"Idempotency-Key": visitor}
        )
        self._retry_until_success("POST", f"/users/{account}/merge", json={"from_user_id": visitor})
        return []

    def _request_new_visitor_list(self):
        """Use a new visitor per attempt, as a list may be logged though its response is lost."""
        number = next(self._visitor_numbers)
        response = self.http.get(f"/users/visitor-{number}/recommendations?placement=home")
        return self._record_response(response) and (number, response.json())

    def _retry_until_success(self, method, path, **request):
        wait_until(lambda: self._record_response(self.http.request(method, path, **request)))

    def _record_response(self, response):
        if not response.is_success:
            self.error_responses.add((response.status_code, response.headers.get("Retry-After")))
        return response.is_success


def read_logged_lengths(store):
    """Return the length of each list in the serving log, by its `recommendation_id`."""
    with store.read() as connection:
        blocks = connection.execute(select(schema.serving_log)).all()
    return {
        serving_log.format_recommendation_id(block, index): len(
            serving_log.LoggedList(*fields).item_ids
        )
        for block, compressed in blocks
        for index, fields in enumerate(orjson.loads(zlib.decompress(compressed)))
    }
