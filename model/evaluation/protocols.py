"""Runs a model and its baselines on the same cases, in a replay or on a static split."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences
from pgcn.model.errors import BadSetting, NotEnoughData
from pgcn.model.evaluation import baselines
from pgcn.model.evaluation.case_details import CaseDetails
from pgcn.model.evaluation.custom_baseline import CustomBaseline
from pgcn.model.evaluation.metrics import HEADLINE_K, Outcomes
from pgcn.model.evaluation.pipeline_recommender import (
    PipelineRecommender,
    SplitRanker,
    TrainedModel,
)
from pgcn.model.evaluation.ranks import CaseScorer, Ranks, rank_cases
from pgcn.model.evaluation.replay import LIST_KINDS, Replay, ReplayMethod
from pgcn.model.evaluation.report import EvaluationOutcomes, Group
from pgcn.model.evaluation.splits import (
    Cases,
    SplitName,
    TrainTestSplit,
    leave_last_out,
    mask_positive_events,
    split_by_time,
)

MAX_TEST_USERS = 50_000

_STATIC_SPLITS: dict[SplitName, Callable[..., TrainTestSplit]] = {
    "last": leave_last_out,
    "basket": partial(leave_last_out, whole_basket=True),
    "time": split_by_time,
}


def evaluate_replay(
    replay: Replay,
    model_name: str,
    fit: Callable[[Dataset], TrainedModel | None],
    k: int,
    custom_baselines: Sequence[CustomBaseline],
) -> EvaluationOutcomes:
    """Run `replay` with lists of `k`, calling `fit` before each round. Means are per case.

    Raises:
        BadSetting: A custom baseline fails, or has the name of a built-in method.
    """
    methods: dict[str, ReplayMethod] = {
        model_name: PipelineRecommender(fit, replay.feedback_config),
        **baselines.build_replay_baselines(replay.feedback_config),
    }
    _require_distinct_names(custom_baselines, *methods)
    custom_methods = {baseline.name: baseline for baseline in custom_baselines}
    outcomes = replay.run(methods | custom_methods, k)
    selected = baselines.select_half_life({name: outcomes[name] for name in methods})
    selected |= {name: outcomes[name] for name in custom_methods}
    return EvaluationOutcomes(
        CaseDetails.from_queries(replay.queries),
        {name: {kind: by_kind[kind] for kind in LIST_KINDS} for name, by_kind in selected.items()},
        "per_case",
    )


def evaluate_static_split(
    dataset: Dataset,
    feedback_config: FeedbackConfig,
    model_name: str,
    fit: Callable[[Dataset], TrainedModel],
    k: int,
    custom_baselines: Sequence[CustomBaseline],
    *,
    split_name: SplitName,
    negatives: int | None,
    seed: int,
) -> EvaluationOutcomes:
    """Call `fit` once on the training events, and rank the rest. Means are per user.

    Raises:
        BadSetting: A custom baseline fails, or has the name of a built-in method.
        NotEnoughData: The split has no test case.
    """
    frozen_name = f"{model_name}, frozen"
    _require_distinct_names(custom_baselines, model_name, frozen_name)
    events, item_count = dataset.events, len(dataset.items)
    is_positive = mask_positive_events(dataset, feedback_config)
    split = _STATIC_SPLITS[split_name](events, is_positive, max_users=MAX_TEST_USERS, seed=seed)
    if not len(split.cases):
        raise NotEnoughData("no event can be hidden: no user has two earlier ones to predict from")
    # Before `fit`, so that a failing baseline does not cost a training run.
    custom_rankers = {
        baseline.name: _build_custom_ranker(baseline, split.cases, k)
        for baseline in custom_baselines
    }

    training_set = replace(dataset, events=events.take(split.is_training))
    ranker = SplitRanker(fit(training_set), training_set, feedback_config)
    rank_with_model = partial(ranker.rank, split.cases, negatives=negatives, depth=k)
    rankers: dict[str, Callable[..., Ranks]] = {model_name: rank_with_model}
    if split_name == "time":
        rankers[frozen_name] = partial(rank_with_model, frozen=True)

    sequences = Sequences.from_events(training_set.events, item_count, feedback_config)
    scorers: dict[str, CaseScorer] = {
        baselines.POPULARITY_BASELINE: baselines.PopularityScorer(sequences),
        baselines.HISTORY_BASELINE: baselines.HistoryScorer(sequences, feedback_config),
    }
    list_length = 0 if negatives else HEADLINE_K
    for name, scorer in scorers.items():
        rankers[name] = partial(
            rank_cases,
            split.cases,
            scorer,
            item_count,
            negatives=negatives,
            list_length=list_length,
        )
    methods = {name: _rank_groups(rank, k) for name, rank in (rankers | custom_rankers).items()}
    return EvaluationOutcomes(CaseDetails.from_cases(split.cases), methods, "per_user")


def _require_distinct_names(custom_baselines: Sequence[CustomBaseline], *used_names: str) -> None:
    reserved_names = {*used_names, baselines.POPULARITY_BASELINE, baselines.HISTORY_BASELINE}
    for baseline in custom_baselines:
        if baseline.name in reserved_names:
            raise BadSetting(
                "baselines", f"the name {baseline.name!r} belongs to a built-in method; rename it"
            )


def _build_custom_ranker(baseline: CustomBaseline, cases: Cases, k: int) -> Callable[..., Ranks]:
    unseen_lists, all_lists = baseline.build_lists(cases.events, cases.start, cases.end, k)
    return lambda repeats: Ranks.from_lists(
        cases, all_lists if repeats else unseen_lists, repeats=repeats, list_length=HEADLINE_K
    )


def _rank_groups(rank: Callable[..., Ranks], k: int) -> dict[Group, Outcomes]:
    ranks = rank(repeats=True)
    outcomes = ranks.to_outcomes(k)
    return {
        "unseen": rank(repeats=False).to_outcomes(k),
        "all": outcomes,
        "repeat": outcomes.take(ranks.is_repeat),
        "new": outcomes.take(~ranks.is_repeat),
    }
