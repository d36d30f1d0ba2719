"""A replay of production, beside peers: `python -m benchmarks.quality [--only PATTERN]`.

Rewrites the replay's tables in docs/benchmarks/quality.md.
"""

from collections.abc import Callable
from functools import partial

import typer

from benchmarks import methods
from benchmarks.comparison import (
    Jobs,
    load_results,
    publish_results,
    replace_doc_sections,
    run_missing_jobs,
    run_peer,
)
from benchmarks.datasets import load_replay
from benchmarks.quality_report import DATASETS, format_sections, summarize_results
from benchmarks.replay_peers import HALF_LIFE_GRID, Peer, measure_methods, measure_peer
from benchmarks.tasks import Result
from benchmarks.tuning import build_grid
from benchmarks.two_stage.ranker import TwoStageRanker
from pgcn.model.evaluation.baselines import HistoryMethod, PopularityMethod
from pgcn.model.evaluation.pipeline_recommender import PipelineRecommender
from pgcn.model.evaluation.replay import Replay
from pgcn.model.recipes import build_config
from pgcn.model.training.offline_evaluation import Retrainer

OWN_GRID = build_grid(decay=(0.1, 0.5, 0.9, 0.98, 1), use_transitions=(True, False))


def build_jobs() -> Jobs:
    """The cheapest first."""
    runs: dict[str, Callable[[Replay], Result]] = {
        "popular": partial(measure_peer, create_method=PopularityMethod, grid=HALF_LIFE_GRID),
        "own": lambda replay: measure_peer(
            replay, partial(HistoryMethod, replay.feedback_config), OWN_GRID
        ),
        "als": partial(
            measure_peer,
            create_method=partial(Peer, methods.fit_als_for_replay),
            grid=methods.ALS_GRID,
        ),
        "ease": partial(run_peer, "rectools", "ease"),
        "two-stage": lambda replay: measure_methods(
            replay, [TwoStageRanker(replay.feedback_config)]
        )[0],
        "pgcn": measure_pgcn,
        "sasrec": partial(run_peer, "rectools", "sasrec"),
    }
    return {
        f"{dataset_name}-{name}": partial(_run_job, dataset_name, runs[name])
        for name in runs
        for dataset_name in DATASETS
    }


def _run_job(dataset_name: str, measure: Callable[[Replay], Result]) -> Result:
    return measure(load_replay(dataset_name))


def measure_pgcn(replay: Replay) -> Result:
    """With the defaults, and through the service's ranking."""
    recommender = PipelineRecommender(Retrainer(build_config()).fit, replay.feedback_config)
    return measure_methods(replay, [recommender])[0]


def main(only: str = "", again: bool = False) -> None:
    """Run the jobs whose name matches the pattern ONLY, except those already run here."""
    run_missing_jobs("replay", build_jobs(), only, again)
    figures = publish_results("replay", summarize_results(load_results("replay")))
    sections = format_sections(figures)
    replace_doc_sections("quality.md", sections)
    print(*sections.values(), sep="\n\n")


if __name__ == "__main__":
    typer.run(main)
