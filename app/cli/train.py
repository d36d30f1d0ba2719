"""`pgcn train` and `pgcn trainer`."""

import sys
import time
from itertools import count
from typing import Annotated

import typer

from pgcn.cli.common import open_store
from pgcn.processes import set_up_logging
from pgcn.progress import show_progress
from pgcn.settings import Settings, load_settings
from pgcn.store.events.retention import RetentionSweeper
from pgcn.training.loop import train_forever
from pgcn.training.resources import configure_training_process
from pgcn.training.summary import describe_run

RecipeOption = Annotated[str | None, typer.Option(help="live (the default), pgcn-c or pgcn-a.")]


def train(
    recipe: RecipeOption = None,
    cold: Annotated[bool, typer.Option("--cold", help="Ignore the current model.")] = False,
) -> None:
    """Train once, now, and publish the model."""
    settings = load_settings(recipe=recipe)
    configure_training_process()
    from pgcn.training.torchrun import join_process_group, train_on_worker_rank

    with join_process_group(settings.device) as rank:
        if rank == 0:
            _train_with_lock(settings, cold)
        else:
            train_on_worker_rank()


def trainer() -> None:
    """Retrain in the background whenever the data has changed, without serving."""
    settings = load_settings()
    set_up_logging(settings.log_format)
    open_store(settings).close()
    train_forever(settings)


def _train_with_lock(settings: Settings, cold: bool) -> None:
    from pgcn.files.vectors import export_after_run
    from pgcn.training.run import run_training

    store = open_store(settings)
    if removed_count := RetentionSweeper(store, settings.retention_days).sweep():
        print(f"Deleted {removed_count:,} events past PGCN_RETENTION_DAYS")
    for attempt in count():
        with store.try_training_lock() as lock:
            if lock:
                with show_progress("Training") as progress_bar:
                    run = run_training(
                        store,
                        settings,
                        lock,
                        cold=cold,
                        is_manual=True,
                        on_progress=progress_bar.set_completed,
                    )
                print(describe_run(run))
                export_after_run(store, settings)
                return
        if attempt == 1:
            print("Waiting for another run to finish…", file=sys.stderr)
        time.sleep(0.3)
