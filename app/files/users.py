"""Reads valid updates of user attributes from a file or a table, without a database."""

from collections.abc import Iterator, Mapping
from typing import Any

from pgcn.files import cells
from pgcn.files.column_aliases import USER_PROFILE
from pgcn.files.messages import ImportOption, SourceError
from pgcn.files.reading import Source
from pgcn.files.row_validation import open_validator
from pgcn.files.rows import PREVIEW_ROW_COUNT, ImportReport, format_names
from pgcn.model.data.contexts import ContextValues
from pgcn.validation import validate_flat_object

_UPDATE_FIELDS = "user_id", "attributes", "attribute_updates"


def read_user_updates(source: Source, report: ImportReport) -> Iterator[list[dict[str, Any]]]:
    """Yield batches of updates for `apply_user_updates`."""
    with open_validator(source, USER_PROFILE, report) as validator:
        for batch in validator.iterate_batches(lambda rows: [rows]):
            validator.decode_ids(batch, "user_id")
            batch.validate("user_id", is_required=True)
            batch.decode("attributes", cells.make_nullable(cells.decode_json))
            batch.validate("attributes", type_of="context")
            objects = batch.to_objects(batch.extra_positions, source.decimal_mark)
            batch.values["attribute_updates"] = objects
            batch.validate("attribute_updates", type_of="context")
            columns = validator.select_valid_rows(batch, _UPDATE_FIELDS)
            del columns["line"]
            rows = zip(*columns.values(), strict=True)
            updates = [dict(zip(columns, row, strict=True)) for row in rows]
            preview = apply_user_updates({}, updates[: PREVIEW_ROW_COUNT - len(report.first_rows)])
            report.first_rows += [
                {"user_id": user_id, "attributes": values} for user_id, values in preview.items()
            ]
            yield updates
        names, extra_positions = validator.columns.names, validator.columns.extra_positions
        if extra_positions:
            extra_names = [names[position] for position in extra_positions]
            report.add_note(f"Other columns, as attributes: {format_names(extra_names)}")
        validator.finish(retained_positions=extra_positions)


def apply_user_updates(
    stored: Mapping[str, ContextValues], updates: list[dict[str, Any]]
) -> dict[str, ContextValues]:
    """Return the attributes of each user of `updates`, applied in order to those in `stored`.

    An update's `attributes` replace the user's, and its `attribute_updates` are merged into them.
    """
    updated: dict[str, ContextValues] = {}
    for update in updates:
        user_id, base = update["user_id"], update.get("attributes")
        if base is None:
            base = updated.get(user_id, stored.get(user_id, {}))
        updated[user_id] = {**base, **update["attribute_updates"]}
    return updated


def check_attribute_limits(attributes: Mapping[str, ContextValues]) -> None:
    """Raise `SourceError` if a result of `apply_user_updates` exceeds a limit."""
    for user_id, values in attributes.items():
        try:
            validate_flat_object(values)
        except ValueError as error:
            raise SourceError(
                t"the merged attributes of user {user_id!r} {error}: "
                t"leave a column out with {ImportOption('ignore', 'NAME')}"
            ) from None
