"""The saved model: a zip archive of a snapshot, Parquet and JSON, so loading runs no code."""

import json
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfileobj
from tempfile import NamedTemporaryFile
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from pgcn.errors import UserError
from pgcn.files.atomic_write import write_atomically
from pgcn.library.inputs import MemoryStore
from pgcn.model.arrays import Floats
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.errors import UnreadableSnapshot
from pgcn.store.catalog import ItemRecord, decode_item_json, encode_item_json

FORMAT_VERSION = 2
_METADATA_MEMBER, _SNAPSHOT_MEMBER, _EVENTS_MEMBER = (
    "pgcn.json",
    "snapshot.safetensors",
    "events.parquet",
)
_USER_VECTORS_MEMBER = "user_vectors.npy"
_SETTING_NAMES = "event_weights", "seen_types", "placements"


@dataclass(frozen=True)
class ModelState:
    """Everything that determines a model's recommendations."""

    contents: MemoryStore
    snapshot: Snapshot
    user_vectors: Floats | None  # in order of id
    event_weights: dict[str, float]
    seen_types: list[str]
    placements: dict[str, dict[str, Any]]

    def save(self, path: Path) -> None:
        """Write the archive to `path` atomically."""
        metadata = {
            "format": FORMAT_VERSION,
            **{name: getattr(self, name) for name in _SETTING_NAMES},
            "notes": self.contents.notes,
            "read_at": self.contents.read_at,
            "items": [item._asdict() for item in self.contents.items],
            "users": self.contents.users,
        }
        with write_atomically(path) as temporary_path:
            self.snapshot.save(temporary_path)
            snapshot = temporary_path.read_bytes()
            temporary_path.unlink()  # `Snapshot.save` creates it with mode 0600.
            with ZipFile(temporary_path, "w") as archive:
                archive.writestr(_METADATA_MEMBER, encode_item_json(metadata))
                archive.writestr(_SNAPSHOT_MEMBER, snapshot)
                with archive.open(_EVENTS_MEMBER, "w", force_zip64=True) as file:
                    parquet.write_table(self.contents.events, file, compression="zstd")
                if self.user_vectors is not None:
                    with archive.open(_USER_VECTORS_MEMBER, "w", force_zip64=True) as file:
                        np.save(file, self.user_vectors, allow_pickle=False)

    @classmethod
    def open(cls, path: Path) -> ModelState:
        """Read the archive at `path`. Raises `UserError` if it is corrupt or too new."""
        try:
            with ZipFile(path) as archive:
                return cls._read(archive)
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError, pa.ArrowException) as error:
            reason = f"it is damaged, or was not written by Model.save ({error})"
        except UnreadableSnapshot as error:
            reason = str(error)
        raise UserError(f"{path}: {reason}")

    @classmethod
    def _read(cls, archive: ZipFile) -> ModelState:
        metadata = json.loads(archive.read(_METADATA_MEMBER))
        if metadata["format"] > FORMAT_VERSION:
            raise UnreadableSnapshot("a newer release of pgcn saved it: upgrade to open it")
        # The snapshot's memory map stays valid after its file is deleted.
        with archive.open(_SNAPSHOT_MEMBER) as member, NamedTemporaryFile() as extracted:
            copyfileobj(member, extracted)
            extracted.flush()
            snapshot = Snapshot.open(Path(extracted.name))
        vectors = None
        if _USER_VECTORS_MEMBER in archive.namelist():
            with archive.open(_USER_VECTORS_MEMBER) as file:
                vectors = np.load(file, allow_pickle=False)
        events = parquet.ParquetFile(pa.BufferReader(archive.read(_EVENTS_MEMBER))).read()
        if "context" not in events.column_names:  # Format 1 has neither contexts nor users.
            events = events.append_column("context", pa.nulls(len(events), pa.string()))
        items = [ItemRecord(**decode_item_json(item)) for item in metadata["items"]]
        contents = MemoryStore(
            events, items, metadata["notes"], metadata["read_at"], metadata.get("users", {})
        )
        return cls(contents, snapshot, vectors, **{name: metadata[name] for name in _SETTING_NAMES})
