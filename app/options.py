"""The options of a recommendation request, shared by the API, the export and the library."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import combinations
from math import inf
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    with_config,
)

from pgcn import times
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.ranking.attributes import CATEGORY, encode_scalar
from pgcn.model.ranking.catalog import TEXT_FIELDS
from pgcn.model.ranking.cursors import Cursor
from pgcn.model.ranking.filter_language import (
    MAX_LENGTH,
    Filter,
    build_membership_filter,
    join_filters,
    parse_filter,
)
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.validation import FlatObject, Id, TruncateFields, build_validation_error, parse_timestamp

MAX_K = 500
MAX_IDS = 1_000
MAX_BOOSTS = 10
MAX_CAPS = 5
MAX_PINS = 100
MAX_FIELDS = 50
MAX_EXPLORE = 50
COMMA_SEPARATED = "exclude", "category", "fields"


def _to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def split_commas(option: str, text: str, item_store: ItemFeatureStore) -> list[str]:
    """Split one value of a COMMA_SEPARATED option, unless the store has it with its commas."""
    if "," not in text:
        return [text]
    if option == "exclude":
        is_known = bool(
            item_store.index.get_rows([text.encode(errors="replace").decode()])[0] != UNKNOWN
        )
    elif option == "category":
        column, size = item_store.attributes[CATEGORY], len(item_store.listable.mask)
        is_known = bool(column.compare("=", (encode_scalar(text),), size).any())
    else:
        is_known = text in item_store.attributes
    parts = [stripped for part in text.split(",") if (stripped := part.strip())]
    return [text] if is_known or not parts else parts


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise build_validation_error(f"is not valid JSON: {error}") from None


def _parse_objects(value: Any) -> Any:
    value = _parse_json(value or "[]") if isinstance(value, str) else value
    return [value] if isinstance(value, dict) else value


def _parse_object(value: Any) -> Any:
    return _parse_json(value or "{}") if isinstance(value, str) else value


def _parse_caps(value: Any) -> Any:
    """Parse `family:1`, a list of such entries, or a JSON object."""
    entries = _to_list(value)
    if not (isinstance(entries, list) and all(isinstance(text, str) for text in entries)):
        return value
    if len(entries) == 1 and entries[0].startswith("{"):
        return _parse_json(entries[0])
    caps = [cap.strip().rpartition(":") for text in entries if text for cap in text.split(",")]
    if not all(name and limit.strip().isdecimal() and len(limit) < 10 for name, _, limit in caps):
        raise build_validation_error("must be an attribute and a number, such as family:1")
    return {name.strip(): int(limit) for name, _, limit in caps}


def _build_syntax_validator(parse: Callable[[str], object]) -> AfterValidator:
    def validate_syntax(text: str) -> str:
        try:
            _ = text.strip() and parse(text)
        except ValueError as error:
            raise build_validation_error(str(error)) from None
        return text if text.strip() else ""

    return AfterValidator(validate_syntax)


def _require_non_empty(text: str) -> str:
    if not text:
        raise build_validation_error("must not be empty")
    return text


def _get_period(rule: Schedule) -> tuple[float, float]:
    start, end = rule.get("starts_at"), rule.get("ends_at")
    return -inf if start is None else start, inf if end is None else end


def is_active(rule: Schedule, timestamp: int) -> bool:
    """Return whether a pin or a boost applies at `timestamp`."""
    start, end = _get_period(rule)
    return start <= timestamp < end


def _require_valid_period[Rule: Schedule](rule: Rule) -> Rule:
    start, end = _get_period(rule)
    if end <= start:
        raise build_validation_error("ends_at must be after starts_at")
    return rule


def _require_distinct_pins(pins: list[Pin]) -> list[Pin]:
    """Pins may share an item or a position only if their periods do not overlap."""
    for first, second in combinations(pins, 2):
        is_same_item = first["item_id"] == second["item_id"]
        if is_same_item or first["position"] == second["position"]:
            starts, ends = zip(_get_period(first), _get_period(second), strict=True)
            if max(starts) < min(ends):
                raise build_validation_error(
                    "pins one item twice" if is_same_item else "has two items at one position"
                )
    return pins


Ids = Annotated[list[Id], Field(max_length=MAX_IDS, fail_fast=True), BeforeValidator(_to_list)]
Offset = Annotated[int, Field(ge=0, le=10**9, description="How many to skip, for paging.")]
RequestTimestamp = Annotated[
    int,
    PlainValidator(parse_timestamp),
    PlainSerializer(lambda timestamp: times.to_datetime(timestamp).isoformat()),
    WithJsonSchema({"type": ["string", "number"], "examples": ["2026-03-01T10:00:00Z"]}),
]
FilterText = Annotated[str, Field(max_length=MAX_LENGTH), _build_syntax_validator(parse_filter)]


class Schedule(TypedDict):
    """A rule applies from `starts_at` until just before `ends_at`. Either may be omitted."""

    starts_at: NotRequired[RequestTimestamp | None]
    ends_at: NotRequired[RequestTimestamp | None]


@with_config(ConfigDict(extra="forbid"))
class Boost(Schedule):
    """Multiplies the odds of the items that match."""

    filter: Annotated[FilterText, AfterValidator(_require_non_empty)]
    factor: Annotated[float, Field(ge=1e-9, le=1e9)]


@with_config(ConfigDict(extra="forbid"))
class Pin(Schedule):
    """Puts an item at a position, counted from 1."""

    item_id: Id
    position: Annotated[int, Field(ge=1, le=10**6)]


class SavedOptions(BaseModel):
    """The options of a list that a placement can hold."""

    model_config = ConfigDict(extra="forbid")  # A misspelled option must not be ignored.

    k: int = Field(10, ge=1, le=MAX_K, description="How many items.")
    offset: Offset = 0
    exclude: Ids = Field([], description="Items to leave out.")
    category: Ids = Field([], description="Only items in any of these categories.")
    exclude_seen: bool = Field(True, description="For a user: leave out what they have seen.")
    explain: bool = Field(False, description="Add `reason` and `because` to the items.")
    at: RequestTimestamp | None = Field(
        None, description="The moment that the list is for, if not now."
    )
    filter: FilterText = Field("", description="Such as `price < 20 AND NOT category = 'sale'`.")
    boost: Annotated[
        list[Annotated[Boost, TruncateFields, AfterValidator(_require_valid_period)]],
        Field(max_length=MAX_BOOSTS, fail_fast=True),
        BeforeValidator(_parse_objects),
    ] = Field([], description="Multiplies the odds of the items that match a filter.")
    max_per: Annotated[
        dict[Id, Annotated[int, Field(ge=1, le=10**6)]],
        Field(max_length=MAX_CAPS),
        TruncateFields,
        BeforeValidator(_parse_caps),
    ] = Field({}, description="At most so many items for each value of an attribute.")
    pin: Annotated[
        list[Annotated[Pin, TruncateFields, AfterValidator(_require_valid_period)]],
        Field(max_length=MAX_PINS, fail_fast=True),
        BeforeValidator(_parse_objects),
        AfterValidator(_require_distinct_pins),
    ] = Field([], description="Items at fixed positions, counted from 1.")
    fields: Annotated[
        list[Id], Field(max_length=MAX_FIELDS, fail_fast=True), BeforeValidator(_to_list)
    ] = Field([], description="Attributes to return, or description, url and image_url.")
    strategy: Literal["pgcn", "popular", "latest"] = Field(
        "pgcn", description="What orders the items: the model, popularity, or the newest first."
    )
    diversity: float = Field(
        0, ge=0, le=1, description="Demotes items that are like those above them. Try 0.3."
    )
    novelty: float = Field(0, ge=0, le=1, description="Demotes items that everybody gets. Try 0.3.")
    rotation: float = Field(
        0, ge=0, le=1, description="Demotes items that this user lately saw and ignored. Try 0.3."
    )
    explore: int = Field(
        0,
        ge=0,
        le=MAX_EXPLORE,
        description="How many positions go to promising items that have had little exposure.",
    )
    min_score: float | None = Field(
        None, ge=-1, le=1, description="Ends the list below this score."
    )
    context: Annotated[FlatObject, BeforeValidator(_parse_object)] = Field(
        {}, description="The visitor's situation, with the names that events have in `context`."
    )

    _saved_filters: tuple[Filter, ...] = ()  # of a placement; see `with_defaults`
    _inherited_names: frozenset[str] = frozenset()  # the options that `with_defaults` filled in

    @property
    def references_attributes(self) -> bool:
        """Whether any option refers to item attributes."""
        return bool(self.filter or self.boost or self.max_per or self.fields)

    def dump_set_options(self) -> dict[str, Any]:
        """Return the explicitly set options as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def with_defaults(self, saved: SavedOptions | Mapping[str, Any]) -> Self:
        """Return a copy in which each unset option takes its whole value from `saved`.

        `filter`, `category` and `exclude` narrow those of `saved`, and never lift them.
        """
        defaults = SavedOptions.model_validate(saved)
        inherited_names = defaults.model_fields_set - self.model_fields_set
        update = {name: getattr(defaults, name) for name in inherited_names} | {
            "filter": self.filter or defaults.filter,
            "category": self.category or defaults.category,
            "exclude": [*defaults.exclude, *self.exclude],
        }
        merged = self.model_copy(update=update)
        vars(merged).pop("_arguments", None)
        merged._inherited_names = frozenset(inherited_names)
        if self.filter and defaults.filter:
            merged._saved_filters += (parse_filter(defaults.filter),)
        # An item may be in several categories, so the lists cannot simply be intersected.
        if self.category and defaults.category:
            merged._saved_filters += (build_membership_filter(CATEGORY, defaults.category),)
        return merged

    def build_request(self, **subject: Any) -> RecommendationRequest:
        """Build the request. `subject` has its other fields: a user, history, basket or item."""
        if (candidates := subject.get("candidates")) is not None:
            implied = {"k": len(candidates), "exclude_seen": False}
            subject = {n: v for n, v in implied.items() if n not in self.model_fields_set} | subject
        scheduled = self._select_active_rules() if self.boost or self.pin else {}
        return RecommendationRequest(**self._arguments | scheduled | subject)

    def validate_attributes(self, attributes: Collection[str], has_item: bool = True) -> None:
        """Raise pydantic's `ValidationError` for the first error of `find_attribute_errors`."""
        for location, message in self.find_attribute_errors(attributes, has_item):
            raise _build_option_error(location, message)

    def validate_controls(self, **subject: Any) -> None:
        """Raise `ValidationError` for an option that cannot apply to the list about `subject`.

        A placement serves any kind of list, so the pipeline skips its options where they cannot.
        """
        if not (self.rotation or self.explore or self.min_score is not None):
            return
        request, errors = self.build_request(**subject), {}
        if self.rotation and not request.user_id:
            errors["rotation"] = "needs a user_id"
        if self.explore and request.lists_own_items:
            errors["explore"] = "cannot apply to a list of the user's own items"
        has_subject = request.user_id or request.history or request.basket or request.similar_to
        if self.min_score is not None and (request.is_unscored or not has_subject):
            errors["min_score"] = "cannot apply to a list that has no scores"
        for name, message in errors.items():
            if name not in self._inherited_names:
                raise _build_option_error((name,), message)

    def find_attribute_errors(
        self, attributes: Collection[str], has_item: bool = True
    ) -> Iterator[tuple[tuple[str | int, ...], str]]:
        """Yield the location and message of each reference to an unknown attribute.

        Args:
            attributes: The attribute paths that exist in the catalog.
            has_item: Whether the request is about one item. If not, `item.price` is an error too.
        """
        filters: dict[tuple[str | int, ...], Filter | None] = {
            ("boost", index, "filter"): parse_filter(boost["filter"])
            for index, boost in enumerate(self.boost)
        }
        for location, parsed in ({("filter",): self._arguments["filter"]} | filters).items():
            for name in sorted(parsed.attributes) if parsed else ():
                if parsed and name not in attributes:
                    yield location, str(parsed.error_at(name, f"no item has the attribute {name}"))
            if parsed and parsed.is_about_item and not has_item:
                yield location, str(parsed.error_at("item.", "this list is not about one item"))
        for option in ("max_per", "fields"):
            for name in getattr(self, option):
                if name not in attributes and not (
                    option == "fields"
                    and (name in TEXT_FIELDS or _has_nested_attributes(name, attributes))
                ):
                    yield (option,), f"no item has the attribute {name}"

    def _select_active_rules(self) -> dict[str, Any]:
        """Options are cached across requests, so each request evaluates the schedules again."""
        timestamp = times.now() if self.at is None else self.at
        boosts = (boost for boost in self.boost if is_active(boost, timestamp))
        pins = (pin for pin in self.pin if is_active(pin, timestamp))
        return {
            "boost": tuple((parse_filter(boost["filter"]), boost["factor"]) for boost in boosts),
            "pin": tuple(sorted((pin["position"], pin["item_id"]) for pin in pins)),
        }

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        passthrough_names = (
            "k",
            "offset",
            "exclude",
            "category",
            "exclude_seen",
            "explain",
            "at",
            "fields",
            "diversity",
            "novelty",
            "rotation",
            "explore",
            "min_score",
        )
        own_filters = [parse_filter(self.filter)] if self.filter else []
        return {name: getattr(self, name) for name in passthrough_names} | {
            "filter": join_filters([*self._saved_filters, *own_filters]),
            "max_per": tuple(self.max_per.items()),
            "by_popularity": self.strategy != "pgcn",
            "by_age": self.strategy == "latest",
            "context": self.context or None,
        }


def _build_option_error(location: tuple[str | int, ...], message: str) -> ValidationError:
    detail: Any = {"type": build_validation_error(message), "loc": location, "input": None}
    return ValidationError.from_exception_data("options", [detail])


def _has_nested_attributes(name: str, attributes: Iterable[str]) -> bool:
    return any(path.startswith(f"{name}.") for path in attributes)


class ListOptions(SavedOptions):
    cursor: (
        Annotated[str, Field(max_length=1 << 17), _build_syntax_validator(Cursor.decode)] | None
    ) = Field(None, description="The `next` of the previous page.")
    placement: Id | None = Field(None, description="Saved options, to lay these over.")

    def build_request(self, **subject: Any) -> RecommendationRequest:
        page = Cursor.decode(self.cursor)._asdict() if self.cursor else {}
        return super().build_request(placement=self.placement, **page, **subject)


class ImpersonalOptions(ListOptions):
    """The options of popular, similar and bought-together items."""

    user_id: Id | None = Field(
        None, description="Who will see it. This hides their dislikes, and picks a variant."
    )
    exclude_seen: bool = Field(False, description="With `user_id`: leave out what they have seen.")

    def build_request(self, **subject: Any) -> RecommendationRequest:
        request = super().build_request(user_id=self.user_id, is_impersonal=True, **subject)
        return request if request.item else request._replace(by_popularity=True)


class AudienceOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    k: int = Field(100, ge=1, le=10_000, description="How many users.")
    exclude_buyers: bool = Field(True, description="Leave out those who have bought the item.")
    at: RequestTimestamp | None = Field(
        None, description="The moment that the scores are for, if not now."
    )
