"""Offline evaluation of a recipe: passes the training run to the evaluator as its `fit`."""

from collections.abc import Sequence
from contextlib import suppress

from pgcn.model.data.dataset import Dataset
from pgcn.model.errors import BadSetting, ModelRejected, NotEnoughData
from pgcn.model.evaluation.custom_baseline import CustomBaseline
from pgcn.model.evaluation.metrics import HEADLINE_K
from pgcn.model.evaluation.pipeline_recommender import TrainedModel
from pgcn.model.evaluation.protocols import evaluate_replay, evaluate_static_split
from pgcn.model.evaluation.replay import ROUND_COUNT, Replay
from pgcn.model.evaluation.report import DEFAULT_KS, EvaluationReport, Group
from pgcn.model.evaluation.splits import SplitName
from pgcn.model.recipes.config import RecipeConfig
from pgcn.model.recipes.contract import ProgressCallback, WarmStart
from pgcn.model.training.run import train_model


def evaluate_recipe(
    dataset: Dataset,
    config: RecipeConfig,
    *,
    split: SplitName | None = None,
    test_start: int | None = None,
    baselines: Sequence[CustomBaseline] = (),
    negatives: int | None = None,
    ks: Sequence[int] = DEFAULT_KS,
    repeats: bool = False,
    on_progress: ProgressCallback = lambda fraction: None,
) -> EvaluationReport:
    """Train on part of `dataset`, and measure the model and the baselines on the rest.

    Args:
        dataset: All events.
        config: The recipe and its settings.
        split: By default `"replay"`, or `"last"` with `negatives`.
        test_start: In place of `split`, train once on the events before this timestamp, and
            replay all others.
        baselines: Methods to measure beside the two built-in baselines.
        negatives: Rank among this many sampled unseen items, not the whole catalog.
        ks: The cutoffs of the metrics. HEADLINE_K is always added.
        repeats: Whether the headline allows seen items. The report has both groups either way.
        on_progress: Called with the completed fraction of the training.

    Raises:
        BadSetting: The arguments conflict, or one of `baselines` fails.
        NotEnoughData: There are too few events to train or to test.
        ModelRejected: The model of a static split or of `test_start` failed its validation.
    """
    if test_start is not None and (split or negatives):
        raise BadSetting("test", "cannot be combined with split or negatives")
    if negatives and split == "replay":
        raise BadSetting("negatives", "a replay ranks the whole catalogue; choose another split")
    if negatives and baselines:
        raise BadSetting("negatives", "cannot be combined with baselines, which return lists")
    split, ks = split or ("last" if negatives else "replay"), sorted({*ks, HEADLINE_K})
    feedback_config = config.build_feedback_config(dataset.events)

    def fit(training_set: Dataset) -> TrainedModel:
        return train_model(training_set, config, None, on_progress).load_model()

    if test_start is not None:
        replay = Replay.from_cutoff(dataset, feedback_config, test_start)
        outcomes = evaluate_replay(replay, config.recipe, fit, max(ks), baselines)
    elif split == "replay":
        replay = Replay.from_dataset(dataset, feedback_config)
        retrainer = Retrainer(config, on_progress)
        outcomes = evaluate_replay(replay, config.recipe, retrainer.fit, max(ks), baselines)
        if retrainer.model is None:
            raise NotEnoughData("no model could be trained on the events before the newest tenth")
    else:
        outcomes = evaluate_static_split(
            dataset,
            feedback_config,
            config.recipe,
            fit,
            max(ks),
            baselines,
            split_name=split,
            negatives=negatives,
            seed=config.seed,
        )
    methods = outcomes.summarize_methods(ks, len(dataset.items))
    has_only_repeats = "unseen" not in methods[config.recipe]
    headline_group: Group = "all" if repeats or has_only_repeats else "unseen"
    return EvaluationReport(
        recipe=config.recipe,
        split=split if test_start is None else "test",
        negatives=negatives,
        headline_group=headline_group,
        methods=methods,
        outcomes=outcomes,
    )


class Retrainer:
    """Trains for each round of a replay as the service does, with a warm start where possible."""

    def __init__(
        self, config: RecipeConfig, on_progress: ProgressCallback = lambda fraction: None
    ) -> None:
        self._config, self._on_progress, self._round_index = config, on_progress, 0
        self._warm_start: WarmStart | None = None
        self.model: TrainedModel | None = None

    def fit(self, dataset: Dataset) -> TrainedModel | None:
        """Train on `dataset`, and return the latest model that passed its validation."""
        with suppress(NotEnoughData, ModelRejected):
            result = train_model(dataset, self._config, self._warm_start, self._report_progress)
            self._warm_start = WarmStart(result.snapshot, len(dataset.events))
            self.model = result.load_model()
        self._round_index += 1
        return self.model

    def _report_progress(self, fraction: float) -> None:
        self._on_progress((self._round_index + fraction) / ROUND_COUNT)
