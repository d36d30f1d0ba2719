"""Reads valid item updates from a file or a table, without a database."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from tempfile import TemporaryFile
from typing import Any

from pgcn import times
from pgcn.files import cells
from pgcn.files.column_aliases import (
    AMBIGUOUS_SALE_FLAGS,
    CODE_WORDS,
    ITEM_PROFILE,
    SALE_FLAGS,
    STOCK_WORDS,
)
from pgcn.files.columns import has_word, to_snake_case
from pgcn.files.formats import build_word_lookup, normalize_name
from pgcn.files.inheritance import FirstRowStore, fill_from_first_rows
from pgcn.files.messages import ImportOption
from pgcn.files.reading import Source
from pgcn.files.row_validation import FieldBatch, RowValidator, open_validator
from pgcn.files.rows import PREVIEW_ROW_COUNT, ImportReport, RowBatch, format_names
from pgcn.model.ranking.catalog import EMBEDDING_DTYPE, TEXT_FIELDS
from pgcn.store.catalog import ItemRecord

_SALE_FLAGS = build_word_lookup(SALE_FLAGS)
_AMBIGUOUS_SALE_FLAGS = build_word_lookup({True: AMBIGUOUS_SALE_FLAGS})


def read_item_updates(
    source: Source, report: ImportReport | None = None
) -> Iterator[list[dict[str, Any]]]:
    """Yield batches of updates for `apply_item_update`: an `item_id` and the fields to set."""
    report = report or ImportReport()
    with open_validator(source, ITEM_PROFILE, report) as validator, TemporaryFile() as file:
        reader = _ItemReader(source, validator, report, FirstRowStore(file))
        for batch in validator.iterate_batches(reader.prepare):
            reader.read(batch)
            valid_columns = validator.select_valid_rows(
                batch, (*ItemRecord._fields, "attribute_updates")
            )
            del valid_columns["line"]
            updates = [
                {
                    field: cell
                    for field, cell in zip(valid_columns, row, strict=True)
                    if cell is not None
                }
                for row in zip(*valid_columns.values(), strict=True)
            ]
            # As with `PUT /items`, an update restores a deleted item, unless `deleted` is mapped.
            for update in () if "deleted" in valid_columns else updates:
                update |= {"deleted": False} if len(update) > 1 else {}
            preview = updates[: PREVIEW_ROW_COUNT - len(report.first_rows)]
            report.first_rows += map(_build_preview, preview)
            yield updates
        names, extra_positions = validator.columns.names, validator.columns.extra_positions
        if extra_positions:
            extra_names = [names[position] for position in extra_positions]
            report.add_note(f"Other columns, as attributes: {format_names(extra_names)}")
        validator.finish(retained_positions=extra_positions)


def apply_item_update(item: ItemRecord, update: Mapping[str, Any]) -> ItemRecord:
    """Return `item` with `update` applied. `attribute_updates` are merged into its attributes."""
    item = item.apply_change({name: update[name] for name in ItemRecord._fields if name in update})
    attributes = {**item.attributes, **update.get("attribute_updates", {})}
    if "attributes" not in update:
        # Rules may name an attribute that an earlier release made from the same column.
        attributes |= {n: update[n] for n in TEXT_FIELDS if n in update and n in item.attributes}
    return item._replace(attributes=attributes)


def _build_preview(update: Mapping[str, Any]) -> dict[str, Any]:
    item = apply_item_update(ItemRecord(""), update)
    return item._asdict() | {"embedding": item.embedding and f"{item.embedding_width} numbers"}


class _ItemReader:
    def __init__(
        self,
        source: Source,
        validator: RowValidator,
        report: ImportReport,
        first_rows: FirstRowStore,
    ) -> None:
        self._source, self._validator, self._report = source, validator, report
        self._columns = validator.columns
        self._first_rows = first_rows  # A variant may follow its product anywhere in the file.
        self._embedding_size = 0  # in bytes; 0 until a row has an embedding

    def prepare(self, rows: RowBatch) -> Iterator[RowBatch]:
        positions, vendor = self._columns.positions, self._columns.vendor
        for index, name in enumerate(rows.names) if vendor.prefixes_codes else ():
            if has_word(name, CODE_WORDS):
                rows.columns[index] = [
                    cell.removeprefix("'") or None if isinstance(cell, str) else cell
                    for cell in rows.get_cells(index)
                ]
        if not vendor.inherited_fields or "family" not in positions:
            yield rows
            return
        ids, families = rows.get_cells(positions["item_id"]), rows.get_cells(positions["family"])
        keys = [family or item_id for family, item_id in zip(families, ids, strict=True)]
        inherited_positions = [
            positions[field] for field in vendor.inherited_fields if field in positions
        ]
        if "image" in positions and "price" in positions:
            prices = rows.get_cells(positions["price"])
            is_image_row = [
                key in self._first_rows or key in keys[max(0, index - 1) : index]
                if prices[index] is None and ids[index] in (None, key)
                else False
                for index, key in enumerate(keys)
            ]
            if any(is_image_row):
                self._report.add_note("Skipped the rows that only add an image to a product")
                keys = [key for key, skip in zip(keys, is_image_row, strict=True) if not skip]
                rows = rows.drop_rows(is_image_row)
        yield from fill_from_first_rows(rows, inherited_positions, keys, self._first_rows)

    def read(self, batch: FieldBatch) -> None:
        self._validator.decode_ids(batch, "item_id")
        batch.validate("item_id", is_required=True)
        separator = self._columns.vendor.separator
        if batch.is_verbatim:
            batch.decode("categories", partial(cells.decode_list, "|"))
        else:
            batch.decode("title", cells.make_nullable(cells.decode_text))
            for field in ("categories", "more_categories"):
                batch.decode(
                    field, cells.make_nullable(partial(cells.decode_categories, separator))
                )
        if "more_categories" in batch.values:
            batch.validate("categories")
            batch.validate("more_categories")
            pairs = zip(batch["categories"], batch["more_categories"], strict=True)
            batch.values["categories"] = [
                list(dict.fromkeys([*primary, *secondary]))
                if primary and secondary
                else primary or secondary
                for primary, secondary in pairs
            ]
        batch.decode("deleted", cells.make_nullable(cells.decode_flag))
        batch.decode("attributes", cells.make_nullable(cells.decode_json))
        for field in ("title", "categories", "deleted", "attributes"):
            batch.validate(field)
        self._read_attributes(batch)
        self._read_embeddings(batch)
        self._read_availability(batch)

    def _read_embeddings(self, batch: FieldBatch) -> None:
        """The most common width in the first batch that has embeddings is that of the file."""

        def check_width(embedding: bytes) -> bytes:
            if len(embedding) not in (0, self._embedding_size):
                actual, expected = (
                    size // EMBEDDING_DTYPE.itemsize
                    for size in (len(embedding), self._embedding_size)
                )
                raise ValueError(f"has width {actual}, and other rows have width {expected}")
            return embedding

        decode = partial(cells.decode_vector, self._source.decimal_mark)
        batch.decode("embedding", cells.make_nullable(decode))
        batch.validate("embedding")
        if sizes := Counter(map(len, filter(None, batch["embedding"]))):
            self._embedding_size = self._embedding_size or sizes.most_common(1)[0][0]
            batch.decode("embedding", check_width)

    def _read_text_fields(self, batch: FieldBatch, objects: Sequence[dict[str, Any]]) -> None:
        """Decode TEXT_FIELDS. An array or an object is added to the attributes in `objects`."""
        for field in filter(batch.values.__contains__, TEXT_FIELDS):
            if not batch.is_verbatim:
                batch.decode(field, cells.make_nullable(cells.decode_text))
            name, texts = to_snake_case(batch.rows.names[batch.positions[field]]), []
            for target, value in zip(objects, batch[field], strict=True):
                if isinstance(value, list | dict):
                    target[name] = value
                texts.append(None if isinstance(value, list | dict) else value)
            batch.values[field] = texts
            if field == "image_url":  # WooCommerce lists all of a product's images.
                batch.decode(field, None if batch.is_verbatim else _select_first_url)
            batch.validate(field)

    def _read_availability(self, batch: FieldBatch) -> None:
        """Set `available` to False if any signal column is. An override selects a single column."""
        positions, signals = batch.positions, []
        flag_positions = [
            positions[f] for f in ("available", "published", "status") if f in positions
        ]
        is_overridden = "available" in self._columns.overrides
        for position in (
            flag_positions if is_overridden else (*flag_positions, *batch.extra_positions)
        ):
            name = batch.rows.names[position]
            word = normalize_name(name).removeprefix("is")
            if position in flag_positions or word in _SALE_FLAGS:
                decode: cells.Decoder = partial(
                    cells.decode_flag, true_value=_SALE_FLAGS.get(word, True)
                )
            elif word in _AMBIGUOUS_SALE_FLAGS:
                decode = cells.decode_flag_word
            else:
                if not flag_positions and not is_overridden and has_word(name, STOCK_WORDS):
                    self._note_unmapped_stock(name, batch.rows.get_cells(position))
                continue
            signals.append(
                batch.decode_cells(
                    name, batch.rows.get_cells(position), cells.make_nullable(decode)
                )
            )
            if position not in flag_positions and False in signals[-1]:
                self._report.add_note(f"Some items are unavailable, because of the column {name!r}")
        if "stock" in batch.values:
            signals.append(_infer_in_stock(batch))
        if signals:
            batch.values["available"] = [
                False not in row if set(row) != {None} else None
                for row in zip(*signals, strict=True)
            ]

    def _note_unmapped_stock(self, name: str, counts: Sequence[Any]) -> None:
        """Add a note only, because a count of 0 may mean untracked stock or allowed backorders."""
        if "0" in counts or 0 in counts:
            option = ImportOption("columns", {"available": name})
            self._report.add_note(t"A 0 in {name!r} hides no item; if it should, use {option}")

    def _read_attributes(self, batch: FieldBatch) -> None:
        decimal_mark, timestamp_parser = self._source.decimal_mark, self._validator.timestamp_parser
        self._validator.decode_ids(batch, "family")
        decoders: dict[str, cells.Decoder] = {
            "price": partial(cells.decode_number, decimal_mark),
            "stock": partial(cells.decode_number, decimal_mark),
            "tags": lambda cell: cells.decode_list("|" if "|" in str(cell) else ",", cell),
            "created_at": lambda cell: _format_iso_8601(timestamp_parser.parse(cell)),
        }
        # A column such as `link` fills `url`, and is still an attribute under its own name.
        other_positions = [p for field, p in batch.positions.items() if field not in TEXT_FIELDS]
        alias_positions = {
            position
            for field, position in batch.positions.items()
            if position not in other_positions
            and to_snake_case(batch.rows.names[position]) != field
        }
        objects = batch.to_objects(sorted({*batch.extra_positions, *alias_positions}), decimal_mark)
        self._read_text_fields(batch, objects)
        for field in ITEM_PROFILE.attributes:
            batch.decode(field, cells.make_nullable(decoders.get(field, cells.decode_text)))
            for target, value in zip(objects, batch[field], strict=True):
                if value is not None:
                    target[field] = value
        batch.values["attribute_updates"] = [attributes or None for attributes in objects]
        batch.validate("attribute_updates")


def _select_first_url(cell: Any) -> Any:
    return cell.partition(", ")[0] if isinstance(cell, str) else cell


def _infer_in_stock(batch: FieldBatch) -> list[bool | None]:
    """Combine `stock` with the vendor's `stock_tracker` and `oversell` columns."""
    batch.decode("oversell", cells.make_nullable(cells.decode_flag))
    tracking_flags = batch.values.get("stock_tracker", [True] * len(batch.lines))
    return [
        bool(stock > 0 or oversell or not is_tracked) if isinstance(stock, int | float) else None
        for stock, oversell, is_tracked in zip(
            batch["stock"], batch["oversell"], tracking_flags, strict=True
        )
    ]


def _format_iso_8601(timestamp: int) -> str:
    try:
        return times.to_datetime(timestamp).isoformat().replace("+00:00", "Z")
    except OverflowError:
        raise ValueError("is outside the supported date range") from None
