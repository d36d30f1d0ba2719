"""Maps a file's columns to fields, and infers the event type from the column names."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from pgcn.files.column_aliases import (
    ORDER_STATUS_FIELDS,
    TIME_WORDS,
    TYPE_BY_COLUMN,
    TYPE_VALUE_WORDS,
    TYPE_WORDS,
    ImportProfile,
    VendorProfile,
)
from pgcn.files.dates import are_clock_times, looks_like_time
from pgcn.files.formats import (
    ESCAPED_COLUMN,
    LINE_COLUMN,
    REASON_COLUMN,
    UNPARSED_COLUMN,
    normalize_name,
)
from pgcn.files.messages import ImportOption, SourceError
from pgcn.files.rows import RowBatch, format_names
from pgcn.model.data.contexts import CONTEXT_PREFIX
from pgcn.model.data.event_types import is_known_type

_RESERVED_NAMES = set(
    map(normalize_name, (ESCAPED_COLUMN, LINE_COLUMN, REASON_COLUMN, UNPARSED_COLUMN))
)
# pandas adds this column when a filtered or sorted frame is converted to Arrow.
_PANDAS_INDEX_NAME = normalize_name("__index_level_0__")
_TYPE_BY_COLUMN = {
    event_type: set(map(normalize_name, n.split())) - {""}
    for event_type, n in TYPE_BY_COLUMN.items()
}
_SAMPLE_SIZE = 200
_DEFAULT_HINTS = {
    "timestamp": t"{ImportOption('columns', {'timestamp': ''})} to use the current time",
    "type": t"give all rows one type, as in {ImportOption('type', 'purchase')} "
    t"or {ImportOption('type', 'view')}",
}


class ColumnMapper:
    """Maps a file's columns to fields.

    `option` is the `columns` option: all column names in order, or `field=column` pairs.
    """

    def __init__(self, profile: ImportProfile, option: str | None, ignore: Collection[str]) -> None:
        self.profile = profile
        self.vendor = VendorProfile()
        self.names: Sequence[str] = ()
        self.positions: dict[str, int] = {}
        self.extra_positions: list[int] = []  # unmapped, and not excluded by an option
        self._aliases = {
            field: _parse_aliases(f"{field} > {aliases}")
            for field, aliases in profile.aliases.items()
        }
        self._field_by_alias = {
            name: field for field, tiers in self._aliases.items() for tier in tiers for name in tier
        }
        parts = option.split(",") if option else []
        pairs = list(map(self._parse_pair, parts)) if any("=" in part for part in parts) else []
        self.positional_names = [] if pairs else parts
        self.overrides = {self._field_by_alias[key]: name for key, name in pairs}
        self._override_aliases = {
            normalize_name(name): key for key, name in pairs
        }  # by column name
        self._excluded_names = set(map(normalize_name, ignore))
        for field, name in self.overrides.items():
            if not normalize_name(name):
                self._excluded_names = self._excluded_names.union(*self._aliases[field])
        self._ignore = ignore

    def match_fields(self, names: Sequence[str]) -> set[str]:
        """Return the fields that `names` could map to."""
        normalized_names = set(map(normalize_name, names)) - {""}
        by_option = {
            field
            for field, name in self.overrides.items()
            if normalize_name(name) in normalized_names
        }
        return by_option | {
            self._field_by_alias[name] for name in normalized_names if name in self._field_by_alias
        }

    def score_header(self, names: Sequence[str]) -> tuple[int, int]:
        """Return how many required fields, and how many fields in all, `names` match."""
        fields = self.match_fields(names)
        return len(fields.intersection(self.profile.required)), len(fields)

    def map_fields(self, rows: RowBatch) -> None:
        """Set `vendor`, `positions` and `extra_positions` from the columns of `rows`.

        Raises:
            SourceError: A required field has no column, or several columns match one field.
        """
        names = rows.names
        normalized_names = list(map(normalize_name, names))
        self.names, self.positions = names, {}
        self.vendor = next(
            (v for v in self.profile.vendors if _matches_vendor(v, normalized_names)),
            VendorProfile(),
        )
        time_positions = self._find_time_columns(rows, normalized_names)
        normalized_names = [
            "" if position in time_positions.values() else name
            for position, name in enumerate(normalized_names)
        ]
        for field in {**self._aliases, **self.vendor.aliases}:
            for tier in self._get_aliases(field):
                if candidates := [
                    position for position, name in enumerate(normalized_names) if name in tier
                ]:
                    self.positions[field] = self._require_unique(field, candidates)
                    break
        if (date_position := self.positions.get("timestamp", -1)) in time_positions:
            self.positions["clock_time"] = time_positions[date_position]
        if missing := [field for field in self.profile.required if field not in self.positions]:
            option = ImportOption("columns", dict.fromkeys(missing, "NAME"))
            raise SourceError(
                t"no column for {' or '.join(missing)} among {format_names(names)}: "
                t"name it with {option}"
            )
        if "type" in self.positions or (self.infer_event_type() or ("",))[0] != "purchase":
            self.positions = {
                f: position
                for f, position in self.positions.items()
                if f not in ORDER_STATUS_FIELDS
            }
        skipped_names = {"", *self._excluded_names, *_RESERVED_NAMES}
        self.extra_positions = [
            position
            for position in self.get_unused_positions()
            if normalized_names[position] not in skipped_names
        ]

    def get_unused_positions(self) -> list[int]:
        """Return the positions of the named columns that map to no field."""
        used = self.positions.values()
        blank = {"", _PANDAS_INDEX_NAME, *_RESERVED_NAMES}
        return [
            position
            for position, n in enumerate(self.names)
            if position not in used and normalize_name(n) not in blank
        ]

    def check_option_columns(self, properties: Collection[str]) -> None:
        """Raise `SourceError` if an option names a column that the file lacks."""
        known = {"", *map(normalize_name, self.names)}
        options = {"columns": self.overrides.values(), "ignore": self._ignore}
        for option, names in (options | {"property": properties}).items():
            if self.names and (
                missing := [name for name in names if normalize_name(name) not in known]
            ):
                raise SourceError(
                    t"{ImportOption(option)} names {format_names(missing)}, which is not a column"
                )

    def infer_event_type(self) -> tuple[str, str] | None:
        """Return the event type that a column's name implies, and that name."""
        value_positions = [self.positions["value"]] if "value" in self.positions else []
        for position in (*value_positions, *self.positions.values(), *self.get_unused_positions()):
            name = normalize_name(self.names[position])
            for event_type, names in _TYPE_BY_COLUMN.items():
                # A rating column implies its type only if it is mapped to `value`.
                is_evidence = name not in map(normalize_name, self._ignore) and (
                    event_type != "rating" or position in value_positions
                )
                if is_evidence and {name, self._override_aliases.get(name)} & names:
                    return event_type, self.names[position]
        return None

    def reject_unmapped_candidates(self, rows: RowBatch, has_default_type: bool) -> None:
        """Raise `SourceError` if `timestamp` or `type` is unset while a column seems to hold it."""
        resolved_fields = {*self.overrides, *(["type"] if has_default_type else [])}
        resolved_fields |= {
            f
            for f, position in self.positions.items()
            if rows.get_cells(position).count(None) < len(rows.lines)
        }
        candidates = [p for p in self.extra_positions if not get_context_name(self.names[p])]
        for field in ("timestamp", "type"):
            for position in () if field in resolved_fields else candidates:
                name = self.names[position]
                cells = [cell for cell in rows.get_cells(position) if cell][:_SAMPLE_SIZE]
                if cells and self._resembles_field(field, name, cells):
                    raise SourceError(
                        t"no column is mapped to {field}, and {name!r} looks like it: use "
                        t"{ImportOption('columns', {field: name})}, or {_DEFAULT_HINTS[field]}"
                    )

    def _find_time_columns(self, rows: RowBatch, normalized_names: list[str]) -> dict[int, int]:
        """Map the position of a date column to that of its time-of-day column."""
        if "clock_time" not in self._aliases or self.overrides.keys() & {"timestamp", "clock_time"}:
            return {}
        date_aliases = {name for tier in self._get_aliases("timestamp") for name in tier}
        return {
            date_position: normalized_names.index(time_name)
            for date_position, name in enumerate(normalized_names)
            if name in date_aliases and name.endswith("date")
            for time_name in ("time", f"{name.removesuffix('date')}time")
            if time_name in normalized_names
            and time_name not in {*self._excluded_names, *self._override_aliases}
            if are_clock_times(rows.get_cells(normalized_names.index(time_name))[:_SAMPLE_SIZE])
        }

    def _resembles_field(self, field: str, name: str, cells: list[Any]) -> bool:
        if field == "timestamp":
            return has_word(name, TIME_WORDS) or 2 * sum(map(looks_like_time, cells)) > len(cells)
        words = [normalize_name(str(cell)) for cell in cells]
        by_cells = 2 * sum(is_known_type(w) or w in TYPE_VALUE_WORDS.split() for w in words) > len(
            cells
        )
        return by_cells or (has_word(name, TYPE_WORDS) and not self.infer_event_type())

    def _get_aliases(self, field: str) -> list[set[str]]:
        if field in self.overrides:
            return [{normalize_name(self.overrides[field])} - {""}]
        # An overridden column may also supply an attribute field.
        overridden = set() if field in self.profile.attributes else set(self._override_aliases)
        tiers = _parse_aliases(self.vendor.aliases.get(field, "")) + self._aliases.get(field, [])
        return [tier - overridden - self._excluded_names for tier in tiers]

    def _require_unique(self, field: str, candidates: list[int]) -> int:
        if len(candidates) > 1:
            names = format_names([self.names[position] for position in candidates])
            raise SourceError(
                t"each of the columns {names} could be the {field}: choose with "
                t"{ImportOption('columns', {field: 'NAME'})}, or list all the columns in order"
            )
        return candidates[0]

    def _parse_pair(self, pair: str) -> tuple[str, str]:
        field, equals, name = pair.partition("=")
        if not equals or normalize_name(field) not in self._field_by_alias:
            fields = ", ".join(sorted(self._aliases))
            raise SourceError(
                t"{ImportOption('columns')}: {pair!r} is not FIELD=NAME with a field among {fields}"
            )
        return normalize_name(field), name


def get_context_name(column: str) -> str:
    """Return NAME for a column `context.NAME`, and "" for any other."""
    column = column.strip()
    return column[len(CONTEXT_PREFIX) :] if column.lower().startswith(CONTEXT_PREFIX) else ""


def to_snake_case(name: str) -> str:
    """Convert `Weight (kg)` or `weightKg` to `weight_kg`, a valid name in a filter."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def has_word(name: str, words: str) -> bool:
    """Return whether `name` contains any of the space-separated `words`."""
    return not set(words.split()).isdisjoint(to_snake_case(name).split("_"))


def _parse_aliases(names: str) -> list[set[str]]:
    return [set(map(normalize_name, tier.split())) for tier in names.split(">")]


def _matches_vendor(vendor: VendorProfile, normalized_names: Sequence[str]) -> bool:
    return any(
        set(map(normalize_name, signature.split())) <= set(normalized_names)
        for signature in vendor.signatures
    )
