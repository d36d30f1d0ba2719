"""Translates the messages of Segment's tracking API. Names follow its e-commerce spec."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from hashlib import blake2b
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator, TypeAdapter, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from pgcn import times
from pgcn.model.data.event_types import get_canonical_type, is_known_type
from pgcn.store.events.orders import TRACKER_PREFIX
from pgcn.store.events.refunds import OrderRefund
from pgcn.store.events.tracking import AnonymousEvent, SignIn, TrackingBatch
from pgcn.validation import (
    Event,
    EventType,
    Id,
    Rejection,
    parse_timestamp,
    serialize_flat_object,
    validate_flat_object,
)

CallType = Literal["track", "identify", "alias", "page", "screen", "group"]

# Aliases beyond those of `get_canonical_type`. Verb-first names are from the older spec.
_EVENT_TYPE_BY_NAME = {
    "wishlist product added to cart": "cart",
    "product list filtered": "impression",
    "cart shared": "share",
    "added product": "cart",
    "removed product": "remove_from_cart",
    "clicked product": "click",
    "viewed product category": "impression",
    "return": "refund",
}
# These repeat products that other events have already reported.
_REDUNDANT_EVENTS = {
    "cart viewed",
    "checkout started",
    "checkout step viewed",
    "checkout step completed",
    "payment info entered",
    "order updated",
    "started order",
    "updated order",
}
_TYPES_WITH_QUANTITY = ("cart", "remove_from_cart", "purchase", "refund")
_TYPES_WITH_OPTIONAL_PRODUCT = ("impression", "share")
# A smaller difference between sentAt and the time of arrival is network latency.
_MIN_CLOCK_SKEW = 5 * times.SECOND

_JsonPath = tuple[str | int, ...]  # of a product, within `properties`
Number = Annotated[float, Field(ge=0, allow_inf_nan=False)]  # Trackers often send it as text.
# It may be any distance in the future until sentAt has corrected it.
ClientTimestamp = Annotated[
    int, PlainValidator(parse_timestamp, json_schema_input_type=str | float)
]


class _LenientModel(BaseModel, alias_generator=to_camel, validate_by_name=True):
    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, data: Any) -> Any:
        """Libraries send null or "" for what they were not given, and PHP [] for {}."""
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value not in (None, "", [])}


class Message(_LenientModel):
    """One call of Segment's spec. Its other fields are allowed, and not stored."""

    type: CallType | None = Field(None, description="Needed in a batch only.")
    user_id: Id | None = None
    anonymous_id: Id | None = None
    previous_id: Id | None = None
    message_id: Annotated[Id, Field(max_length=200)] | None = None
    event: str | None = None
    properties: dict[str, Any] = {}
    context: Any = Field(None, description="Only `locale` and `device.type` are stored.")
    timestamp: ClientTimestamp | None = None
    original_timestamp: datetime | None = None
    sent_at: datetime | None = None

    def serialize_context(self) -> str | None:
        """Return the event's context, without the fields that could identify a person."""
        context = self.context if isinstance(self.context, dict) else {}
        device = context.get("device")
        device_type = device.get("type") if isinstance(device, dict) else None
        with suppress(ValueError):  # A library's invalid context must not lose the event.
            fields = {"locale": context.get("locale"), "device_type": device_type}
            return serialize_flat_object(validate_flat_object(fields))
        return None

    def get_client_timestamp(self) -> int | None:
        """Return the time of the call by the sender's clock."""
        if self.timestamp is None and self.original_timestamp:
            return times.from_datetime(self.original_timestamp)
        return self.timestamp

    def compute_timestamp(self, received_at: int) -> int | None:
        """Return the time of the call, corrected by the offset of `sentAt` from `received_at`."""
        if (timestamp := self.get_client_timestamp()) is None:
            return None
        # A message with both fields has been corrected upstream, or sets its time explicitly.
        is_final = self.timestamp is not None and self.original_timestamp
        sent_at = times.from_datetime(self.sent_at) if self.sent_at and not is_final else -1
        if sent_at >= 0 and abs(received_at - sent_at) >= _MIN_CLOCK_SKEW:
            timestamp += received_at - sent_at
        elif self.timestamp is not None and timestamp > received_at + times.DAY:
            raise _MessageError("timestamp", "is more than a day ahead", "invalid timestamp")
        return min(max(timestamp, 0), received_at + times.DAY)


class _Product(_LenientModel):
    product_id: Id | None = None
    sku: Id | None = None
    id: Any = None
    price: Number | None = None
    quantity: Number | None = None
    rating: Number | None = None
    recommendation_id: Id | None = None


class _Properties(_LenientModel):
    order_id: Id | None = None
    recommendation_id: Id | None = None
    products: list[Any] = []


class _MessageError(Exception):
    def __init__(self, field: str | None, detail: str, reason: str) -> None:
        self.rejection_fields = field, detail, reason


def _validate_value(adapter: TypeAdapter[Any], value: Any, *json_path: str | int) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        first_error = error.errors(include_url=False)[0]
        path = [*json_path, *first_error["loc"][:1]]
        names = [part for part in path if isinstance(part, str)]
        reason = f"invalid {names[-1]}" if names else "not a message"
        raise _MessageError(".".join(map(str, path)) or None, first_error["msg"], reason) from None


def _build_missing_error(field: str) -> _MessageError:
    return _MessageError(field, "is missing", f"missing {field.rpartition('.')[2]}")


_MESSAGE_ADAPTER, _PRODUCT_ADAPTER = TypeAdapter(Message), TypeAdapter(_Product)
_PROPERTIES_ADAPTER = TypeAdapter(_Properties)
_ID_ADAPTER, _TYPE_ADAPTER = TypeAdapter[str](Id), TypeAdapter[str](EventType)
_AMOUNT_ADAPTER = TypeAdapter[float](Annotated[float, Field(allow_inf_nan=False)])


class MessageTranslator:
    """Builds a `TrackingBatch` from one request's messages, rejecting invalid ones singly."""

    def __init__(self, item_field: Literal["product_id", "sku"]) -> None:
        self.batch = TrackingBatch()
        self._item_field = item_field
        self._message_index = 0
        self._received_at = times.now()

    def add_message(self, raw_message: Any) -> None:
        """Append the steps of `raw_message` to `batch`, or record why it was rejected."""
        try:
            self._translate(_validate_value(_MESSAGE_ADAPTER, raw_message))
        except _MessageError as error:
            self._reject(error)
        self._message_index += 1

    def _reject(self, error: _MessageError) -> None:
        self.batch.rejections.append(Rejection(self._message_index, *error.rejection_fields))

    def _translate(self, message: Message) -> None:
        if not message.type:
            raise _build_missing_error("type")
        if not (user_id := message.user_id or message.anonymous_id):
            raise _MessageError("userId", "is missing, and so is anonymousId", "missing userId")
        timestamp = message.compute_timestamp(self._received_at)
        if message.user_id:
            self.batch.roles.add(("account", user_id))
        if message.anonymous_id:
            self.batch.roles.add(("visitor", message.anonymous_id))

        if message.type == "track":
            return self._translate_track(message, user_id, timestamp)
        if message.type == "alias" and not (message.previous_id and message.user_id):
            raise _build_missing_error("userId" if message.previous_id else "previousId")
        visitors = {"identify": message.anonymous_id, "alias": message.previous_id}
        if (visitor := visitors.get(message.type)) and visitor != user_id:
            sign_in = SignIn(self._message_index, visitor, user_id, timestamp, message.message_id)
            return self.batch.steps.append(sign_in)
        return self.batch.ignored.append(f"{message.type} call")

    def _translate_track(self, message: Message, user_id: str, timestamp: int | None) -> None:
        if not message.event:
            raise _build_missing_error("event")
        name = " ".join(message.event.lower().replace("_", " ").split())
        if name in _REDUNDANT_EVENTS:
            return self.batch.ignored.append("checkout step")
        event_type = _EVENT_TYPE_BY_NAME.get(name) or _EVENT_TYPE_BY_NAME.get(
            get_canonical_type(name), get_canonical_type(name)
        )
        raw_properties = message.properties
        if not is_known_type(event_type):
            if not (raw_properties.get("products") or _has_product_id(raw_properties)):
                return self.batch.ignored.append("no product")
            event_type = _validate_value(_TYPE_ADAPTER, message.event, "event")

        properties = _validate_value(_PROPERTIES_ADAPTER, raw_properties, "properties")
        template = (Event if message.user_id else AnonymousEvent)(
            user_id,
            "",
            event_type,
            timestamp,
            event_id=message.message_id and f"{TRACKER_PREFIX}{message.message_id}",
            order_id=properties.order_id,
            recommendation_id=properties.recommendation_id,
            context=message.serialize_context(),
        )
        if event_type == "purchase":
            template = template._replace(order_id=template.order_id or template.event_id)
        if event_type == "refund" and template.order_id and not template.event_id:
            # The store distinguishes the refunds of one order by `event_id`.
            template = template._replace(
                event_id=_derive_event_id(
                    *_get_sender(template), name, message.get_client_timestamp(), raw_properties
                )
            )
        if not (properties.products or _has_product_id(raw_properties)):
            if event_type == "refund" and template.order_id:
                # The total of a cancellation is the order's own, after discounts.
                total = None if "cancel" in name else _parse_refund_total(raw_properties)
                if total == 0:
                    return self.batch.ignored.append("refund of zero")
                return self.batch.steps.append(OrderRefund(self._message_index, template, total))
            if event_type in _TYPES_WITH_OPTIONAL_PRODUCT:
                return self.batch.ignored.append("no product")
            if event_type in ("purchase", "refund"):  # Its `id` would be that of the order.
                raise _build_missing_error("properties.products")
        lines: list[tuple[_JsonPath, Any]]
        lines = [(("products", index), line) for index, line in enumerate(properties.products)]
        events = self._build_product_events(template, lines or [((), raw_properties)])
        has_order_id = event_type == "purchase" and properties.order_id
        return self.batch.steps.extend(_assign_order_event_ids(events) if has_order_id else events)

    def _build_product_events(
        self, template: Event, lines: Sequence[tuple[_JsonPath, Any]]
    ) -> Iterator[Event]:
        for index, (json_path, line) in enumerate(lines):
            try:
                product = _validate_value(_PRODUCT_ADAPTER, line, "properties", *json_path)
                item_id = self._resolve_item_id(product, json_path)
            except _MessageError as error:
                self._reject(error)
                continue
            quantity = product.quantity if template.type in _TYPES_WITH_QUANTITY else None
            yield template._replace(
                item_id=item_id,
                value=product.rating if template.type == "rating" else quantity,
                price=product.price,
                event_id=template.event_id and f"{template.event_id}/{index}",
                recommendation_id=product.recommendation_id or template.recommendation_id,
            )

    def _resolve_item_id(self, product: _Product, json_path: _JsonPath) -> str:
        if self._item_field == "sku":
            item_id = product.sku
        elif not product.product_id and product.id is not None:  # The older spec uses `id`.
            item_id = _validate_value(_ID_ADAPTER, product.id, "properties", *json_path, "id")
        else:
            item_id = product.product_id or product.sku
        if not item_id:
            raise _build_missing_error(
                ".".join(map(str, ("properties", *json_path, self._item_field)))
            )
        return item_id


def _has_product_id(properties: dict[str, Any]) -> bool:
    return any(properties.get(key) not in (None, "") for key in ("product_id", "productId", "sku"))


def _parse_refund_total(properties: dict[str, Any]) -> float | None:
    """Return the refunded amount, which some shops send as a negative number."""
    for name in ("total", "revenue"):
        if properties.get(name) not in (None, ""):
            amount: float = _validate_value(_AMOUNT_ADAPTER, properties[name], "properties", name)
            return abs(amount)
    return None


def _get_sender(event: Event) -> tuple[str, ...]:
    """Return the user's part of a derived `event_id`. An anonymous one is never an account's."""
    return ("anonymous", event.user_id) if isinstance(event, AnonymousEvent) else (event.user_id,)


def _assign_order_event_ids(lines: Iterator[Event]) -> Iterator[Event]:
    """Derive each `event_id` from the order id and item id.

    A reloaded confirmation page resends its order under a new `messageId`.
    """
    occurrence_counts: Counter[str] = Counter()
    for line in lines:
        occurrence_counts[line.item_id] += 1
        name = _derive_event_id(*_get_sender(line), line.order_id, line.item_id)
        yield line._replace(event_id=f"{name}/{occurrence_counts[line.item_id]}")


def _derive_event_id(*content: object) -> str:
    return TRACKER_PREFIX + blake2b(repr(content).encode(), digest_size=16).hexdigest()
