"""Conventions that import and export share: file formats, reserved columns and escaping."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import compute

from pgcn.files.formulas import NEEDS_ESCAPE

ESCAPED_COLUMN = "pgcn_escaped"
# The columns that a file of rejected rows adds to the source's columns.
LINE_COLUMN, REASON_COLUMN, UNPARSED_COLUMN = "pgcn_line", "pgcn_reason", "pgcn_unread"

_FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
    ".zip": "zip",
}
_EXPORT_HEADER_PREFIXES = (
    ["user_id", "item_id", "type", "timestamp", "value", "event_id"],
    ["item_id", "title", "categories", "attributes", "available", "deleted"],
    ["user_id", "attributes"],
    ["user_id", "attributes", ESCAPED_COLUMN],
)


class FileFormat(NamedTuple):
    """The format that a file's suffix selects. `name` is None for an unknown suffix."""

    name: str | None
    gzipped: bool

    @classmethod
    def from_path(cls, path: PurePath) -> FileFormat:
        name = path.name.lower()
        return cls(
            _FORMAT_BY_SUFFIX.get(PurePath(name.removesuffix(".gz")).suffix), name.endswith(".gz")
        )


def is_export(names: Sequence[str], is_typed: bool) -> bool:
    """Return whether pgcn wrote these columns, in which case cells are read verbatim."""
    has_marker = (is_typed or ESCAPED_COLUMN in names) and REASON_COLUMN not in names
    return has_marker and list(names[:6]) in _EXPORT_HEADER_PREFIXES


def normalize_name(name: str) -> str:
    """Remove case, spaces and punctuation from `name`."""
    return re.sub(r"[\W_]", "", name.casefold())


def build_word_lookup(words: Mapping[bool, str]) -> dict[str, bool]:
    """Map each of the space-separated `words`, normalized, to its boolean value."""
    return {
        normalize_name(word): value
        for value, word_list in words.items()
        for word in word_list.split()
    }


def escape_formulas(table: pa.Table) -> pa.Table:
    """Prefix formula-like cells with an apostrophe, and list their columns in `ESCAPED_COLUMN`.

    Import removes only the listed apostrophes, so those in other files are preserved.
    """
    markers = pa.repeat("", len(table))
    for position, name in enumerate(table.column_names):
        if not pa.types.is_string((cells := table[name]).type):
            continue
        needs_escape = compute.match_substring_regex(cells, NEEDS_ESCAPE).fill_null(False)
        if compute.any(needs_escape).as_py():
            cells = compute.if_else(
                needs_escape, compute.binary_join_element_wise("'", cells, ""), cells
            )
            table = table.set_column(position, name, cells)
            marker = compute.if_else(needs_escape, re.sub(r"\W", "", name), "")
            markers = compute.binary_join_element_wise(markers, marker, " ")
    markers = compute.ascii_trim_whitespace(markers)
    table = table.rename_columns([re.sub(r"^(?=\s*[=+\-@])", "'", n) for n in table.column_names])
    return table.append_column(
        ESCAPED_COLUMN, compute.if_else(compute.equal(markers, ""), None, markers)
    )


def unescape_formulas(name: str, cells: Sequence[Any], markers: Sequence[Any]) -> list[Any]:
    """Undo `escape_formulas` for column `name`. `markers` are the cells of `ESCAPED_COLUMN`."""
    matching_markers = {
        marker
        for marker in set(map(str, markers))
        if normalize_name(name) in map(normalize_name, marker.split())
    }
    return [
        cell.removeprefix("'")
        if isinstance(cell, str) and marker and str(marker) in matching_markers
        else cell
        for cell, marker in zip(cells, markers, strict=True)
    ]


def join_categories(names: Sequence[str]) -> str:
    """Join `names` as `a|b`, or as a JSON array if that would be ambiguous."""
    is_plain = all("|" not in name and name == name.strip() and name[0] != "[" for name in names)
    return "|".join(names) if names and is_plain else json.dumps(names, ensure_ascii=False)
