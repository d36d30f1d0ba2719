"""Building a snapshot's search index, in a process that has not loaded torch.

faiss and torch each bring an OpenMP library, and two in one process can crash on macOS.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from pgcn.model.arrays import Floats
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.snapshot import Arrays, Snapshot
from pgcn.model.features.item_vectors import ItemVectors
from pgcn.model.ranking.ann_index import MIN_ITEMS, build_index
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories, build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import load_model
from pgcn.model.recipes.contract import TrainingResult
from pgcn.processes import exit_with_parent
from pgcn.store.dataset_loader import StoredDataset

_SAMPLED_USERS = 500


def save_with_index(
    trained: TrainingResult, stored: StoredDataset, feedback_config: FeedbackConfig, path: Path
) -> None:
    """The index is tuned on real users, half in the middle of a visit and half as they return."""
    snapshot, dataset = trained.snapshot, stored.log
    snapshot.save(path)
    if len(snapshot.items) < MIN_ITEMS:
        return
    users = np.random.default_rng(0).permutation(len(stored.user_ids))[:_SAMPLED_USERS]
    events = dataset.events.take(np.isin(dataset.events.user, users))
    histories = UserHistories.from_dataset(replace(dataset, events=events))
    starts, ends = histories.starts[:-1], histories.starts[1:]
    source = MemoryDataSource(histories, stored.user_ids, starts, ends, trained.user_vectors)
    pipeline = Pipeline(build_item_store(load_model(snapshot), dataset, feedback_config))
    timestamps = np.where(users % 2, dataset.events.time.max(), 0)
    queries = pipeline.build_queries(
        RecommendationRequest(), stored.user_ids.get_ids(users), source, timestamps
    )
    sample = queries.encoding.vectors[queries.encoding.is_usable]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exit_with_parent) as process:
        index = process.submit(_build_from_file, path, queries.items.popularity, sample).result()
    path.unlink()
    replace(snapshot, index=index).save(path)


def _build_from_file(path: Path, popularity: Floats, queries: Floats) -> Arrays:
    snapshot = Snapshot.open(path)
    trained = snapshot.item_vectors
    return build_index(
        ItemVectors(trained, trained[:0], popularity, snapshot.direction_width), queries
    )
