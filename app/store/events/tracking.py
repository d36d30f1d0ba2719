"""Storing a tracker's events, sign-ins and order refunds, in the order sent.

A shopper controls their `anonymousId`. If it equals an account's id, a surrogate id replaces it, so
that an anonymous message never reads or changes an account.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection

from pgcn.store.events import event_log, identities, tombstones, users
from pgcn.store.events.event_log import AppendCounts
from pgcn.store.events.identities import Role
from pgcn.store.events.refunds import OrderRefund, build_refund_events
from pgcn.validation import Event, Rejection

TRANSACTION_SIZE = 5_000


class AnonymousEvent(Event):
    """An event whose `user_id` is the `anonymousId` of a message with no `userId`."""

    __slots__ = ()


class SignIn(NamedTuple):
    position: int
    visitor: str
    account: str
    timestamp: int | None
    message_id: str | None


@dataclass
class TrackingBatch:
    """The parsed contents of one tracker request."""

    steps: list[Event | SignIn | OrderRefund] = field(default_factory=list)
    roles: set[tuple[Role, str]] = field(default_factory=set)
    rejections: list[Rejection] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # the reason for each ignored message

    @property
    def size(self) -> int:
        """The cost of storing the batch, in events."""
        return sum(map(_get_step_size, self.steps)) or 1

    def split(self) -> Iterator[TrackingBatch]:
        """Yield sub-batches for one short transaction each. All share `rejections`."""
        sub_batch, size = TrackingBatch([], self.roles, self.rejections), 0
        for step in self.steps:
            if size >= TRANSACTION_SIZE and not _is_same_order(sub_batch.steps[-1], step):
                yield sub_batch
                sub_batch, size = TrackingBatch([], set(), self.rejections), 0
            sub_batch.steps.append(step)
            size += _get_step_size(step)
        yield sub_batch


def _get_step_size(step: Event | SignIn | OrderRefund) -> int:
    return 1 if isinstance(step, Event) else 100


def _is_same_order(step: object, next_step: object) -> bool:
    if not (isinstance(step, Event) and isinstance(next_step, Event) and step.order_id):
        return False
    return (step.user_id, step.order_id) == (next_step.user_id, next_step.order_id)


def apply_batch(connection: Connection, batch: TrackingBatch) -> AppendCounts:
    """Store the steps of `batch`. Those that fail are added to its `rejections`."""
    identities.record_roles(connection, batch.roles)
    surrogate_ids = _map_surrogate_ids(connection, batch)
    pending = _EventBuffer(connection)
    for step in batch.steps:
        if isinstance(step, Event):
            pending.add(_isolate_event(connection, step, surrogate_ids))
        elif isinstance(step, SignIn):
            surrogate_id = surrogate_ids.get(step.visitor)
            pending.flush_if_contains(surrogate_id or step.visitor)
            batch.rejections += _apply_sign_in(connection, step, surrogate_id)
        else:
            template = _isolate_event(connection, step.template, surrogate_ids)
            pending.flush_if_contains(template.user_id)
            refunds = build_refund_events(connection, step._replace(template=template))
            for refund in refunds:
                pending.add(refund)
            if not refunds:
                detail = "names no purchase of this user, and the message names no product"
                batch.rejections.append(
                    Rejection(step.position, "properties.order_id", detail, "unknown order")
                )
    return pending.flush()


def _map_surrogate_ids(connection: Connection, batch: TrackingBatch) -> dict[str, str]:
    """Return a surrogate id for each anonymous id of `batch` that equals an account's id."""
    anonymous_ids = set()
    for step in batch.steps:
        match step:
            case (
                AnonymousEvent(user_id=anonymous_id)
                | OrderRefund(template=AnonymousEvent(user_id=anonymous_id))
                | SignIn(visitor=anonymous_id)
            ):
                anonymous_ids.add(anonymous_id)
    accounts = identities.find_accounts(connection, anonymous_ids)
    return {account: identities.derive_surrogate_id(connection, account) for account in accounts}


def _isolate_event(connection: Connection, event: Event, surrogate_ids: dict[str, str]) -> Event:
    """Return `event`, under its surrogate id if it is anonymous and has one."""
    if not (isinstance(event, AnonymousEvent) and event.user_id in surrogate_ids):
        return event
    if (
        tombstones.resolve_owners(connection, [event], anonymous_ids=()).get(event, event.user_id)
        is None
    ):
        return Event(*event)  # It was erased under this id, so `append_batches` discards it.
    return event._replace(user_id=surrogate_ids[event.user_id])


class _EventBuffer:
    """Buffers events for one append, until a step needs to read them from the store."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._events: list[Event] = []
        self._users: set[str] = set()
        self._anonymous_ids: set[str] = set()
        self._sent_count = self._accepted_count = 0

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._users.add(event.user_id)
        if isinstance(event, AnonymousEvent):
            self._anonymous_ids.add(event.user_id)

    def flush_if_contains(self, user_id: str) -> None:
        if user_id in self._users:
            self.flush()

    def flush(self) -> AppendCounts:
        """Append the buffered events, and return the cumulative counts.

        An event with a used `event_id` counts as a duplicate, even if its content differs.
        """
        if self._events:
            (result,) = event_log.append_batches(
                self._connection,
                [self._events],
                skip_conflicts_in=[0],
                anonymous_ids=self._anonymous_ids,
            )
            self._sent_count += len(self._events)
            self._accepted_count += result.receipt.accepted
            self._events, self._users = [], set()
        return AppendCounts(self._accepted_count, self._sent_count - self._accepted_count)


def _apply_sign_in(
    connection: Connection, step: SignIn, surrogate_id: str | None
) -> list[Rejection]:
    """Merge the visitor's anonymous events. `surrogate_id` is set if the visitor is an account."""
    if not identities.find_with_role(connection, "visitor", [step.visitor]):
        detail = "was never sent as an anonymousId, so it may be an account"
        return [Rejection(step.position, "previousId", detail, "merge of an unknown id")]
    # A retry would merge the events of whoever has used that device since.
    if step.message_id and identities.find_with_role(connection, "sign-in", [step.message_id]):
        return []
    probe_event = Event(step.account, "", "", step.timestamp)
    owners = tombstones.resolve_owners(connection, [probe_event], anonymous_ids=())
    if not (account := owners.get(probe_event, step.account)):
        return []
    if surrogate_id:  # These events were stored before the id became an account's.
        users.move_anonymous_events(connection, step.visitor, surrogate_id)
    source = surrogate_id or step.visitor
    moved = users.merge_in_transaction(
        connection, source, account, step.timestamp, is_anonymous=True
    )
    if moved and step.message_id:
        identities.record_roles(connection, [("sign-in", step.message_id)])
    if surrogate_id and not moved:
        detail = "the anonymous id is an account's id, and has no anonymous events to merge"
        return [Rejection(step.position, None, detail, "merge of two accounts")]
    return []
