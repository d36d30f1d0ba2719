"""One copy of the serving snapshot on each host, which its workers map and share."""

import hashlib
import logging
from pathlib import Path

from filelock import FileLock

from pgcn.model.data.snapshot import Snapshot
from pgcn.model.errors import UnreadableSnapshot
from pgcn.store import registry, snapshots
from pgcn.store.database import Store

logger = logging.getLogger(__name__)


class SnapshotCache:
    def __init__(self, store: Store, cache_dir: Path | None) -> None:
        self._store = store
        self._unreadable: set[str] = set()
        if store.file and not cache_dir:
            self._directory = Path(f"{store.file}-cache")
        else:
            store_name = hashlib.sha256(str(store).encode()).hexdigest()[:16]
            self._directory = (cache_dir or Path.home() / ".cache" / "pgcn") / store_name

    def list_servable(self) -> list[tuple[int, str]]:
        """The version and digest of each model that may serve, less those that failed to open."""
        with self._store.read() as connection:
            models = registry.list_servable(connection)
        return [(version, digest) for version, digest in models if digest not in self._unreadable]

    def open_serving(self) -> tuple[int, Snapshot] | None:
        """The most preferred version that is intact and in a format that this release reads."""
        for version, digest in self.list_servable():
            try:
                return version, self._open(version, digest)
            except UnreadableSnapshot as error:
                logger.error("Skipping model %d: %s", version, error)
                self._unreadable.add(digest)
        return None

    def _open(self, version: int, digest: str) -> Snapshot:
        self._directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        path = self._directory / f"{digest}.safetensors"
        with FileLock(self._directory / "lock"):
            if not path.exists() or hash_file(path) != digest:
                # A process that still maps an old file keeps its pages until it lets go.
                for old in self._directory.glob("*.safetensors"):
                    old.unlink()
                with path.open("wb") as file:
                    snapshots.download_snapshot(self._store, version, file)
                if hash_file(path) != digest:
                    raise UnreadableSnapshot("the snapshot does not match its checksum")
            return Snapshot.open(path)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
