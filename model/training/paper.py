"""A training run of the paper's recipes, `pgcn-c` and `pgcn-a`."""

import math
from dataclasses import replace

import numpy as np

from pgcn.model.evaluation.acceptance import validate_model
from pgcn.model.evaluation.metrics import estimate_mean
from pgcn.model.evaluation.ranks import rank_cases
from pgcn.model.evaluation.splits import Cases
from pgcn.model.evaluation.validation import ValidationSplit
from pgcn.model.recipes.contract import TrainingInput, TrainingResult
from pgcn.model.recipes.paper.hyperparameters import REFIT_EPOCH_SHARE
from pgcn.model.recipes.paper.trainer import PaperTrainer

EARLY_STOPPING_EPOCHS = 4  # without improvement
MIN_REPEAT_SHARE = 0.05  # From this share of repeat events on, early stopping ranks seen items.


def train_paper_model(inputs: TrainingInput) -> TrainingResult:
    """Split, fit with early stopping, validate, and refit on all events.

    The run is always cold, because a snapshot does not store the user embeddings.
    """
    split = ValidationSplit.from_last_baskets(
        inputs.dataset, inputs.feedback_config, inputs.sequences, inputs.config.seed
    )

    trainer = PaperTrainer(inputs, split.training_sequences)
    epoch_count = _fit_with_early_stopping(inputs, trainer, split.queries.to_cases())

    metrics = validate_model(trainer.build_result().load_model(), split)

    trainer.set_sequences(inputs.sequences)
    trainer.train(math.ceil(REFIT_EPOCH_SHARE * epoch_count), decay_learning_rate=True)

    result = trainer.build_result()
    metrics |= {"epochs": epoch_count, "curve": trainer.loss_curve.get_points(), "warm": False}
    return replace(result, snapshot=replace(result.snapshot, metrics=metrics))


def _fit_with_early_stopping(inputs: TrainingInput, trainer: PaperTrainer, cases: Cases) -> int:
    """Train until the mean log rank of `cases` stops falling, and return the epoch count."""
    repeats = bool(inputs.sequences.is_repeat.mean() >= MIN_REPEAT_SHARE)
    item_count, epoch_count = len(inputs.dataset.items), 0
    # Every case affects the log rank, so it has less variance than a metric with a cutoff.
    mean_log_ranks: list[float] = []
    while epoch_count < trainer.hyperparameters.max_epochs and not _has_plateaued(mean_log_ranks):
        trainer.train(1)
        epoch_count += 1
        if len(ranks := rank_cases(cases, trainer.build_scorer(), item_count, repeats=repeats)):
            mean_log_ranks.append(estimate_mean(np.log1p(ranks.rank), ranks.user, "per_user").mean)
    return epoch_count


def _has_plateaued(losses: list[float]) -> bool:
    earlier, recent = losses[:-EARLY_STOPPING_EPOCHS], losses[-EARLY_STOPPING_EPOCHS:]
    return bool(earlier) and min(recent) >= min(earlier)
