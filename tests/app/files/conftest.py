import shutil

import pytest

from pgcn.store.database import Store


@pytest.fixture(scope="session")
def empty_sqlite_file(tmp_path_factory):
    store = Store(f"sqlite:///{tmp_path_factory.mktemp('empty')}/pgcn.db")
    store.migrate()
    store.close()
    return store.file


@pytest.fixture
def sqlite_store(empty_sqlite_file, tmp_path):
    """A second store, or the only one where no SQL is under test."""
    store = Store(f"sqlite:///{shutil.copy(empty_sqlite_file, tmp_path / 'other.db')}")
    yield store
    store.close()


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file
