"""`pgcn train` beside release 0.1.0: python -m benchmarks.training small|large

RELEASE_PGCN names that release's `pgcn` command, installed in an environment of its own.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import typer
from pyarrow import parquet

from benchmarks.datasets import get_events_path
from benchmarks.timing import CommandCost, measure_command
from pgcn import times
from pgcn.model.data.synthetic import generate_shop
from tests.processes import PGCN, Installation, build_python_prefix

NEW_SHARE = 0.01
_IN_FLOAT32 = "import torch; torch.cpu._is_avx512_bf16_supported = lambda: False"
# The command does this before it loads torch, so the line above must not come first.
_SET_UP = "from pgcn.training import resources; resources.configure_training_process()"

cli = typer.Typer()


@contextmanager
def open_installations() -> Iterator[list[Installation]]:
    with ExitStack() as stack:
        directories = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2)]
        yield [
            stack.enter_context(Installation(directory, f"sqlite:///{directory}/pgcn.db", program))
            for directory, program in zip(
                directories, (PGCN, os.environ["RELEASE_PGCN"]), strict=True
            )
        ]


def measure_cold_run(pgcn: Installation, setup_code: str = "") -> CommandCost:
    """Measure `pgcn train --cold`. The process first runs the Python in `setup_code`."""
    python = str(Path(pgcn.program).with_name("python"))
    prefix = [python, *build_python_prefix(setup_code)[1:]] if setup_code else []
    return measure_command(pgcn, [*prefix, pgcn.program, "train", "--cold"])


def run_on_separate_cores(
    installations: Sequence[Installation], *arguments: object
) -> list[CommandCost]:
    def run(core: int, pgcn: Installation) -> CommandCost:
        return measure_command(
            pgcn, ["taskset", "-c", str(core), pgcn.program, *map(str, arguments)]
        )

    with ThreadPoolExecutor(len(installations)) as threads:
        return list(threads.map(run, range(len(installations)), installations))


def print_comparison(case: str, ours: CommandCost, other: CommandCost) -> None:
    print(f"| {case} | {ours} | {other} | {ours.seconds / other.seconds:.2f} |", flush=True)


@cli.command("small")
def compare_on_datasets(datasets: list[str]) -> None:
    """Cold runs on two cores, in turn. The last row of a set is against an idle machine."""
    for name in datasets:
        with open_installations() as (ours, released):
            run_on_separate_cores((ours, released), "import", get_events_path(name))
            print_comparison(name, idle_cost := measure_cold_run(ours), measure_cold_run(released))
            in_float32 = measure_cold_run(ours, f"{_SET_UP}; {_IN_FLOAT32}")
            print_comparison(
                f"{name}, without bfloat16", in_float32, measure_cold_run(released, _IN_FLOAT32)
            )
            ours.spawn([sys.executable, "-c", "for _ in range(10**10): pass"])
            print_comparison(f"{name}, one core busy", measure_cold_run(ours), idle_cost)


def write_generated_events(directory: Path, events: int) -> None:
    generated = generate_shop(events // 10, events // 100, events).events
    types = pa.DictionaryArray.from_arrays(generated.type, generated.type_names)
    columns = {"user_id": generated.user, "item_id": generated.item, "type": types}
    table, older = pa.table(columns | {"timestamp": generated.time // times.SECOND}), 1 - NEW_SHARE
    parquet.write_table(table[: int(older * events)], directory / "older.parquet")
    parquet.write_table(table[int(older * events) :], directory / "newer.parquet")


@cli.command("large")
def compare_on_generated_data(events: int) -> None:
    """A generated shop: cold runs at the same time on a core each, then warm ones in turn."""
    with open_installations() as installations:
        with ProcessPoolExecutor(1) as executor:  # A child's peak memory starts from its parent's.
            executor.submit(
                write_generated_events, directory := installations[0].directory, events
            ).result()
        run_on_separate_cores(installations, "import", directory / "older.parquet")
        print_comparison(f"{events:,} events, cold", *run_on_separate_cores(installations, "train"))
        run_on_separate_cores(installations, "import", directory / "newer.parquet")
        print_comparison(
            f"{events:,} events, warm",
            *(
                measure_command(installation, [installation.program, "train"])
                for installation in installations
            ),
        )


if __name__ == "__main__":
    cli()
