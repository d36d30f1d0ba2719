"""Shared by the comparisons: a cache of results, and the tables that they write into the docs."""

import json
import os
import pickle
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.tasks import Result, Task
from pgcn.model.evaluation.replay import Replay

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
FIGURES = ROOT / "benchmarks" / "figures"
DOCS = ROOT / "docs" / "benchmarks"
MISSING = "not run"

Jobs = dict[str, Callable[[], Result]]


def run_missing_jobs(suite: str, jobs: Jobs, pattern: str, again: bool = False) -> None:
    """Run, on one thread, each job whose name matches and that has no result yet."""
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threadpool_limits(1)
    (RESULTS / suite).mkdir(parents=True, exist_ok=True)
    for name, job in jobs.items():
        path = RESULTS / suite / f"{name}.json"
        if re.search(pattern, name) and (again or not path.exists()):
            print(name, flush=True)
            try:
                path.write_text(json.dumps(job()))
            except MissingEnvironment as error:
                print(f"  not run: {error}")


def load_results(suite: str) -> dict[str, Result]:
    return {path.stem: json.loads(path.read_text()) for path in (RESULTS / suite).glob("*.json")}


def publish_results(suite: str, results: dict[str, Result] | None = None) -> dict[str, Result]:
    """Merge `results`, by default this machine's, into the published ones, and return them all.

    The published results are committed, so that one method can be rerun without the others.
    """
    path = FIGURES / f"{suite}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    figures = dict(map(json.loads, lines)) | (results or load_results(suite))
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in sorted(figures.items())))
    return figures


class MissingEnvironment(Exception):
    """A job's environment is not installed. The other jobs still run."""


def run_peer(library: str, script: str, data: Task | Replay, *arguments: object) -> Result:
    """Call `main(data, *arguments)` of benchmarks/peers/`script`.py in its library's environment.

    That environment does not have pgcn's file reader, so `data` is pickled to its stdin.
    """
    variable = f"{library.upper()}_PYTHON"
    if not os.environ.get(variable):
        raise MissingEnvironment(
            f"set {variable} to a Python with benchmarks/peers/{library}-requirements.txt"
        )
    command = [os.environ[variable], "-m", f"benchmarks.peers.{script}"]
    pickled_input = pickle.dumps((data, *arguments))
    with tempfile.TemporaryDirectory() as packages:
        Path(packages, "pgcn").mkdir()
        Path(packages, "pgcn", "model").symlink_to(ROOT / "model")
        environment = os.environ | {"PYTHONPATH": packages}
        output = subprocess.check_output(command, input=pickled_input, cwd=ROOT, env=environment)
    result: Result = json.loads(output.splitlines()[-1])
    return result


def format_metric(value: float, digits: int = 3) -> str:
    return f"{value:.{digits}f}".removeprefix("0")


def format_comparison(figures: Sequence[Result | None]) -> list[str]:
    """Format a row of NDCG@10 with the best in bold. pgcn is last, and has its margin."""
    cells = [format_metric(each["ndcg@10"], 4) if each else MISSING for each in figures]
    if ours := figures[-1]:
        best = max(each["ndcg@10"] for each in figures if each)
        cells = [f"**{cell}**" if cell == format_metric(best, 4) else cell for cell in cells]
        cells[-1] += f" ±{format_metric(ours['ndcg@10 margin'], 4)}"
    return cells


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, separator, *rows))


def replace_doc_sections(page: str, sections: dict[str, str]) -> None:
    """Replace what stands between <!-- NAME --> and <!-- /NAME --> on a page of the docs."""
    text = (DOCS / page).read_text()
    for name, content in sections.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        start, end = text.index(opening) + len(opening), text.index(closing)
        text = f"{text[:start]}\n{content}\n{text[end:]}"
    (DOCS / page).write_text(text)
