"""Reads tables and files into the equivalent of a store after `pgcn import`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from os import PathLike

import numpy as np
import pyarrow as pa
from pyarrow import compute

from pgcn import times
from pgcn.errors import UserError
from pgcn.files.events import EVENT_ROW_SCHEMA, read_events, to_events
from pgcn.files.importing import EVENT_ID_HINT, describe_timestamps
from pgcn.files.items import apply_item_update, read_item_updates
from pgcn.files.messages import ImportOption, get_message
from pgcn.files.reading import ArrowStream, Source
from pgcn.files.row_validation import add_skip_hint
from pgcn.files.rows import ImportReport, RowError
from pgcn.files.users import apply_user_updates, check_attribute_limits, read_user_updates
from pgcn.model.arrays import Ints
from pgcn.model.data.contexts import ContextReader, ContextValues, merge_context
from pgcn.model.data.dataset import Dataset, EventColumns, build_dataset
from pgcn.model.data.event_types import EventCategory, list_spellings
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.ranking.exposure import ImpressionLog
from pgcn.progress import print_if_interactive, show_progress
from pgcn.store.catalog import ItemRecord
from pgcn.store.events.deduplication import DuplicateDetector
from pgcn.store.events.event_log import assign_timestamps
from pgcn.validation import Event, parse_flat_object

InputData = str | PathLike[str] | ArrowStream | Source

_KEPT_COLUMNS = ["user_id", "item_id", "type", "timestamp", "value", "order_id", "context"]
_BATCH_SIZE = 50_000


def source(
    data: str | PathLike[str] | ArrowStream,
    *,
    columns: Mapping[str, str] | Sequence[str] | None = None,
    type: str | None = None,
    time_format: str | None = None,
    decimal_comma: bool = False,
    decimal_point: bool = False,
    keep_ids: bool = False,
    encoding: str = "utf-8",
    ignore: Sequence[str] = (),
    part: str | None = None,
    skip_bad: bool | str | PathLike[str] = False,
) -> Source:
    """Say how to read a file or a table, with the options of `pgcn import`.

    Pass the result to `fit` or `evaluate`, in place of the events, the items or the users.

    Args:
        data: A file's path, or a pandas, Polars or Arrow table.
        columns: For unusual names, the column of each field: `{"user_id": "Kunde"}`. An empty name
            leaves the field out. For a file with no header, its columns in order, with `"-"` for
            each to ignore.
        type: The type of the events that have none, such as `"purchase"`.
        time_format: `"day-first"`, `"month-first"`, `"year-first"`, `"spreadsheet"`, `"unix"`, or a
            format for `strptime`.
        decimal_comma: Whether 4,5 means 4.5.
        decimal_point: Whether 1,200 means 1200, where that is in doubt.
        keep_ids: Whether to take ids as they are written, even `NULL` or `17850.0`.
        encoding: The encoding of a text file, such as `"cp1252"`.
        ignore: Columns to leave out.
        part: The sheet of a workbook, or the file in an archive.
        skip_bad: `True` skips bad rows. A path also writes them there, with their reasons.
    """
    if isinstance(columns, Mapping):
        columns = [f"{field}={name.replace(',', ' ')}" for field, name in columns.items()]
    return Source(
        data,
        columns if isinstance(columns, str | None) else ",".join(columns),
        encoding=encoding,
        time_format=time_format,
        decimal_comma=decimal_comma,
        decimal_point=decimal_point,
        type=type,
        keep_ids=keep_ids,
        skip_bad=skip_bad,
        ignore=[ignore] if isinstance(ignore, str) else ignore,
        part=part,
    )


@dataclass(frozen=True)
class MemoryStore:
    """Events, catalog items and user attributes, as a store would hold them after an import."""

    events: pa.Table  # in order of arrival, each with a time, and with no duplicates
    items: list[ItemRecord]
    notes: list[str]  # what the import assumed or skipped
    read_at: int  # the creation time of items that have no event and no date
    users: dict[str, ContextValues] = field(default_factory=dict)  # attributes by user id

    @classmethod
    def read(
        cls,
        events: InputData,
        items: InputData | None,
        progress: bool,
        users: InputData | None = None,
    ) -> MemoryStore:
        """Import `events`, `items` and `users`, which are as for `pgcn.fit`."""
        notes: list[str] = []
        table = read_event_table(events, "events", notes, progress)
        item_by_id: dict[str, ItemRecord] = {}
        if items is not None:
            with _open_source(items, "items", notes, progress) as (input_source, report):
                for update in chain.from_iterable(read_item_updates(input_source, report)):
                    item_id = update["item_id"]
                    item_by_id[item_id] = apply_item_update(
                        item_by_id.get(item_id) or ItemRecord(item_id), update
                    )
        attributes = {} if users is None else _read_user_attributes(users, notes, progress)
        sorted_items = [item_by_id[item_id] for item_id in sorted(item_by_id)]
        return cls(table, sorted_items, notes, times.now(), attributes)

    def build_dataset(self) -> tuple[Dataset, Vocabulary]:
        """Return the training dataset, and the vocabulary of its user ids."""
        contents = (item.extract_content() for item in self.items)
        pages = map(_to_event_columns, self.events.to_batches(_BATCH_SIZE))
        dataset, user_ids = build_dataset(pages, contents)
        if self.users or self.events["context"].null_count < len(self.events):
            dataset = dataset.attach_contexts(self._build_context_reader())
        return dataset, user_ids

    def _build_context_reader(self) -> ContextReader:
        events = drop_impressions(self.events.select(["user_id", "context", "type"]))
        events = events.combine_chunks()  # Otherwise each `take` would concatenate the chunks.

        def read_contexts(indices: Ints) -> list[ContextValues]:
            page, parse = events.take(indices), cache(parse_flat_object)
            contexts = map(parse, page["context"].to_pylist())
            attributes = map(self.users.get, page["user_id"].to_pylist())
            return list(map(merge_context, contexts, attributes, strict=True))

        return read_contexts


def read_event_table(data: InputData, label: str, notes: list[str], progress: bool) -> pa.Table:
    """Import `data` as `MemoryStore.events`, and append to `notes`. Messages call it `label`."""
    with _open_source(data, label, notes, progress) as (input_source, report):
        return _import_events(input_source, report)


def build_impression_log(events: pa.Table) -> ImpressionLog:
    """Return the impressions among `MemoryStore.events`."""
    impressions = events.filter(_mask_category(events, EventCategory.IMPRESSION))
    user_ids, item_ids = impressions["user_id"].to_pylist(), impressions["item_id"].to_pylist()
    return ImpressionLog.from_columns(
        user_ids, item_ids, impressions["timestamp"].cast(pa.int64()).to_numpy()
    )


def drop_impressions(events: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """Return the events that a dataset contains."""
    return events.filter(compute.invert(_mask_category(events, EventCategory.IMPRESSION)))


@contextmanager
def _open_source(
    data: InputData, label: str, notes: list[str], progress: bool
) -> Iterator[tuple[Source, ImportReport]]:
    input_source = data if isinstance(data, Source) else Source(data)
    input_source = (
        input_source if input_source.path else replace(input_source, name=f"the table of {label}")
    )
    report = ImportReport(format_option=_format_python_option)
    with show_progress(f"Reading {label}", None, progress):
        try:
            yield input_source, report
        except UserError as error:
            raise UserError(report.render(get_message(error))) from None
    if report.bad_row_count:
        report.add_note(
            f"Bad rows, skipped: {report.bad_row_count:,}; the first is {report.errors[0]}"
        )
    for note in report.notes:
        notes.append(f"{label.capitalize()}: {note}")
        if progress:
            print_if_interactive(notes[-1])


def _read_user_attributes(
    data: InputData, notes: list[str], progress: bool
) -> dict[str, ContextValues]:
    attributes: dict[str, ContextValues] = {}
    with _open_source(data, "users", notes, progress) as (input_source, report):
        for updates in read_user_updates(input_source, report):
            attributes |= (updated := apply_user_updates(attributes, updates))
            with input_source.translate_errors():
                check_attribute_limits(updated)
    return attributes


def _format_python_option(option: ImportOption) -> str:
    """Spell `option` as an argument of `source`."""
    name = "part" if option.name in ("sheet", "member") else option.name
    if option.value is None:
        return f"pgcn.source's {name}"
    return f"pgcn.source(…, {name}={option.value!r})"


def _import_events(input_source: Source, report: ImportReport) -> pa.Table:
    table = pa.Table.from_batches(read_events(input_source, report), EVENT_ROW_SCHEMA)
    report.notes += describe_timestamps(
        table.to_batches(), len(table), table["timestamp"].null_count
    )

    # The store's deduplication works row by row, so it sees only the rows that share a key.
    keys = ["user_id", "item_id", "timestamp"], ["user_id", "item_id", "order_id"], ["event_id"]
    rows = np.unique(np.concatenate([_find_duplicate_key_rows(table, names) for names in keys]))
    candidates, detector = _get_events_at(table, rows), DuplicateDetector()
    for conflict in detector.find_conflicts(candidates):
        line, reason = table["line"][rows[conflict.index]].as_py(), t"{conflict}; {EVENT_ID_HINT}"
        if not input_source.skip_bad:
            with input_source.translate_errors():
                raise RowError(line, add_skip_hint(reason))
        report.bad_row_count += 1
        report.errors.append(report.render(t"{input_source.unit} {line}: {reason}"))
    admitted = {id(event): event for event in detector.accept_new_events(candidates)}
    is_kept = np.ones(len(table), bool)
    is_kept[rows] = [admitted.pop(id(event), None) is event for event in candidates]
    if not is_kept.all():
        returns = [event._asdict() for event in admitted.values()]  # from void orders
        if duplicate_count := np.count_nonzero(~is_kept) - len(returns):
            report.add_note(f"Duplicate rows, skipped: {duplicate_count:,}")
        table = pa.concat_tables(
            [table.filter(is_kept), pa.Table.from_pylist(returns, EVENT_ROW_SCHEMA)]
        )

    timestamps = table["timestamp"].fill_null(np.iinfo(np.int64).max).to_numpy().copy()
    if len(rows := np.flatnonzero(timestamps > times.now())):
        future_events = _get_events_at(table, rows)
        assigned_columns = assign_timestamps(
            future_events, [event.timestamp for event in future_events], {}
        )
        timestamps[rows] = assigned_columns.get("timestamp", timestamps[rows])
    return (
        table.drop_columns("timestamp")
        .append_column("timestamp", [timestamps])
        .select(_KEPT_COLUMNS)
    )


def _find_duplicate_key_rows(table: pa.Table, names: list[str]) -> Ints:
    """Return the indices of rows whose columns `names` are non-null and equal another row's."""
    keyed = table.select(names).append_column("row", [np.arange(len(table))]).drop_null()
    groups = keyed.group_by(names).aggregate([("row", "list")])["row_list"]
    shared = groups.filter(compute.greater(compute.list_value_length(groups), 1))
    return np.array(compute.list_flatten(shared), np.int64)


def _get_events_at(table: pa.Table, rows: Ints) -> list[Event]:
    return [event for batch in table.take(rows).to_batches() for event in to_events(batch)]


def _to_event_columns(events: pa.RecordBatch) -> EventColumns:
    """Drop impressions and keep `order_id` on purchases only, as the store's log reader does."""
    events = drop_impressions(events)
    is_purchase = _mask_category(events, EventCategory.PURCHASE)
    orders = compute.if_else(is_purchase, events["order_id"], None)
    return EventColumns(*(column.to_pylist() for column in (*events.columns[:5], orders)))


def _mask_category(events: pa.Table | pa.RecordBatch, category: EventCategory) -> pa.Array:
    return compute.is_in(events["type"], pa.array(list_spellings(category)))
