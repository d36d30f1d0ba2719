"""Fills the cache of compiled kernels ahead of the first start: `python -m pgcn.precompile`."""

import numpy as np

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.ranking.memory_source import build_item_store
from pgcn.model.ranking.warm_up import warm_up_kernels
from pgcn.model.recipes import build_config, load_model
from pgcn.model.training.correction import create_correction
from pgcn.model.training.run import train_model


def main() -> None:
    dataset = generate_shop(50, 30, 500)
    sequences = Sequences.from_events(dataset.events, len(dataset.items), FeedbackConfig())
    live, paper = (
        train_model(dataset, build_config(recipe, epochs=1)).snapshot
        for recipe in ("live", "pgcn-c")
    )
    live = create_correction(dataset, sequences, np.random.default_rng(0)).add_to_snapshot(live)
    for snapshot in (live, paper):
        warm_up_kernels(build_item_store(load_model(snapshot), dataset, FeedbackConfig()))


if __name__ == "__main__":
    main()
