"""RecTools' EASE, tuned on validation events."""

from functools import partial

import numpy as np
from rectools.models import EASEModel

from benchmarks.matrices import build_seen_matrix
from benchmarks.peers.rectools_input import to_rectools_dataset
from benchmarks.peers.runner import run_main
from benchmarks.replay_peers import Peer, measure_peer
from benchmarks.tasks import Result, ScoreFunction, Task
from benchmarks.tuning import tune_method
from pgcn.model.arrays import Floats
from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.evaluation.ranks import CaseScorer
from pgcn.model.evaluation.replay import Replay

GRID = [{"regularization": value} for value in (30, 150, 750)]
# Its time grows with the cube of the items, and a replay fits it up to 14 times.
REPLAY_GRID = [{"regularization": value, "max_items": 6000} for value in (30, 150, 750, 3750)]


def fit_ease(
    training_set: Dataset, regularization: float, max_items: int | None = None
) -> ScoreFunction:
    events, item_count = training_set.events, len(training_set.items)
    _, first_indices = np.unique(np.stack([events.user, events.item]), axis=1, return_index=True)
    events = events.take(first_indices)
    by_users = np.argsort(-np.bincount(events.item), kind="stable")
    dataset = to_rectools_dataset(events.take(np.isin(events.item, by_users[:max_items])))
    weights = np.ascontiguousarray(EASEModel(regularization).fit(dataset).weight)
    known = dataset.item_id_map.external_ids

    def score(histories: Events) -> Floats:
        scores = np.full((histories.user_count, item_count), -np.inf, np.float32)
        scores[:, known] = build_seen_matrix(histories, item_count)[:, known] @ weights
        return scores

    return score


def fit_to_task(task: Task, regularization: float) -> CaseScorer:
    score = fit_ease(task.training_set, regularization)
    return lambda cases: score(cases.get_histories())


def main(data: Task | Replay) -> Result:
    if isinstance(data, Replay):
        return measure_peer(data, partial(Peer, fit_ease), REPLAY_GRID)
    return tune_method(data, fit_to_task, GRID)


if __name__ == "__main__":
    run_main(main)
