import gzip

import pytest

from benchmarks import datasets


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    """A set named `films`: 10 users rate items 0 to 3 with 9 of 10, and then item 4 with 3."""
    monkeypatch.setenv("PGCN_DATA_DIR", str(tmp_path))
    rows = [
        f"{user},{item},{1_700_000_000 + 5 * user + item},{3 if item == 4 else 9}"
        for user in range(10)
        for item in range(5)
    ]
    text = "\n".join(["user_id,item_id,timestamp,rating", *rows])
    (directory := tmp_path / "films").mkdir()
    (directory / "events.csv.gz").write_bytes(gzip.compress(text.encode()))
    return directory


@pytest.mark.usefixtures("dataset_directory")
def test_low_ratings_are_not_targets():
    task, replay = datasets.load_task("films", "last"), datasets.load_replay("films")
    assert task.feedback_config.max_rating == replay.feedback_config.max_rating == 10
    assert task.training_set.items.get_ids(task.cases.item) == ["3"] * 10
    assert replay.dataset.items.get_ids(replay.queries.get_targets().item) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("name", "encode"), [("items.csv", bytes), ("items.csv.gz", gzip.compress)]
)
def test_catalog_is_loaded_if_the_set_has_one(dataset_directory, name, encode):
    assert datasets.load_dataset("films").features.names == []
    (dataset_directory / name).write_bytes(encode(b"item_id,categories\n0,Drama|War\nnew,War\n"))
    dataset = datasets.load_dataset("films")
    assert dataset.features.names == ["category:Drama", "category:War"]
    assert "new" in dataset.items.get_ids()
