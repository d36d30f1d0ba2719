"""The correction's training examples: validation queries, run through the serving pipeline."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.evaluation.pipeline_recommender import PipelineRecommender, TrainedModel
from pgcn.model.evaluation.validation import ValidationSplit
from pgcn.model.features.correction_inputs import UNSEEN_CANDIDATES, CorrectionInputs
from pgcn.model.ranking.correction import run_first_stage
from pgcn.model.ranking.queries import QueryBatch, build_queries
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import load_model

# The columns of an example: the other unseen items as one, the candidates, and the other own items.
CANDIDATE_COLUMNS, UNSEEN_COLUMNS = slice(1, -1), slice(1 + UNSEEN_CANDIDATES)
PADDING_LOGIT = -50
_MAX_SCORES_PER_BATCH, _MAX_QUERIES_PER_BATCH = 1 << 22, 128


class CorrectionExamples(NamedTuple):
    query: Ints  # (example_count,): an index into the split's queries, ascending
    candidate_features: Floats  # see `CorrectionInputs`
    query_features: Floats
    logits: Floats  # (example_count, column_count), before the correction
    labels: Floats  # how many of the column's items were chosen

    def take(self, selection: Array | slice) -> CorrectionExamples:
        return CorrectionExamples._make(array[selection] for array in self)


def build_correction_examples(
    split: ValidationSplit, snapshot: Snapshot
) -> CorrectionExamples | None:
    """Return an example for each query that has a history or a context, if there is any.

    `snapshot` has the correction's path weights. Its layers are not read.
    """
    parts = list(_iterate_examples(split, TrainedModel(load_model(snapshot))))
    return CorrectionExamples(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def _iterate_examples(split: ValidationSplit, model: TrainedModel) -> Iterator[CorrectionExamples]:
    recommender = PipelineRecommender(lambda _: model, split.feedback_config, split.is_temporal)
    recommender.train(split.training_set)
    replay, correction = split.replay_popularity(), model.serving_model.correction
    assert correction
    size = np.clip(_MAX_SCORES_PER_BATCH // len(split.dataset.items), 8, _MAX_QUERIES_PER_BATCH)
    # With stale popularity, the MLP would credit the paths for merely being up to date.
    size, request = min(size, split.queries_per_update), RecommendationRequest(exclude_seen=False)
    for start in range(0, len(split.queries), size):
        batch = split.queries.take(slice(start, start + size))
        pipeline, source = recommender.prepare_pipeline(batch, replay.advance_to(batch.time[0]))
        context = pipeline.build_context(request, source.user_ids.get_ids(), source, batch.time)
        queries = build_queries(context)
        if first := run_first_stage(queries, correction):
            logits, labels = _label_columns(queries, first.inputs, batch.get_targets())
            indices = start + np.arange(len(batch))
            examples = CorrectionExamples(indices, *first.inputs[1:], logits, labels)
            yield examples.take(first.search.query_indices)


def _label_columns(
    queries: QueryBatch, inputs: CorrectionInputs, targets: Sequences
) -> tuple[Floats, Floats]:
    """Return the logits and the labels. The first and last columns make the softmax exact."""
    assert queries.encoding.pair_logits
    pairs, pair_logits = queries.encoding.pair_logits
    logits = queries.items.multiply(queries.encoding.vectors)
    logits[pairs.user, pairs.item] += pair_logits
    odds = np.exp(logits.clip(PADDING_LOGIT, -PADDING_LOGIT, out=logits), out=logits)
    labels = np.zeros_like(odds)
    labels[targets.user, targets.item] = 1

    query, is_candidate = np.arange(len(odds))[:, None], inputs.row != UNKNOWN
    candidates = query.repeat(inputs.row.shape[1], 1)[is_candidate], inputs.row[is_candidate]
    columns = []
    for values in (odds, labels):
        values *= queries.context.item_store.listable.mask[:UNKNOWN]
        selected = values[query, inputs.row] * is_candidate
        values[candidates] = 0
        own = np.bincount(pairs.user, values[pairs.user, pairs.item], len(values))
        values[pairs.user, pairs.item] = 0
        columns.append(np.column_stack((values.sum(axis=1), selected, own.astype(np.float32))))
    return np.log(columns[0] + np.float32(np.exp(PADDING_LOGIT))), columns[1]
