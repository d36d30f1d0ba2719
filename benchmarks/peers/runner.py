"""The entry point of a peer's process, which `comparison.run_peer` starts."""

import json
import pickle
import sys
from collections.abc import Callable

from benchmarks.tasks import Result


def run_main(main: Callable[..., Result]) -> None:
    """Call `main` with the task or replay and the arguments on stdin, and print its result."""
    print(json.dumps(main(*pickle.load(sys.stdin.buffer))))
