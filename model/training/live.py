"""A training run of the `live` recipe."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from pgcn.model.data.baskets import Baskets
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.evaluation.acceptance import validate_model
from pgcn.model.evaluation.validation import ValidationSplit
from pgcn.model.ranking.correction_model import CorrectionModel
from pgcn.model.recipes.contract import TrainingInput, TrainingResult
from pgcn.model.recipes.live import gating_fit
from pgcn.model.recipes.live.examples import build_examples
from pgcn.model.recipes.live.gating_fit import GaussianWeights, RankingExamples
from pgcn.model.recipes.live.scorer_weights import ScorerWeights
from pgcn.model.recipes.live.trainer import LiveTrainer
from pgcn.model.recipes.live.warm_start import can_resume
from pgcn.model.training.correction import CorrectionRun

FIT_UPDATE_SHARE = 0.75  # The refit gets the remaining updates.
VALIDATION_QUERY_SHARE = 0.3  # The earlier held-out queries fit the gating.


def train_live_model(inputs: TrainingInput) -> TrainingResult:
    """Split, fit the network, fit the scorer and validate, and refit on all events."""
    if inputs.warm_start and not can_resume(inputs.warm_start, inputs):
        inputs = replace(inputs, warm_start=None)
    known_event_count = inputs.warm_start.known_event_count if inputs.warm_start else None
    is_new = np.zeros(len(inputs.dataset.events), bool)
    if inputs.warm_start:
        is_new[known_event_count:] = True

    split = ValidationSplit.from_newest_events(
        inputs.dataset,
        inputs.feedback_config,
        inputs.sequences,
        inputs.config.seed,
        known_event_count,
    )

    trainer = LiveTrainer(inputs, Baskets.from_sequences(split.training_sequences))
    update_count = trainer.hyperparameters.update_count
    fit_update_count = round(FIT_UPDATE_SHARE * update_count)
    trainer.train(fit_update_count, is_new)

    # Validation reads a copy of the weights, so it can run during the refit.
    with ThreadPoolExecutor(1) as executor:
        checkpoint = trainer.build_snapshot()
        validation = executor.submit(_fit_scorer_and_validate, inputs, split, checkpoint)
        trainer.set_baskets(inputs.baskets)
        trainer.train(update_count - fit_update_count, is_new | split.is_held_out)
        snapshot = trainer.build_final_snapshot()
        scorer, correction, metrics = validation.result()

    metrics |= {"curve": trainer.loss_curve.get_points(), "warm": inputs.warm_start is not None}
    return TrainingResult(replace(_add_weights(snapshot, scorer, correction), metrics=metrics))


def _fit_scorer_and_validate(
    inputs: TrainingInput, split: ValidationSplit, checkpoint: Snapshot
) -> tuple[ScorerWeights, CorrectionModel | None, dict[str, Any]]:
    """Fit on the earlier queries, validate on the later, and then fit on those too."""
    previous = inputs.warm_start.snapshot if inputs.warm_start else None
    query_count = len(split.queries)
    first_validation_query = int((1 - VALIDATION_QUERY_SHARE) * query_count)

    def validate_scorer(
        scorer: ScorerWeights, correction: CorrectionModel | None
    ) -> dict[str, Any]:
        model = TrainingResult(_add_weights(checkpoint, scorer, correction)).load_model()
        previous_metrics = previous.metrics if previous else None
        return validate_model(model, split, first_validation_query, previous_metrics)

    def update_gating(examples: RankingExamples, prior: GaussianWeights) -> GaussianWeights:
        if "gating" in inputs.ablations or not len(examples.labels):
            return prior
        return gating_fit.fit_gating(examples, prior)

    prior = ScorerWeights.build_prior(len(inputs.dataset.items), previous, query_count)
    if not query_count:
        run = CorrectionRun.fit(inputs, split, prior.add_to_snapshot(checkpoint), 0)
        return prior, run.model if run else None, validate_scorer(prior, None)

    random = np.random.default_rng(inputs.config.seed)
    examples = build_examples(split, prior.add_to_snapshot(checkpoint), random)
    gating = update_gating(examples.take(slice(first_validation_query)), prior.gating)
    final_gating = update_gating(examples.take(slice(first_validation_query, None)), gating)
    # The softmax leaves the logits' level free. The correction needs the same level in both.
    scorer, final_scorer = (
        ScorerWeights(each, gating_fit.fit_calibration(examples, each.weights, prior.calibration))
        for each in (gating, final_gating)
    )
    del examples  # They are most of this thread's memory.

    run = CorrectionRun.fit(
        inputs, split, scorer.add_to_snapshot(checkpoint), first_validation_query
    )
    metrics = validate_scorer(scorer, run.model if run else None) | {"correction": run is not None}
    return final_scorer, run.finish() if run else None, metrics


def _add_weights(
    snapshot: Snapshot, scorer: ScorerWeights, correction: CorrectionModel | None
) -> Snapshot:
    snapshot = scorer.add_to_snapshot(snapshot)
    return correction.add_to_snapshot(snapshot) if correction else snapshot
