"""Converts between a placement's options and the fields of its form."""

from collections.abc import Collection, Mapping
from decimal import Decimal, DecimalException
from itertools import zip_longest
from typing import Any, NamedTuple

from pydantic import ValidationError
from starlette.datastructures import QueryParams

from pgcn.dashboard.wording import describe_option_error, describe_validation_error, format_value
from pgcn.options import SavedOptions

NEW_PLACEMENT_OPTIONS = {"novelty": 0.3, "diversity": 0.3}

_SCHEDULE_PARTS = ("starts_at", "ends_at")
# The options that take several rows, with the parts of a row. A field is called `option.part`.
ROW_OPTIONS = {
    "category": ("value",),
    "exclude": ("value",),
    "boost": ("filter", "factor", *_SCHEDULE_PARTS),
    "max_per": ("attribute", "most"),
    "pin": ("item_id", "position", *_SCHEDULE_PARTS),
    "fields": ("value",),
}
SCALAR_OPTIONS = (
    "k",
    "strategy",
    "exclude_seen",
    "filter",
    "novelty",
    "diversity",
    "rotation",
    "explore",
    "min_score",  # in percent, as the dashboard shows scores
)


class PlacementForm(NamedTuple):
    """The form's field values as text, which may be invalid."""

    scalars: dict[str, str]
    rows: dict[str, list[tuple[str, ...]]]
    api_only_options: dict[str, Any]  # have no field, and are saved unchanged

    @classmethod
    def from_options(cls, saved: Mapping[str, Any]) -> PlacementForm:
        """Return the form that displays the `saved` options."""
        scalars = {name: _format_field(saved.get(name)) for name in SCALAR_OPTIONS}
        scalars["min_score"] = _shift_decimal_point(scalars["min_score"], 2)
        rows: dict[str, list[tuple[str, ...]]] = {}
        for option, parts in ROW_OPTIONS.items():
            option_value = saved.get(option, ())
            if isinstance(option_value, dict):
                cells: list[Any] = list(option_value.items())
            else:
                cells = [map(row.get, parts) if parts[1:] else [row] for row in option_value]
            rows[option] = [tuple(map(_format_field, row)) for row in cells]
        api_only_options = {
            name: value
            for name, value in saved.items()
            if name not in (*SCALAR_OPTIONS, *ROW_OPTIONS)
        }
        return cls(scalars, rows, api_only_options)

    def apply_query(self, query: QueryParams) -> PlacementForm:
        """Return the form that `query` submits, without rows whose first field is empty."""
        rows = {
            option: [
                row
                for row in zip_longest(
                    *(query.getlist(f"{option}.{p}") for p in parts), fillvalue=""
                )
                if row[0]
            ]
            for option, parts in ROW_OPTIONS.items()
        }
        return PlacementForm(
            {name: query.get(name, "") for name in SCALAR_OPTIONS}, rows, self.api_only_options
        )

    def rebase(self, base: PlacementForm, current: PlacementForm) -> PlacementForm:
        """Return `current` with the edits that lead from `base` to this form."""
        scalars = {
            name: current.scalars[name] if text == base.scalars[name] else text
            for name, text in self.scalars.items()
        }
        rows = {}
        for option, own_rows in self.rows.items():
            removed = set(base.rows[option]).difference(own_rows)
            added = [row for row in own_rows if row not in base.rows[option]]
            merged = dict.fromkeys([*current.rows[option], *added])
            rows[option] = [row for row in merged if row not in removed]
        return PlacementForm(scalars, rows, current.api_only_options)

    def validate(self, attributes: Collection[str]) -> tuple[SavedOptions | None, dict[str, str]]:
        """Return the parsed options, or None if parsing fails, and each option's first error."""
        options = None
        try:
            options = SavedOptions.model_validate(self._build_raw_options())
            raw_errors = [
                (location, describe_option_error(message))
                for location, message in options.find_attribute_errors(attributes)
            ]
        except ValidationError as error:
            raw_errors = [(each["loc"], describe_validation_error(each)) for each in error.errors()]
        errors: dict[str, str] = {}
        for (option, *sublocation), message in raw_errors:
            is_in_row = sublocation and isinstance(sublocation[0], int)
            prefix = f"Row {int(sublocation[0]) + 1}: " if is_in_row else ""
            errors.setdefault(str(option), f"{prefix}{message}.")
        if "min_score" in errors:
            errors["min_score"] = "Enter a percentage of at most 100, such as 0.5."
        return options, errors

    def _build_raw_options(self) -> dict[str, Any]:
        scalars = self.scalars | {"min_score": _shift_decimal_point(self.scalars["min_score"], -2)}
        raw_options: dict[str, Any] = {name: text for name, text in scalars.items() if text}
        for option, parts in ROW_OPTIONS.items():
            if not (rows := self.rows[option]):
                continue
            if option == "max_per":
                raw_options[option] = {row[0]: row[1] for row in rows}
            else:
                raw_options[option] = [_build_row(parts, row) for row in rows]
        return self.api_only_options | raw_options


def _build_row(parts: tuple[str, ...], row: tuple[str, ...]) -> object:
    if len(parts) == 1:
        return row[0]
    cells = zip(parts, row, strict=True)
    return {part: text for part, text in cells if text or part not in _SCHEDULE_PARTS}


def _format_field(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else format_value(value)


def _shift_decimal_point(text: str, digit_count: int) -> str:
    """Multiply by a power of ten without rounding. Text that is no number is left to validation."""
    try:
        return format_value(float(Decimal(text).scaleb(digit_count)))
    except DecimalException:
        return text
