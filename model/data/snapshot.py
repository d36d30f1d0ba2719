"""A trained model as one immutable, memory-mappable file. It holds nothing about any one user."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pgcn.model.arrays import Array, Floats
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.errors import UnreadableSnapshot

FORMAT_VERSION = 3
_DTYPES = {"F": "f", "I": "i", "U": "u"}
_PARTS = "encoder", "training", "index", "neighbours"
_DETAILS = "direction_width", "config", "metrics", "schema", "format"

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Snapshot:
    items: Vocabulary
    item_vectors: Floats  # the learned columns of hᵢ, (items, width), float32
    direction_width: int  # the leading columns that say what an item is like
    config: dict[str, Any]
    encoder: Arrays  # the weights that compute hᵤ
    training: Arrays = field(default_factory=dict)  # what a warm run resumes from
    index: Arrays = field(default_factory=dict)  # the ANN index
    neighbours: Arrays = field(default_factory=dict)  # what the dashboard draws of the graphs
    metrics: dict[str, Any] = field(default_factory=dict)
    schema: Mapping[str, Sequence[str]] = field(default_factory=dict)  # feature names; format 3
    format: int = FORMAT_VERSION

    def save(self, path: Path) -> None:
        """Write the snapshot as one safetensors file."""
        arrays = {
            "item_vectors": self.item_vectors,
            **{f"items/{part.name}": getattr(self.items, part.name) for part in fields(self.items)},
            **{f"{part}/{name}": a for part in _PARTS for name, a in getattr(self, part).items()},
        }
        save_file(
            {name: np.require(array, requirements="C") for name, array in arrays.items()},
            path,
            metadata={"pgcn": json.dumps({name: getattr(self, name) for name in _DETAILS})},
        )

    @classmethod
    def open(cls, path: Path) -> Snapshot:
        """Map the file into memory, read-only, so that processes share its pages."""
        try:
            details, arrays = _map_safetensors(path)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UnreadableSnapshot(f"the snapshot is damaged: {error}") from error
        if (found := details["format"]) > FORMAT_VERSION:
            raise UnreadableSnapshot(
                f"the snapshot has format {found}; this release reads up to {FORMAT_VERSION}"
            )
        prefixes = _FORMAT_1 if found == 1 else {part: f"{part}/" for part in _PARTS}
        details |= {part: select_by_prefix(prefix, arrays) for part, prefix in prefixes.items()}
        return cls(
            Vocabulary(**select_by_prefix("items/", arrays)), arrays["item_vectors"], **details
        )


_FORMAT_1 = {"encoder": "weights/", "index": "weights/search/", "neighbours": "weights/neighbours/"}


def select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _map_safetensors(path: Path) -> tuple[dict[str, Any], Arrays]:
    """The library validates the file but copies what it loads, so the views are made here."""
    content = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int(content[:8].view("<u8")[0])
    arrays = {}
    with safe_open(path, "numpy") as file:
        for name in file.offset_keys():
            entry = file.get_slice(name)
            kind, shape = entry.get_dtype(), entry.get_shape()
            dtype = "?" if kind == "BOOL" else f"<{_DTYPES[kind[0]]}{int(kind[1:]) // 8}"
            arrays[name] = np.ndarray(shape, dtype, content, start)
            start += arrays[name].nbytes
        return json.loads(file.metadata()["pgcn"]), arrays
