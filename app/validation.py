"""The types that define a valid event, item or user, for HTTP, file import and the library."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import orjson
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    with_config,
)
from pydantic_core import PydanticCustomError, core_schema

from pgcn import times
from pgcn.model.data.contexts import ContextValues
from pgcn.model.features.content import MAX_PATH_LENGTH
from pgcn.model.ranking.catalog import EMBEDDING_DTYPE

MAX_BATCH = 10_000
MAX_ATTRIBUTE_BYTES = 64 * 1024
MAX_EMBEDDING_WIDTH = 4096
MAX_PROPERTY_BYTES = 8 * 1024
MAX_FLAT_FIELDS = 32
MAX_FLAT_BYTES = 2 * 1024
DEFAULT_TYPE = "view"
# As seconds this is the year 5138, and as milliseconds 1973.
FIRST_MILLISECOND_TIMESTAMP = 10**11

_MAX_TIMESTAMP = FIRST_MILLISECOND_TIMESTAMP * times.SECOND
_DETAIL_FIELDS = ("price", "order_id", "recommendation_id", "properties", "context")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_NO_CONTROL_CHARACTER = r"[^\x00-\x1f\x7f-\x9f]"
_FLAT_FIELD_NAME = re.compile(f"{_NO_CONTROL_CHARACTER}{{1,64}}")


def _build_free_text_schema(max_length: int) -> GetPydanticSchema:
    schema = core_schema.custom_error_schema(
        core_schema.str_schema(max_length=max_length, pattern=r"^[^\x00]*$", strict=True),
        custom_error_type="text",
        custom_error_message=f"must be text of at most {max_length} characters, "
        "with no NUL or lone surrogates",
    )
    return GetPydanticSchema(lambda _source, _handler: schema)


def _build_text_schema(
    max_length: int, *, integers: bool = False, is_label: bool = False
) -> GetPydanticSchema:
    # In lower case İ is two characters. They count as one, so that what is stored stays valid.
    label_pattern = rf"^(i\u0307|{_NO_CONTROL_CHARACTER}){{1,{max_length}}}$"
    variants: list[Any] = [
        core_schema.str_schema(
            min_length=1,
            max_length=2 * max_length if is_label else max_length,
            pattern=label_pattern if is_label else f"^{_NO_CONTROL_CHARACTER}*$",
            to_lower=is_label,
            strip_whitespace=is_label,
            strict=True,
        )
    ]
    if integers:
        integer = core_schema.int_schema(strict=True)
        digits = core_schema.no_info_after_validator_function(str, integer)
        variants.append(core_schema.chain_schema([digits, variants[0]]))
    schema = core_schema.union_schema(
        variants,
        mode="left_to_right",
        auto_collapse=False,
        custom_error_type="text",
        custom_error_message=f"must be text of 1 to {max_length} characters, "
        "with no control characters or lone surrogates",
    )
    return GetPydanticSchema(lambda _source, _handler: schema)


def build_validation_error(message: str) -> PydanticCustomError:
    """Build the error that a pydantic validator raises to report `message` verbatim."""
    return PydanticCustomError("invalid", message)  # type: ignore[arg-type,unused-ignore]


def parse_event_timestamp(value: object) -> int:
    """Like `parse_timestamp`, but reject a time more than one day in the future."""
    timestamp = parse_timestamp(value)
    if timestamp > times.now() + times.DAY:
        raise build_validation_error("is more than a day ahead")
    return timestamp


def parse_timestamp(value: object) -> int:
    """Parse ISO 8601, Unix seconds or Unix milliseconds to microseconds, and check the range."""
    try:
        timestamp = to_microseconds(value)
    except ValueError, TypeError, OverflowError:
        raise build_validation_error("must be ISO 8601, or Unix seconds or milliseconds") from None
    if timestamp < 0:
        raise build_validation_error("is before 1970")
    if timestamp > _MAX_TIMESTAMP:
        raise build_validation_error("is too far ahead")
    return timestamp


def to_microseconds(value: Any) -> int:
    """Convert a datetime, ISO 8601 text or a Unix time to microseconds, with no range check."""
    if isinstance(value, datetime):
        return times.from_datetime(value)
    if isinstance(value, str):
        try:
            if _COMPACT_DATE.fullmatch(value):
                raise ValueError
            value = float(value)
        except ValueError:
            return times.from_datetime(datetime.fromisoformat(value))
    if isinstance(value, bool):
        raise TypeError
    scale = times.SECOND if value < FIRST_MILLISECOND_TIMESTAMP else 1000
    return round(value * scale)  # type: ignore[no-any-return]


def _validate_object(value: dict[str, Any], max_bytes: int) -> dict[str, Any]:
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except ValueError, RecursionError:
        raise build_validation_error("must be plain JSON: finite numbers and valid text") from None
    if size > max_bytes:
        raise build_validation_error(f"must be at most {max_bytes // 1024} KiB of JSON")
    if _get_depth(value) > 16:
        raise build_validation_error("must be nested at most 16 deep")
    return value


def _validate_attributes(value: dict[str, Any]) -> dict[str, Any]:
    _validate_object(value, MAX_ATTRIBUTE_BYTES)
    if _get_max_path_length(value) > MAX_PATH_LENGTH:
        raise build_validation_error(
            f"must have names of at most {MAX_PATH_LENGTH} characters, "
            "counting the whole dotted path of a nested attribute"
        )
    return value


def _encode_embedding(values: object) -> bytes:
    if not isinstance(values, list) or not set(map(type, values)) <= {int, float}:
        raise build_validation_error("must be an array of numbers")
    if len(values) > MAX_EMBEDDING_WIDTH:
        raise build_validation_error(
            f"must have at most {MAX_EMBEDDING_WIDTH} numbers, and has {len(values)}"
        )
    with suppress(OverflowError), np.errstate(over="ignore"):
        if np.isfinite(vector := np.array(values, EMBEDDING_DTYPE)).all():
            return vector.tobytes()
    raise build_validation_error("must have only finite numbers within the range of float32")


def _get_max_path_length(value: object, prefix_length: int = 0) -> int:
    """The length of the longest dotted path, without building any."""
    if isinstance(value, dict):
        lengths = (
            _get_max_path_length(v, prefix_length + len(str(k)) + 1) for k, v in value.items()
        )
    else:
        children = value if isinstance(value, list) else ()
        lengths = (_get_max_path_length(child, prefix_length) for child in children)
    return max(lengths, default=prefix_length - 1)


def _get_depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        level = [child for n in level for child in (n.values() if isinstance(n, dict) else n)]  # type: ignore[attr-defined,unused-ignore]
        depth += 1
    return depth


def validate_flat_object(value: Mapping[str, Any]) -> ContextValues:
    """Check a context or a user's attributes, and drop the nulls. Raises `ValueError`."""
    present = {name: scalar for name, scalar in value.items() if scalar is not None}
    if len(present) > MAX_FLAT_FIELDS:
        raise build_validation_error(f"must have at most {MAX_FLAT_FIELDS} fields")
    for name, scalar in present.items():
        if not _FLAT_FIELD_NAME.fullmatch(name):
            raise build_validation_error(
                "must have names of 1 to 64 characters, with no control characters"
            )
        if not (
            isinstance(scalar, str) or (isinstance(scalar, int | float) and abs(scalar) < 1e18)
        ):
            raise build_validation_error(
                f"must be flat, and {name!r} is not text, true, false or a number within ±1e18"
            )
    try:
        size = len(orjson.dumps(present))
    except orjson.JSONEncodeError:
        raise build_validation_error("must have no lone surrogates") from None
    if size > MAX_FLAT_BYTES:
        raise build_validation_error(f"must be at most {MAX_FLAT_BYTES // 1024} KiB of JSON")
    return present


def serialize_flat_object(values: ContextValues | None) -> str | None:
    """Serialize a result of `validate_flat_object` with sorted names, or to None if it is empty."""
    return orjson.dumps(values, option=orjson.OPT_SORT_KEYS).decode() if values else None


def parse_flat_object(text: str | None) -> ContextValues:
    """Invert `serialize_flat_object`."""
    return orjson.loads(text) if text else {}


def truncate_fields(value: Any) -> Any:
    """Keep a dict's first 20 keys. It is invalid anyway, and a million errors take seconds."""
    return dict(islice(value.items(), 20)) if type(value) is dict and len(value) > 20 else value


TruncateFields = BeforeValidator(truncate_fields)
Id = Annotated[str, _build_text_schema(256, integers=True)]
EventType = Annotated[str, _build_text_schema(64, is_label=True)]
Timestamp = Annotated[
    int,
    PlainValidator(parse_event_timestamp),
    WithJsonSchema({"type": ["string", "number"], "examples": ["2026-03-01T10:00:00Z"]}),
]
Value = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Title = Annotated[str, _build_free_text_schema(1000)]
Description = Annotated[str, _build_free_text_schema(65_536)]
Url = Annotated[str, _build_free_text_schema(8192)]
Embedding = Annotated[
    bytes,
    PlainValidator(_encode_embedding),
    WithJsonSchema({"type": "array", "items": {"type": "number"}, "maxItems": MAX_EMBEDDING_WIDTH}),
]
Categories = Annotated[list[Id], Field(max_length=100, fail_fast=True)]
Attributes = Annotated[dict[str, Any], AfterValidator(_validate_attributes)]
Properties = Annotated[
    dict[str, Any], AfterValidator(lambda value: _validate_object(value, MAX_PROPERTY_BYTES))
]
FlatObject = Annotated[
    dict[str, Any],
    AfterValidator(validate_flat_object),
    WithJsonSchema(
        {
            "type": "object",
            "maxProperties": MAX_FLAT_FIELDS,
            "additionalProperties": {"type": ["string", "number", "boolean", "null"]},
        }
    ),
]


@with_config(ConfigDict(extra="forbid"))
class EventFields(TypedDict):
    """One interaction of a user with an item."""

    user_id: Id
    item_id: Id
    type: NotRequired[EventType | None]
    timestamp: NotRequired[Timestamp | None]
    value: NotRequired[Value | None]
    event_id: NotRequired[Id | None]
    price: NotRequired[Value | None]
    order_id: NotRequired[Id | None]
    recommendation_id: NotRequired[Id | None]
    properties: NotRequired[Properties | None]
    context: NotRequired[FlatObject | None]


@with_config(ConfigDict(extra="forbid"))
class ItemChange(TypedDict):
    """An omitted field keeps its value."""

    title: NotRequired[Title | None]
    categories: NotRequired[Categories]
    available: NotRequired[StrictBool]
    attributes: NotRequired[Attributes]
    description: NotRequired[Description | None]
    url: NotRequired[Url | None]
    image_url: NotRequired[Url | None]
    embedding: NotRequired[Embedding | None]


class ItemFields(ItemChange):
    """An item of the catalogue. An omitted field keeps its value."""

    item_id: Id


@with_config(ConfigDict(extra="forbid"))
class UserFields(TypedDict):
    """A user with all of their attributes."""

    user_id: Id
    attributes: FlatObject


class Event(NamedTuple):
    """An event as it is stored. `EventFields` is the same event in JSON."""

    user_id: str
    item_id: str
    type: str
    timestamp: int | None = None  # If None, the store assigns one.
    value: float | None = None
    event_id: str | None = None
    price: float | None = None
    order_id: str | None = None
    recommendation_id: str | None = None
    properties: str | None = None  # as `serialize_properties` writes them
    context: str | None = None  # as `serialize_flat_object` writes it

    def as_json(self) -> dict[str, Any]:
        """Return the inverse of `parse_events`, omitting the `_DETAIL_FIELDS` that are None."""
        utc_time = None if self.timestamp is None else times.to_datetime(self.timestamp)
        fields = self._asdict() | {
            "timestamp": utc_time and utc_time.isoformat().replace("+00:00", "Z"),
            "properties": self.properties and json.loads(self.properties),
            "context": parse_flat_object(self.context) or None,
        }
        return {k: v for k, v in fields.items() if v is not None or k not in _DETAIL_FIELDS}


def serialize_properties(properties: dict[str, Any] | None) -> str | None:
    """Serialize an event's properties as compact JSON."""
    return None if properties is None else _to_json(properties)


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


_validate_events: Callable[[object], list[EventFields]] = TypeAdapter(
    Annotated[list[Annotated[EventFields, TruncateFields]], Field(fail_fast=True)]
).validate_python


def parse_events(payloads: object) -> list[Event]:
    """Validate a list of JSON events. Raises `ValidationError`, located by index and field."""
    return [
        Event(
            fields["user_id"],
            fields["item_id"],
            fields.get("type") or DEFAULT_TYPE,
            fields.get("timestamp"),
            fields.get("value"),
            fields.get("event_id"),
            fields.get("price"),
            fields.get("order_id"),
            fields.get("recommendation_id"),
            serialize_properties(fields.get("properties")),
            serialize_flat_object(fields["context"]) if "context" in fields else None,
        )
        for fields in _validate_events(payloads)
    ]


class Rejection(NamedTuple):
    """Why one event of a batch cannot be stored."""

    position: int
    field: str | None
    detail: str
    reason: str  # a low-cardinality label for metrics, with no client text


def partition_events(payloads: list[Any]) -> tuple[dict[int, Event], list[Rejection]]:
    """Return the valid events by position, and the first error of each invalid one."""
    with suppress(ValidationError):
        return dict(enumerate(parse_events(payloads))), []
    events, rejections = {}, []
    for position, fields in enumerate(payloads):
        try:
            (events[position],) = parse_events([fields])
        except ValidationError as error:
            rejections.append(_build_rejection(position, error))
    return events, rejections


def _build_rejection(position: int, error: ValidationError) -> Rejection:
    details = error.errors(include_url=False)
    # A misspelled field is also reported as missing, but the unknown name is the cause.
    detail = next((entry for entry in details if entry["type"] == "extra_forbidden"), details[0])
    field = str(detail["loc"][1])[:100] if detail["loc"][1:] else None
    if field is None:
        return Rejection(position, None, detail["msg"], "not an event")
    if field not in Event._fields:
        return Rejection(position, field, "unknown field", "unknown field")
    error_kind = "missing" if detail["type"] == "missing" else "invalid"
    return Rejection(position, field, detail["msg"], f"{error_kind} {field}")


def assign_idempotency_ids(
    events: list[Event], batch_name: str, first_position: int = 0
) -> list[Event]:
    """Give each event with no timestamp and no id the id `batch_name/position`."""
    return [
        event._replace(event_id=f"{batch_name}/{position}")
        if event.timestamp is None and event.event_id is None
        else event
        for position, event in enumerate(events, first_position)
    ]
