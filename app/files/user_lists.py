"""Reads a file of user ids."""

from contextlib import suppress
from pathlib import Path

from pgcn.errors import UserError
from pgcn.files.column_aliases import EVENT_PROFILE, ImportProfile
from pgcn.files.reading import Source
from pgcn.files.row_validation import open_validator
from pgcn.files.rows import ImportReport

_USER_PROFILE = ImportProfile(
    ("user_id",), {"user_id": f"{EVENT_PROFILE.aliases['user_id']} > id"}, (), "timestamp"
)


def read_user_ids(path: Path) -> list[str]:
    """Return the distinct ids, in order, from a table with a user column or one id per line."""
    try:
        return _read_id_column(Source(path))
    except UserError:
        with suppress(UserError):
            lines = _read_id_column(Source(path, columns="user_id"))
            is_table = bool(lines) and all(set(line) & set(",;") for line in lines)
            if not is_table:
                return lines
        raise


def _read_id_column(source: Source) -> list[str]:
    user_ids: dict[str, None] = {}
    with open_validator(source, _USER_PROFILE, ImportReport()) as validator:
        for batch in validator.iterate_batches(lambda rows: [rows]):
            validator.decode_ids(batch, "user_id")
            batch.validate("user_id", is_required=True)
            user_ids |= dict.fromkeys(validator.select_valid_rows(batch, ["user_id"])["user_id"])
        validator.finish(retained_positions=[])
    return list(user_ids)
