"""`pgcn import` and `pgcn imports`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from pgcn import times
from pgcn.cli.common import open_store
from pgcn.cli.export import format_count
from pgcn.errors import UserError
from pgcn.processes import reduce_gc_frequency
from pgcn.progress import show_progress
from pgcn.settings import load_settings
from pgcn.store.events import imports as records

if TYPE_CHECKING:
    from pgcn.files.rows import ImportReport

imports = typer.Typer(help="List the imports of events, or take one back.")


def import_file(
    file: Annotated[
        Path,
        Argument(help="CSV, TSV, a :: file, .xlsx, .json, .jsonl or .parquet; .gz or .zip too."),
    ],
    items: Annotated[bool, Option("--items", help="The file is a catalogue, not events.")] = False,
    users: Annotated[
        bool, Option("--users", help="The file has users' attributes, not events.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show how the file would be read, and store nothing.")
    ] = False,
    skip_bad: Annotated[
        Path | None,
        Option(dir_okay=False, help="Store the good rows, and write the others to this file."),
    ] = None,
    event_type: Annotated[
        str | None, Option("--type", help="The type of the rows that have none, such as purchase.")
    ] = None,
    columns: Annotated[
        str | None,
        Option(
            help="For a file with no header, its columns in order: user_id,item_id,-,timestamp. "
            "For one with unusual names: user_id=Kunde,item_id=Artikel."
        ),
    ] = None,
    ignore: Annotated[list[str] | None, Option(help="A column to leave out; repeatable.")] = None,
    properties: Annotated[
        list[str] | None,
        Option("--property", help="A column to keep in each event's properties; repeatable."),
    ] = None,
    time_format: Annotated[
        str | None,
        Option(
            help="day-first, month-first, year-first, spreadsheet, unix, "
            "or a strptime format such as '%d/%m/%Y %H:%M'."
        ),
    ] = None,
    decimal_comma: Annotated[bool, Option("--decimal-comma", help="4,5 means 4.5.")] = False,
    decimal_point: Annotated[bool, Option("--decimal-point", help="1,200 means 1200.")] = False,
    keep_ids: Annotated[
        bool, Option("--keep-ids", help="Take ids as they are written, even NULL or 17850.0.")
    ] = False,
    encoding: Annotated[str, Option(help="Such as cp1252 or utf-16.")] = "utf-8",
    part: Annotated[
        str | None,
        Option("--sheet", "--member", help="The sheet of a workbook, or the file in an archive."),
    ] = None,
    earlier: Annotated[
        Literal["keep", "replace"] | None,
        Option(help="What to do with these rows where an earlier import read them as views."),
    ] = None,
) -> None:
    """Import events, items or users. A file with an error stores nothing; a rerun is safe."""
    from pgcn.files.importing import import_events, import_items, import_users
    from pgcn.files.reading import Source
    from pgcn.files.rows import ImportReport

    if items and users:
        raise UserError("--items and --users cannot be combined")
    noun = "item" if items else "user" if users else "event"
    if noun != "event" and (event_type or properties or earlier):
        raise UserError(f"--type, --property and --earlier are for events, not for --{noun}s")
    reduce_gc_frequency()
    store = open_store(load_settings())
    source = Source(
        file,
        columns,
        encoding,
        time_format,
        decimal_comma,
        decimal_point,
        type=event_type,
        keep_ids=keep_ids,
        skip_bad=skip_bad or False,
        properties=properties or (),
        ignore=ignore or (),
        part=part,
    )
    report = ImportReport()
    try:
        with show_progress("Checking" if dry_run else "Importing") as progress_bar:
            report.on_progress = progress_bar.set_completed
            if items:
                import_items(store, source, report, dry_run)
            elif users:
                import_users(store, source, report, dry_run)
            else:
                import_events(store, source, report, dry_run, earlier)
    finally:
        if dry_run and report.columns:
            _print_preview(report, noun)
    if not dry_run:
        _print_result(report, noun, skip_bad)


def _print_preview(report: ImportReport, noun: str) -> None:
    print("Columns:")
    for field, column in report.columns.items():
        print(f"  {field:<17} from {column!r}")
    print("First rows, as they would be stored:")
    for row in report.first_rows:
        set_fields = {field: value for field, value in row.items() if value is not None}
        print(f"  {json.dumps(set_fields, ensure_ascii=False)}")
    row_count = format_count(report.row_count, noun)
    print(f"Read {row_count}, with any duplicates{_format_type_counts(report)}")
    if report.bad_row_count:
        print(f"{format_count(report.bad_row_count, 'bad row')}:", *report.errors, sep="\n  ")
    print(*report.notes, "This was a dry run: nothing was stored", sep="\n")


def _print_result(report: ImportReport, noun: str, rejects: Path | None) -> None:
    duplicates = format_count(report.duplicates, "duplicate")
    print(f"Imported {format_count(report.accepted, noun)} ({duplicates})")
    if report.bad_row_count:
        print(f"Set aside {format_count(report.bad_row_count, 'bad row')} in {rejects}")
        print(f"The first is {report.errors[0]}")
    if report.type_counts:
        print(f"Rows by type{_format_type_counts(report)}")
    for note in report.notes:
        print(note)
    if report.import_number and report.accepted:
        print(f"To take it back: pgcn imports undo {report.import_number}")


def _format_type_counts(report: ImportReport) -> str:
    counts = [f"{count:,} {event_type}" for event_type, count in report.type_counts.most_common(20)]
    suffix = (
        f", and {len(report.type_counts) - 20:,} more types" if len(report.type_counts) > 20 else ""
    )
    return f": {', '.join(counts)}{suffix}" if counts else ""


@imports.callback(invoke_without_command=True)
def _list_imports(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    with open_store(load_settings()).read() as connection:
        import_records = records.list_imports(connection)
    if not import_records:
        print("There are no imports yet")
        return
    table = Table("number", "started (UTC)", "status", "added", "duplicates", "file", box=None)
    for record in import_records:
        started = f"{times.to_datetime(record.started_at):%Y-%m-%d %H:%M}"
        counts = f"{record.accepted:,}", f"{record.duplicates:,}"
        name = Text(record.name, overflow="fold")
        table.add_row(str(record.number), started, record.status, *counts, name)
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 1000
    console.print(table)


@imports.command()
def undo(number: Annotated[int, Argument(min=0, max=2**62)]) -> None:
    """Remove the events that one import added. The next training run forgets them."""
    store = open_store(load_settings())
    with show_progress("Undoing") as progress_bar:
        removed_count = records.undo_import(store, number, progress_bar.set_completed)
    print(f"Removed {format_count(removed_count, 'event')} of import {number}")
