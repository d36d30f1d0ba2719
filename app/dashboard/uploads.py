"""An uploaded file, from the request's body to the store. It is read as `pgcn import` reads it."""

import os
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from multiprocessing.reduction import DupFd
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import anyio
from fastapi import Request
from pydantic import BaseModel, Field

from pgcn.dashboard.jobs import MessageSender
from pgcn.errors import Unavailable, UserError
from pgcn.files.messages import ImportOption, format_cli_option, format_option_value, get_message
from pgcn.store.database import Store

if TYPE_CHECKING:
    from pgcn.files.rows import ImportReport

MAX_BYTES = 1 << 30
_MAX_BAD_ROW_BYTES = 32 << 20

Text = Annotated[str, Field(max_length=4000, pattern=r"^[^\x00]*$")]


class UploadOptions(BaseModel):
    """The options of `pgcn import`, as the form sends them."""

    name: Annotated[Text, Field(min_length=1, max_length=255)]
    dry_run: bool = False
    kind: Literal["event", "item", "user"] = "event"  # of each row
    type: Text | None = None
    columns: Text | None = None
    time_format: Text | None = None
    encoding: Text = "utf-8"
    decimal_comma: bool = False
    decimal_point: bool = False
    keep_ids: bool = False
    skip_bad: bool = False
    properties: Text = ""
    ignore: Text = ""
    part: Text | None = None
    earlier: Literal["keep", "replace"] | None = None


class UploadResult(NamedTuple):
    report: ImportReport | None  # partial if the import failed
    error_message: str | None
    bad_rows: str | None  # the skipped rows as CSV, up to `_MAX_BAD_ROW_BYTES`


class RowSample(NamedTuple):
    fields: list[str]
    rows: list[list[object]]


class Upload:
    """A request's body in a file with no name, which the system deletes however we exit."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        """A job's process inherits the file descriptor."""
        return _restore_upload, (DupFd(self.file.fileno()),)


def _restore_upload(descriptor: Any) -> Upload:
    return Upload(os.fdopen(descriptor.detach(), "rb"))


async def receive_upload(request: Request) -> Upload:
    """Write the body to a temporary file, which the caller must close."""
    try:
        with ExitStack() as on_error:
            file = on_error.enter_context(TemporaryFile())
            writer = anyio.wrap_file(file)
            async for chunk in request.stream():
                await writer.write(chunk)
            await writer.flush()
            on_error.pop_all()
    except OSError as error:
        raise Unavailable(f"the service cannot keep the file: {error.strerror}") from error
    return Upload(file)


def import_upload(
    upload: Upload, options: UploadOptions, store: Store, send_message: MessageSender
) -> None:
    """Run as a job. Sends progress as fractions in [0, 1], and then an `UploadResult`."""
    # Workers never load pyarrow.
    from pgcn.files.importing import import_events, import_items, import_users
    from pgcn.files.reading import Source
    from pgcn.files.rows import ImportReport

    bad_rows_file = TemporaryFile()  # noqa: SIM115
    source = Source(
        upload.file,
        options.columns,
        options.encoding,
        options.time_format,
        options.decimal_comma,
        decimal_point=options.decimal_point,
        type=options.type,
        keep_ids=options.keep_ids,
        skip_bad=options.skip_bad and (options.dry_run or bad_rows_file),
        properties=_split_names(options.properties),
        ignore=_split_names(options.ignore),
        part=options.part,
        name=options.name,
    )
    report, error_message = ImportReport(send_message, _format_form_option), None
    with upload.file, bad_rows_file:
        try:
            if options.kind == "item":
                import_items(store, source, report, options.dry_run)
            elif options.kind == "user":
                import_users(store, source, report, options.dry_run)
            else:
                import_events(store, source, report, options.dry_run, options.earlier)
        except UserError as error:
            error_message = report.render(get_message(error))
        is_downloadable = 0 < bad_rows_file.tell() <= _MAX_BAD_ROW_BYTES
        bad_rows_file.seek(0)
        bad_rows = bad_rows_file.read().decode() if is_downloadable else None
    # `on_progress` refers to the pipe, which would prevent pickling the report.
    send_message(
        UploadResult(replace(report, on_progress=_ignore_progress), error_message, bad_rows)
    )


def _format_form_option(option: ImportOption) -> str:
    """Spell `option` as the flag in its field's label, with the text to enter in the field."""
    flag = format_cli_option(ImportOption(option.name))
    return flag if option.value in (None, True) else f"{flag} “{format_option_value(option)}”"


def _ignore_progress(_fraction: float) -> None:
    pass


def build_row_sample(report: ImportReport) -> RowSample:
    """Return the first rows of `report`, with the fields that have a column or a value."""
    rows = [_flatten_row(row) for row in report.first_rows]
    fields = [
        field
        for field in dict.fromkeys(chain(*rows, report.columns))
        if field in report.columns or any(row.get(field) for row in rows)
    ]
    return RowSample(fields, [[row.get(field) for field in fields] for row in rows])


def _flatten_row(row: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in row.items() if name != "attributes"}
    return {**fields, **row.get("attributes", {}), **fields}


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
