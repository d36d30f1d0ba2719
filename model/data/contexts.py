"""Event context and user attributes, encoded as one hashed value for each field."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np
from xxhash import xxh3_64_intdigest

from pgcn.model.arrays import Ints

Scalar = str | int | float | bool
ContextValues = Mapping[str, Scalar]
"""A flat object: a context, a user's attributes, or both with prefixed names."""

ContextReader = Callable[[Ints], Sequence[ContextValues]]
"""Takes ascending event indices, and returns each event's result of `merge_context`."""

CONTEXT_PREFIX = "context."
USER_PREFIX = "user."
MAX_FIELDS = 16
# More than a model reads, so that the training sets of an evaluation have contexts too.
MAX_CONTEXT_EVENTS = 1_000_000
_PAGE_SIZE = 20_000
_BOOLEANS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class ContextTable:
    """The rows that `Events.context` indexes. Row 0 is all zeros. Rows need not be distinct."""

    fields: list[str] = field(default_factory=list)  # such as "context.city" and "user.lang"
    # int32 of shape (row_count, len(fields)): a value's hash, or 0 where it is absent
    values: Ints = field(default_factory=lambda: np.zeros((1, 0), np.int32))

    @classmethod
    def from_events(cls, user: Ints, time: Ints, read: ContextReader) -> tuple[Self, Ints | None]:
        """Encode the contexts of the newest MAX_CONTEXT_EVENTS events.

        Args:
            user: Shape (event_count,).
            time: Shape (event_count,).
            read: Called for one page of events at a time.

        Returns:
            The table, and each event's row in it, or None if the table has no field.
        """
        newest = np.sort(time.argsort(kind="stable")[-MAX_CONTEXT_EVENTS:])
        sample = np.sort(np.random.default_rng(0).permutation(newest)[:_PAGE_SIZE])
        if not (fields := _select_fields(user[sample], read(sample))):
            return cls(), None
        values = np.zeros((len(newest) + 1, len(fields)), np.int32)
        for start in range(0, len(newest), _PAGE_SIZE):
            page = slice(start, start + _PAGE_SIZE)
            values[1:][page] = encode_contexts(fields, read(newest[page]))
        rows = np.zeros(len(time), np.int32)
        rows[newest] = np.arange(1, len(values)) * values[1:].any(axis=1)
        return cls(fields, values), rows

    def get_values(self, rows: Ints, fields: Sequence[str]) -> Ints:
        """Return shape (len(rows), len(fields)), with zeros for a field that the table lacks."""
        values = np.zeros((len(rows), len(fields)), np.int32)
        for column, name in enumerate(fields):
            if name in self.fields:
                values[:, column] = self.values[rows, self.fields.index(name)]
        return values


def merge_context(context: ContextValues | None, attributes: ContextValues | None) -> ContextValues:
    """Join an event's or a request's context and its user's attributes, with prefixed names."""
    merged = {CONTEXT_PREFIX + name: value for name, value in context.items()} if context else {}
    if attributes:
        merged |= {USER_PREFIX + name: value for name, value in attributes.items()}
    return merged


def encode_contexts(fields: Sequence[str], rows: Sequence[ContextValues]) -> Ints:
    """Hash results of `merge_context` to int32 of shape (len(rows), len(fields)), 0 if absent."""
    hashes = [hash_value(row.get(name, "")) for row in rows for name in fields]
    return np.array(hashes, np.int32).reshape(len(rows), len(fields))


@lru_cache(maxsize=1 << 14)
def hash_value(value: Scalar) -> int:
    """Return a positive int32 that is the same in every process, or 0 for blank text.

    A CSV cell hashes as its JSON value does: "42", 42 and 42.0 are equal, as are "true", true
    and 1. Case and surrounding spaces are ignored.
    """
    text = str(value).strip().casefold()
    text = _BOOLEANS.get(text, text)
    with suppress(ValueError):
        if abs(number := float(text)) < 2**53:
            text = repr(number + 0.0)  # The sum turns -0.0 into 0.0.
    return xxh3_64_intdigest(text.encode()) % 0x7FFFFFFF + 1 if text else 0


def _select_fields(users: Ints, contexts: Sequence[ContextValues]) -> list[str]:
    """Return the MAX_FIELDS names that most users have, so that no one user displaces a field."""
    pairs = zip(users.tolist(), contexts, strict=True)
    present = {(name, user) for user, context in pairs for name in context}
    counts = Counter(name for name, _ in present)
    return sorted(sorted(counts, key=lambda name: (-counts[name], name))[:MAX_FIELDS])
