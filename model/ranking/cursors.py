"""A cursor holds a hash of each item shown, so any process and model can continue from it."""

from base64 import b64decode, urlsafe_b64encode
from struct import Struct
from typing import NamedTuple
from zlib import crc32

import numpy as np

from pgcn.model.arrays import Array

MAX_SHOWN = 10_000  # Their hashes still fit into a URL.
ITEM_HASH = np.dtype("<u4")

_HEADER = Struct("<II")  # a checksum, and the offset of the first page


class Cursor(NamedTuple):
    offset: int
    shown: bytes  # ITEM_HASH values, concatenated

    @classmethod
    def decode(cls, text: str) -> Cursor:
        """Parse the `next` of a response. Raises ValueError if it is damaged or too long."""
        try:
            packed = b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)
        except ValueError:
            packed = b""
        is_complete = len(packed) >= _HEADER.size and len(packed) % ITEM_HASH.itemsize == 0
        checksum, offset = _HEADER.unpack_from(packed) if is_complete else (None, 0)
        shown = packed[_HEADER.size :]
        if checksum != crc32(shown, offset):
            raise ValueError("must be the `next` of an earlier reply, unchanged")
        if len(shown) > MAX_SHOWN * ITEM_HASH.itemsize:
            raise ValueError(f"reaches past {MAX_SHOWN:,} items; page further with `offset`")
        return cls(offset, shown)

    def encode(self) -> str:
        header = _HEADER.pack(crc32(self.shown, self.offset), self.offset)
        return urlsafe_b64encode(header + self.shown).rstrip(b"=").decode()


def shorten_hashes(hashes: Array) -> Array:
    """Convert the 64-bit hashes of item ids to ITEM_HASH values."""
    shortened: Array = (hashes >> np.uint64(32)).astype(ITEM_HASH)
    return shortened
