"""Data-parallel training under torchrun. Only rank 0 touches the store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from pgcn.model.data.dataset import Dataset
from pgcn.model.errors import ModelError
from pgcn.model.recipes.config import RecipeConfig
from pgcn.model.recipes.contract import WarmStart
from pgcn.model.recipes.devices import choose_device
from pgcn.model.training.run import train_model


@contextmanager
def join_process_group(device: str) -> Iterator[int]:
    """Join the process group, if torchrun started several ranks, and yield this process's rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield 0
        return
    on_gpus = choose_device(device).type == "cuda"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The others wait while rank 0 takes the lock and loads the log.
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=2))
    try:
        yield distributed.get_rank()
    finally:
        distributed.destroy_process_group()


def broadcast_training_input(log: Dataset, config: RecipeConfig, start: WarmStart | None) -> None:
    """Send rank 0's input to the other ranks, so that all train on the same events."""
    if distributed.is_initialized():
        distributed.broadcast_object_list([log, config, start], src=0)


def train_on_worker_rank() -> None:
    """Receive the training input from rank 0, and train with it."""
    shared: list[Any] = [None] * 3
    distributed.broadcast_object_list(shared, src=0)
    with suppress(ModelError):  # Rank 0 reports it.
        train_model(*shared)
