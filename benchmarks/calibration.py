"""The calibration of scores: python -m benchmarks.calibration DATASET...

One model is trained on the first 90% of the events. It scores every item, seen or not, before
each basket of the last 10%. Users with no usable history have no scores.
"""

from dataclasses import replace

import numpy as np
import typer
from scipy.special import expit

from benchmarks.datasets import load_replay
from pgcn.model.arrays import Floats, Ints
from pgcn.model.evaluation.pipeline_recommender import PipelineRecommender
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.features.decayed_counts import DecayedPopularity
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import build_config
from pgcn.model.training.run import train_model

BOUNDS = 0.003, 0.03, 0.15


class CalibrationRecorder(PipelineRecommender):
    """Sums the expected and the observed number of targets in each band of scores."""

    expected = observed = np.zeros(len(BOUNDS) + 1)

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        pipeline, source = self.prepare_pipeline(queries, popularity)
        request = RecommendationRequest(exclude_seen=False)
        batch = pipeline.build_queries(request, source.user_ids.get_ids(), source, queries.time)
        logits: Floats = batch.items.multiply(batch.encoding.vectors)
        pairs, pair_logits = batch.encoding.pair_logits
        logits[pairs.user, pairs.item] += pair_logits
        labels, targets = np.zeros(logits.shape), queries.get_targets()
        labels[targets.user, targets.item] = 1
        cells = np.ix_(batch.encoding.is_usable, pipeline.item_store.listable.rows)
        scores = expit(logits[cells]).ravel()
        band = np.digitize(scores, BOUNDS)
        self.expected = self.expected + np.bincount(band, scores, len(self.observed))
        self.observed = self.observed + np.bincount(band, labels[cells].ravel(), len(self.observed))
        return super().recommend(queries, popularity, k)


def main(datasets: list[str]) -> None:
    for dataset in datasets:
        replay = load_replay(dataset)
        recorder = CalibrationRecorder(
            lambda training_set: train_model(training_set, build_config()).load_model(),
            replay.feedback_config,
        )
        replace(replay, round_starts=replay.round_starts[:1]).run({"live": recorder})
        bands = zip(recorder.observed, recorder.expected, strict=True)
        print(
            dataset,
            *(f"| {observed / expected:.2f} ({observed:,.0f})" for observed, expected in bands),
        )


if __name__ == "__main__":
    typer.run(main)
