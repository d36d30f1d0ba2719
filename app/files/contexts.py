"""Reads each event's context from a `context` column of objects and from `context.NAME` columns."""

from collections.abc import Sequence
from typing import Any

from pgcn.files import cells
from pgcn.files.columns import get_context_name
from pgcn.files.row_validation import FieldBatch
from pgcn.files.rows import ImportReport
from pgcn.validation import serialize_flat_object

_decode_scalar = cells.make_nullable(cells.decode_temporal)


class ContextDecoder:
    """Sets the field `context` of one source's batches, as `Event.context` holds it."""

    def __init__(self, report: ImportReport, is_overridden: bool) -> None:
        """`is_overridden` says whether the `columns` option names the `context` column."""
        self._report = report
        self._has_objects: bool | None = is_overridden or None  # None until a cell is read

    def decode_batch(self, batch: FieldBatch) -> None:
        self._drop_unrelated_column(batch)
        batch.decode("context", cells.make_nullable(cells.decode_json))
        batch.validate("context")
        if positions := find_context_positions(batch.rows.names, batch.extra_positions):
            contexts = [dict(context or {}) for context in batch["context"]]
            for position in positions:
                name = get_context_name(batch.rows.names[position])
                for context, cell in zip(contexts, batch.rows.get_cells(position), strict=True):
                    if (value := _decode_scalar(cell)) is not None:
                        context[name] = value
            batch.values["context"] = contexts
            batch.validate("context")
        batch.decode("context", serialize_flat_object)

    def _drop_unrelated_column(self, batch: FieldBatch) -> None:
        """Ignore a column that only shares the name: its first batch of cells has no object."""
        if "context" not in batch.values:
            return
        present = filter(None, map(_decode_scalar, filter(None, batch["context"])))
        if self._has_objects is None and (first_cells := list(present)):
            self._has_objects = any(map(_is_object, first_cells))
        if self._has_objects is False:
            del batch.values["context"]
            self._report.columns.pop("context", None)
            self._report.add_note("Ignored the column 'context', which holds no JSON objects")


def find_context_positions(names: Sequence[str], positions: Sequence[int]) -> list[int]:
    """Return those `positions` whose column is named `context.NAME`."""
    return [position for position in positions if get_context_name(names[position])]


def _is_object(cell: Any) -> bool:
    return isinstance(cell, dict) or (isinstance(cell, str) and cell.lstrip().startswith("{"))
