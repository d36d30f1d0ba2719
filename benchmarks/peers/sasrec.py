"""RecTools' SASRec, trained for a number of steps in a replay, and for a CPU time on a task."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools.models import SASRecModel

from benchmarks.peers.rectools_input import to_rectools_dataset
from benchmarks.peers.runner import run_main
from benchmarks.replay_peers import Peer, measure_peer
from benchmarks.tasks import Result, ScoreFunction, Stopwatch, Task
from benchmarks.tuning import build_grid
from pgcn.model.arrays import Floats
from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.evaluation.replay import Replay

REPLAY_GRID = build_grid(step_count=(200, 600, 1800))
# Scoring may take this share of the training time, which it is not counted in.
SCORING_SHARE = 0.06


class SasRec:
    """SASRec with the full softmax, its best loss."""

    def __init__(self, training_set: Dataset, batch_size: int) -> None:
        self.events, self.item_count = training_set.events, len(training_set.items)
        # Every sequence is padded, so the length follows the data.
        self.session_length = 100 if len(self.events) / self.events.user_count > 30 else 15
        self.batch_size = batch_size

    def fit(self, **trainer_options: Any) -> None:
        """Train from scratch. `trainer_options` go to Lightning, and must set a limit."""
        trainer = Trainer(
            max_epochs=-1,
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **trainer_options,
        )
        self.model = SASRecModel(
            n_factors=64,
            n_blocks=2,
            n_heads=2,
            loss="softmax",
            lr=0.002,
            batch_size=self.batch_size,
            session_max_len=self.session_length,
            dropout_rate=0.4,
            get_trainer_func=lambda: trainer,
        )
        self.model.fit(to_rectools_dataset(self.events))

    @torch.no_grad()
    def score(self, histories: Events) -> Floats:
        """As `recommend` scores, but for any history and with no cut to a list."""
        known = self.model.data_preparator.item_id_map.external_ids[1:].astype(int)  # 0 pads
        token = np.zeros(self.item_count, int)
        token[known] = np.arange(1, len(known) + 1)

        history = histories.take(token[histories.item] > 0)
        age = history.user.searchsorted(history.user, "right") - np.arange(len(history))
        sessions = np.zeros((history.user_count, self.session_length), int)
        recent = age <= sessions.shape[1]
        sessions[history.user[recent], -age[recent]] = token[history.item[recent]]

        network = self.model.torch_model
        is_training = network.training
        network.eval()
        items = network.item_model.get_all_embeddings()
        batch = {"x": torch.from_numpy(sessions).to(items.device)}
        scores = network.encode_sessions(batch, items)[:, -1] @ items[token].T
        network.train(is_training)
        return scores.cpu().numpy() + np.where(token, 0, -np.inf).astype(np.float32)


class CpuTimeLimit(Callback):
    """Stops training after `cpu_seconds`, and calls `on_checkpoint` periodically until then."""

    def __init__(self, cpu_seconds: float, on_checkpoint: Callable[[], None]) -> None:
        self.cpu_seconds, self.on_checkpoint = cpu_seconds, on_checkpoint
        self.next_checkpoint = 0.0
        self.stopwatch = Stopwatch()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        elapsed = self.stopwatch.read()["cpu_seconds"]
        trainer.should_stop = elapsed >= self.cpu_seconds
        if trainer.should_stop:
            print(f"  stopped in epoch {trainer.current_epoch + 1}", file=sys.stderr)
        if trainer.should_stop or elapsed >= self.next_checkpoint:
            scoring = Stopwatch()
            with self.stopwatch.paused():
                self.on_checkpoint()
            self.next_checkpoint = elapsed + scoring.read()["cpu_seconds"] / SCORING_SHARE


def fit_sasrec(training_set: Dataset, step_count: int) -> ScoreFunction:
    """Train for `step_count` batches, on a GPU if there is one."""
    sasrec = SasRec(training_set, batch_size=128)
    sasrec.fit(max_steps=step_count)
    return sasrec.score


def measure_best_checkpoint(task: Task, cpu_seconds: float) -> Result:
    """Return the best result on the test events within `cpu_seconds` of training."""
    sasrec, curve = SasRec(task.training_set, batch_size=32), []

    def score_checkpoint() -> None:
        curve.append(task.score(lambda cases: sasrec.score(cases.get_histories())))

    sasrec.fit(accelerator="cpu", callbacks=[CpuTimeLimit(cpu_seconds, score_checkpoint)])
    return max(curve, key=lambda views: views["new"]["ndcg@10"])


def main(data: Task | Replay, *arguments: float) -> Result:
    seed_everything(0, verbose=False)
    if isinstance(data, Replay):
        return measure_peer(data, partial(Peer, fit_sasrec), REPLAY_GRID)
    return measure_best_checkpoint(data, *arguments)


if __name__ == "__main__":
    run_main(main)
