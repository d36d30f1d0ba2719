"""Progress bars, for the commands and the library."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_NOTEBOOK_UPDATE_INTERVAL_SECONDS = 0.5  # Each update is a message to the browser.


class ProgressBar:
    """Tracks the completed amount of work, and passes each change to `draw`."""

    def __init__(self, draw: Callable[[float], None] = lambda _completed: None) -> None:
        self._draw, self._completed = draw, 0.0

    def set_completed(self, completed: float) -> None:
        self._completed = completed
        self._draw(completed)

    def advance(self, amount: float) -> None:
        self.set_completed(self._completed + amount)


@contextmanager
def show_progress(
    label: str, total: float | None = 1.0, is_enabled: bool = True
) -> Iterator[ProgressBar]:
    """Show a progress bar during the block, in a terminal or a notebook only.

    Args:
        total: The amount of work, or None for an indeterminate bar.
    """
    console = Console(stderr=True)
    if is_enabled and console.is_jupyter:
        yield from _show_notebook_progress(label, total)
    elif is_enabled and console.is_terminal:
        columns = (TextColumn(label), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True) as progress:
            task = progress.add_task(label, total=total)
            yield ProgressBar(lambda completed: progress.update(task, completed=completed))
    else:
        yield ProgressBar()


def print_if_interactive(text: str) -> None:
    """Print `text` in a terminal or a notebook only."""
    console = Console(stderr=True)
    if console.is_jupyter or console.is_terminal:
        print(text, file=sys.stdout if console.is_jupyter else sys.stderr)


def _show_notebook_progress(label: str, total: float | None) -> Iterator[ProgressBar]:
    """Plain HTML, since rich's own bar needs ipywidgets there."""
    next_update_time = 0.0

    def build_mime_bundle(completed: float) -> dict[str, str]:
        value = f' value="{completed / total:.3f}"' if total else ""
        return {"text/html": f"{escape(label)} <progress{value}></progress>", "text/plain": label}

    def draw(completed: float) -> None:
        nonlocal next_update_time
        if time.monotonic() >= next_update_time:
            output.update(build_mime_bundle(completed), raw=True)
            next_update_time = time.monotonic() + _NOTEBOOK_UPDATE_INTERVAL_SECONDS

    output = import_module("IPython.display").display(
        build_mime_bundle(0), raw=True, display_id=True
    )
    try:
        yield ProgressBar(draw)
    finally:
        output.update({"text/html": "", "text/plain": ""}, raw=True)
