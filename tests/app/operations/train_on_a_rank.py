"""Run by torchrun: trains with the other ranks, and saves this rank's model in a directory."""

import sys
from pathlib import Path

from pgcn.model.data.synthetic import generate_shop
from pgcn.model.recipes import build_config
from pgcn.model.training.run import train_model
from pgcn.training.torchrun import join_process_group

with join_process_group("cpu") as rank:
    trained = train_model(generate_shop(200, 50, 2000), build_config(epochs=2))
    trained.snapshot.save(Path(sys.argv[1]) / f"rank-{rank}")
