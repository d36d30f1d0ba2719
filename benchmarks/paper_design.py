"""Which runs the reproduction of the paper consists of."""

from typing import Any

DATASETS = ("ml-100k", "retailrocket-10-30")
RECIPES = ("pgcn-c", "pgcn-a")
SEEDS = (0, 1, 2)

Changes = dict[str, Any]

# Each is a change to the defaults, which have all three graphs, 2 layers and filter size 2.
GRAPHS: dict[str, Changes] = {
    "Gᴿ": {"graphs": "R"},
    "Gᴿ, Gᴵ": {"graphs": "RI"},
    "Gᴿ, Gᵁ": {"graphs": "RU"},
    "all three": {},
}
LAYERS: dict[int, Changes] = {0: {"layers": 0}, 1: {"layers": 1}, 2: {}, 3: {"layers": 3}}
FILTER_SIZES: dict[int, Changes] = {0: {"filter_size": 0}, 1: {"filter_size": 1}, 2: {}}
VARIANTS = [{}, *GRAPHS.values(), *LAYERS.values(), *FILTER_SIZES.values()]

PUBLISHED = {"neighbours": 100, "batch_size": 512, "learning_rate": 0.001, "l2": 1e-4}
# With the last pass, about ten times as long as the defaults train.
PUBLISHED_EPOCHS = 3


def format_job_name(dataset: str, method: str, seed: int, changes: Changes | None = None) -> str:
    if changes and 0 in changes.values():
        method = RECIPES[0]  # With nothing to pool, the two recipes are one model.
    variant = "".join(f"-{name}={value}" for name, value in (changes or {}).items())
    return f"{dataset}-{method}{variant}-seed{seed}"
