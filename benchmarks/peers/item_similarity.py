"""RecBole's FISM or NAIS under the paper's protocol.

The networks are RecBole's. Its trainer pads every history to the longest, which is slow on a CPU,
so here a batch is one user's events, as in the NAIS paper. Its FISM loss applies the sigmoid twice,
so here the cross-entropy is taken of the network's probability.
"""

import sys
from copy import deepcopy
from itertools import count
from typing import Any

import numpy as np
import torch
from recbole.model.general_recommender.fism import FISM
from recbole.model.general_recommender.nais import NAIS
from torch.nn.functional import binary_cross_entropy

from benchmarks.matrices import build_seen_matrix
from benchmarks.peers.runner import run_main
from benchmarks.tasks import Result, Task
from benchmarks.tuning import measure_method
from pgcn.model.evaluation.ranks import CaseScorer, rank_cases

COMMON = {
    **{f"{name}_FIELD": name for name in ("USER_ID", "ITEM_ID", "LABEL")},
    "NEG_PREFIX": "neg_",
    "device": "cpu",
    "embedding_size": 64,
    "split_to": 1,
}
FISM_SETTINGS = {"reg_weights": [1e-4, 1e-4], "alpha": 0.5, "learning_rate": 0.01}
NAIS_SETTINGS = {
    "reg_weights": [1e-7, 1e-7, 1e-5],
    "alpha": 0.0,
    "beta": 0.5,
    "algorithm": "prod",
    "weight_size": 16,
    "pretrain_path": None,
    "learning_rate": 0.003,
}
MODELS = {"fism": (FISM, FISM_SETTINGS), "nais": (NAIS, NAIS_SETTINGS)}
EARLY_STOPPING_EPOCHS = 2
MAX_EPOCHS = 12
PAIR_BATCH_SIZE = 20_000  # of an item and one in the history; more would leave the cache


class RecBoleDataset:
    """The subset of RecBole's dataset interface that the models use. Item 0 is padding."""

    def __init__(self, task: Task) -> None:
        self.seen = (
            build_seen_matrix(task.training_set.events, len(task.training_set.items)).toarray() > 0
        )

    def num(self, field: str) -> int:
        return len(self.seen) if field == "USER_ID" else self.seen.shape[1] + 1

    def history_item_matrix(self) -> tuple[torch.Tensor, None, torch.Tensor]:
        seen_first = np.argsort(~self.seen, axis=1, kind="stable") + 1
        return torch.from_numpy(seen_first), None, torch.from_numpy(self.seen.sum(axis=1))


class RecBoleTrainer:
    """One network on the events of one task."""

    def __init__(self, task: Task, name: str, settings: dict[str, Any]) -> None:
        self.task, self.seen = task, (histories := RecBoleDataset(task)).seen
        self.network = MODELS[name][0](COMMON | settings, histories)
        self.optimizer = torch.optim.Adam(self.network.parameters(), settings["learning_rate"])

    def train_epoch(self, random: np.random.Generator) -> None:
        for user in random.permutation(len(self.seen)):
            seen_items = np.flatnonzero(self.seen[user])
            unseen = random.choice(np.flatnonzero(~self.seen[user]), len(seen_items))
            items = np.concatenate((seen_items, unseen))
            self.optimizer.zero_grad()
            for part in np.array_split(items, 1 + len(items) * len(seen_items) // PAIR_BATCH_SIZE):
                labels = torch.from_numpy(self.seen[user, part]).float()
                loss = binary_cross_entropy(self._predict(user, part), labels, reduction="sum")
                (loss / len(items)).backward()
            self.network.reg_loss().backward()
            self.optimizer.step()

    @torch.no_grad()
    def build_scorer(self) -> CaseScorer:
        """Scores only the sampled candidates: NAIS pools the history anew for each."""
        scores = np.zeros(self.seen.shape, np.float32)
        view, cases = self.task.views["all"], self.task.cases
        sample = rank_cases(
            cases,
            lambda part: scores[part.user],
            scores.shape[1],
            repeats=True,
            negatives=view.negatives,
            list_length=view.negatives + 1,
        )
        for user, items in zip(sample.user, sample.top_items, strict=True):
            scores[user, items] = self._predict(user, items).numpy()
        return lambda part: scores[part.user]

    def _predict(self, user: int, items: np.ndarray) -> torch.Tensor:
        history = torch.from_numpy(np.flatnonzero(self.seen[user]) + 1)
        length, targets = torch.tensor([len(history)]), torch.from_numpy(items + 1)
        if isinstance(self.network, NAIS):
            return self.network.user_forward(history, length, len(items), targets)
        bias = self.network.user_bias[user]
        return self.network.user_forward(history, length, bias, len(items), targets).sigmoid()


def fit_item_similarity(task: Task, name: str, seed: int, **settings: Any) -> CaseScorer:
    """Stop early on the validation events, then take them in with one more epoch."""
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    random = np.random.default_rng(seed)
    run = RecBoleTrainer(task.build_validation_task(), name, settings)
    curve: list[float] = []
    for epoch in count():
        run.train_epoch(random)
        curve.append(run.task.score(run.build_scorer())["all"]["ndcg@10"])
        print(epoch, curve[-1], file=sys.stderr)
        if np.argmax(curve) == epoch:
            best = deepcopy((run.network.state_dict(), run.optimizer.state_dict()))
        if epoch - np.argmax(curve) == EARLY_STOPPING_EPOCHS or len(curve) == MAX_EPOCHS:
            break
    run = RecBoleTrainer(task, name, settings)
    run.network.load_state_dict(best[0])
    run.optimizer.load_state_dict(best[1])
    run.train_epoch(random)
    return run.build_scorer()


def main(task: Task, name: str, seed: int) -> Result:
    return measure_method(task, fit_item_similarity, name=name, seed=seed, **MODELS[name][1])


if __name__ == "__main__":
    run_main(main)
