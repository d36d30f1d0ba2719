import numpy as np

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences
from pgcn.model.evaluation.baselines import HistoryScorer, PopularityScorer
from pgcn.model.evaluation.splits import leave_last_out
from tests.model.small_datasets import build_events, build_histories


def rank_items(scorer, history):
    events = build_histories([*history, 0])
    return np.argsort(-scorer(leave_last_out(events).cases)[0]).tolist()


def test_history_scorer_ranks_seen_items_then_successors_then_popular_items():
    events = build_histories([1, 4], [1, 4], [1, 3], [0], [0], [0], [0], [5])
    scorer = HistoryScorer(Sequences.from_events(events, 7, FeedbackConfig()), FeedbackConfig())
    assert rank_items(scorer, [1, 2, 1]) == [1, 2, 4, 3, 0, 5, 6]


def test_half_life_ranks_recent_events_first():
    sequences = Sequences.from_events(
        build_events([(0, 0, 0), (1, 0, 0), (2, 1, 100)]), 2, FeedbackConfig()
    )
    assert rank_items(PopularityScorer(sequences), [0, 0]) == [0, 1]
    assert rank_items(PopularityScorer(sequences, half_life=10), [0, 0]) == [1, 0]
