"""The correction's part in a training run: fit it, and keep it only if validation shows a gain."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pgcn.model.data.dataset import Dataset
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.evaluation.validation import ValidationSplit
from pgcn.model.features.event_graph import MAX_GRAPH_EVENTS
from pgcn.model.ranking.correction_model import CorrectionModel
from pgcn.model.recipes.contract import TrainingInput
from pgcn.model.recipes.live import correction_fit
from pgcn.model.recipes.live.correction_examples import (
    CorrectionExamples,
    build_correction_examples,
)
from pgcn.model.recipes.live.path_weights import measure_path_weights

MIN_QUERIES = 300  # to introduce a correction
_MIN_GAIN = 0.01  # nats per query. Less would not repay the time that it adds to each request.
_EPOCHS, _WARM_EPOCHS, _FINAL_EPOCHS = 10, 2, 6
# `min_timestamp` admits more events than a worker needs, so that its scan ends early.
_WINDOW_SLACK = 1.25


def create_correction(
    dataset: Dataset, sequences: Sequences, random: np.random.Generator
) -> CorrectionModel:
    """Return a correction of 0, with the path weights of `sequences`."""
    times, count = dataset.events.time, int(_WINDOW_SLACK * MAX_GRAPH_EVENTS)
    return CorrectionModel(
        correction_fit.initialize_layers(random),
        *measure_path_weights(dataset, sequences),
        min_timestamp=int(np.partition(times, -count)[-count]) if len(times) > count else 0,
    )


@dataclass(frozen=True)
class CorrectionRun:
    """A correction that validation has accepted, and what is needed to finish its fit."""

    model: CorrectionModel
    examples: CorrectionExamples | None
    random: np.random.Generator

    @classmethod
    def fit(
        cls,
        inputs: TrainingInput,
        split: ValidationSplit,
        checkpoint: Snapshot,
        first_validation_query: int,
    ) -> Self | None:
        """Fit on the queries before `first_validation_query`, and judge on the rest.

        A new correction needs a significant gain. That of a warm start stays unless it
        significantly loses.
        """
        previous = inputs.warm_start and CorrectionModel.from_snapshot(inputs.warm_start.snapshot)
        if not previous and len(split.queries) < MIN_QUERIES:
            return None
        random = np.random.default_rng(inputs.config.seed)
        model = create_correction(split.dataset, split.training_sequences, random)
        if previous:
            model = replace(model, layers=previous.layers)
        examples = build_correction_examples(split, model.add_to_snapshot(checkpoint))
        if examples is None or examples.query[-1] < first_validation_query:
            return cls(model, None, random) if previous else None

        is_earlier = examples.query < first_validation_query
        epochs = _WARM_EPOCHS if previous else _EPOCHS
        layers = correction_fit.fit_layers(model.layers, examples.take(is_earlier), epochs, random)
        gain = correction_fit.estimate_gain(layers, examples.take(~is_earlier), split.queries.user)
        if previous:
            is_accepted = gain.mean + gain.margin > 0
        else:
            is_accepted = gain.mean > max(gain.margin, _MIN_GAIN)
        return cls(replace(model, layers=layers), examples, random) if is_accepted else None

    def finish(self) -> CorrectionModel:
        """Continue the fit on all queries, including those that judged it."""
        if self.examples is None:
            return self.model
        layers = correction_fit.fit_layers(
            self.model.layers, self.examples, _FINAL_EPOCHS, self.random
        )
        return replace(self.model, layers=layers)
