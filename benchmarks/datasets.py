"""The public data sets, read from the directory that PGCN_DATA_DIR names."""

import os
from pathlib import Path

from benchmarks.tasks import Task, get_views
from pgcn.library.inputs import MemoryStore
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.evaluation.replay import Replay
from pgcn.model.recipes import build_config


def get_events_path(name: str) -> Path:
    if not os.environ.get("PGCN_DATA_DIR"):
        raise SystemExit("Set PGCN_DATA_DIR to the directory that holds NAME/events.csv.gz.")
    return Path(os.environ["PGCN_DATA_DIR"], name, "events.csv.gz")


def read_store(name: str) -> MemoryStore:
    """Read a set's events, and its catalog if it has one, as `pgcn import` does."""
    events_path = get_events_path(name)
    items_path = min(events_path.parent.glob("items.csv*"), default=None)
    return MemoryStore.read(events_path, items_path, progress=False)


def load_dataset(name: str) -> Dataset:
    """Return the dataset that `pgcn train` would load after an import of the set."""
    return read_store(name).build_dataset()[0]


def infer_feedback_config(dataset: Dataset) -> FeedbackConfig:
    """Return the default event weights, with the rating scale of `dataset`."""
    return build_config().build_feedback_config(dataset.events)


def load_replay(name: str, validation: bool = False) -> Replay:
    """Return the replay of a set's newest tenth or, with `validation`, of the tenth before it."""
    dataset = load_dataset(name)
    return Replay.from_dataset(dataset, infer_feedback_config(dataset), validation)


def load_task(name: str, split: str) -> Task:
    """Return a set's leave-last-out task. `split` is a key of `tasks.SPLITS`."""
    dataset = load_dataset(name)
    return Task.from_dataset(dataset, infer_feedback_config(dataset), split, get_views(name, split))
