"""Ablations of `live` on validation events: python -m benchmarks.ablations

Each row disables some components, trains with three seeds, and compares NDCG@10.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean

import typer

from benchmarks.comparison import (
    MISSING,
    format_metric,
    format_table,
    publish_results,
    replace_doc_sections,
    run_missing_jobs,
)
from benchmarks.datasets import load_replay, load_task
from benchmarks.tasks import Result
from pgcn.model.data.dataset import Dataset
from pgcn.model.evaluation.pipeline_recommender import (
    PipelineRecommender,
    SplitRanker,
    TrainedModel,
)
from pgcn.model.recipes import build_config
from pgcn.model.recipes.contract import Ablation
from pgcn.model.training.run import train_model

SEEDS = range(3)
REPLAY_DATASETS, LAST_EVENT_DATASETS = ("ml-100k",), ("lastfm",)
ABLATIONS: dict[str, tuple[Ablation, ...]] = {
    "Nothing": (),
    "The spectral start": ("spectral_init",),
    "The gate": ("gated_unit",),
    "Both, and later targets": ("spectral_init", "gated_unit", "later_targets"),
    "Pauses, seasons and the learned balance": ("time_gaps", "temporal_popularity", "gating"),
}


def measure_ablation(dataset: str, ablations: tuple[Ablation, ...], seed: int) -> Result:
    def fit(training_set: Dataset) -> TrainedModel:
        config = build_config(seed=seed)
        return train_model(training_set, config, ablations=frozenset(ablations)).load_model()

    if dataset in LAST_EVENT_DATASETS:
        task = load_task(dataset, "last").build_validation_task()
        ranker = SplitRanker(fit(task.training_set), task.training_set, task.feedback_config)
        return {"ndcg@10": task.score(ranker)["new"]["ndcg@10"]}
    replay = load_replay(dataset, validation=True)
    single_round = replace(replay, round_starts=replay.round_starts[:1])
    recommender = PipelineRecommender(fit, replay.feedback_config)
    outcomes = single_round.run({"live": recommender})["live"]["unseen"]
    return {"ndcg@10": outcomes.estimate_ndcg(10, "per_case").mean}


def format_job_name(dataset: str, ablations: tuple[Ablation, ...], seed: int) -> str:
    return f"{dataset} without {', '.join(ablations) or 'nothing'} {seed}"


def format_cell(results: dict[str, Result], dataset: str, ablations: tuple[Ablation, ...]) -> str:
    runs = [results.get(format_job_name(dataset, ablations, seed)) for seed in SEEDS]
    if not all(runs):
        return MISSING
    values = [run["ndcg@10"] for run in runs if run]
    lowest, mean, highest = (format_metric(aggregate(values), 4) for aggregate in (min, fmean, max))
    return f"{mean} ({lowest} to {highest})"


def main(only: str = "") -> None:
    """Run the missing jobs whose name matches the pattern ONLY."""
    datasets = (*REPLAY_DATASETS, *LAST_EVENT_DATASETS)
    jobs = {
        format_job_name(dataset, ablations, seed): partial(
            measure_ablation, dataset, ablations, seed
        )
        for ablations in ABLATIONS.values()
        for dataset in datasets
        for seed in SEEDS
    }
    run_missing_jobs("ablations", jobs, only)
    results = publish_results("ablations")
    rows = [
        [label, *(format_cell(results, dataset, ablations) for dataset in datasets)]
        for label, ablations in ABLATIONS.items()
    ]
    replace_doc_sections("quality.md", {"ablations": format_table(["Left out", *datasets], rows)})


if __name__ == "__main__":
    typer.run(main)
