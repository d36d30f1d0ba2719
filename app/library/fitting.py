"""`pgcn.fit` and `pgcn.evaluate`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import numpy as np
import torch

from pgcn.errors import UserError
from pgcn.library.holdout import build_holdout_dataset
from pgcn.library.inputs import InputData, MemoryStore, read_event_table
from pgcn.library.model import Model
from pgcn.library.report import Report
from pgcn.library.serialization import ModelState
from pgcn.model.data.dataset import Dataset
from pgcn.model.errors import ModelError
from pgcn.model.evaluation.custom_baseline import CustomBaseline, RecommendFunction
from pgcn.model.evaluation.report import DEFAULT_KS
from pgcn.model.evaluation.splits import SplitName
from pgcn.model.recipes import build_config
from pgcn.model.recipes.config import RecipeConfig
from pgcn.model.training.offline_evaluation import evaluate_recipe
from pgcn.model.training.run import estimate_peak_memory, train_model
from pgcn.progress import ProgressBar, show_progress
from pgcn.training.resources import limit_threads_to_cpu_quota, require_memory


def fit(
    events: InputData,
    items: InputData | None = None,
    *,
    users: InputData | None = None,
    seen_types: Sequence[str] = (),
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train a model, as `pgcn import` and then `pgcn train` would.

    Args:
        events: A pandas, Polars or Arrow table, a file's path, or what `source` returns. It needs
            columns for the user and the item, and may have a type, a timestamp, a value, an
            order id and `context.NAME` columns. The names and rules are those of `pgcn import`.
        items: A catalogue, in any of the same forms: `item_id`, and any of `title`, `categories`,
            `available`, `description`, `url`, `image_url` and `embedding`. Its other columns are
            attributes, for filters.
        users: User attributes, in any of the same forms: `user_id`, and a column for each.
        seen_types: The event types that make an item "seen". By default any type does.
        progress: Whether to show a bar and the notes on reading, in a terminal or a notebook.
        **settings: Training settings, named as the `PGCN_*` variables without the prefix and in
            lower case: `recipe`, `event_weights`, `seed`, `device`, `epochs` and so on. The
            environment is not read.

    Returns:
        The model, which holds the events, the catalogue and the user attributes too.

    Raises:
        UserError: A row or a setting is not valid, or the events are too few to train on.
        OSError: A file cannot be opened.
    """
    config = _build_config(settings)
    store = MemoryStore.read(events, items, progress, users)
    dataset, user_ids = store.build_dataset()
    with _prepare_training("Training", dataset, config, progress) as bar:
        result = train_model(dataset, config, on_progress=bar.set_completed)
    names = [seen_types] if isinstance(seen_types, str) else seen_types
    normalized_seen_types = [name.strip().lower() for name in names]
    state = ModelState(
        store, result.snapshot, result.user_vectors, config.event_weights, normalized_seen_types, {}
    )
    return Model(state, dataset, user_ids)


def evaluate(
    events: InputData,
    items: InputData | None = None,
    *,
    users: InputData | None = None,
    test: InputData | None = None,
    baselines: Mapping[str, RecommendFunction] | None = None,
    split: SplitName | None = None,
    k: int | Sequence[int] = DEFAULT_KS,
    negatives: int | None = None,
    repeats: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Report:
    """Train on part of the events, and measure how well the rest is predicted.

    Args:
        events: As for `fit`.
        items: As for `fit`.
        users: As for `fit`.
        test: Later events, in any of the same forms, in place of `split`. The model trains once
            on `events`, and every basket of `test` is replayed in order of time.
        baselines: Your own recommenders by name, each a function `(user_id, history, k)` that
            returns item ids, best first. `history` lists the user's earlier item ids, oldest
            first. Ids are passed as text. The function may return seen items.
        split: What to hide. `"replay"`, the default, goes through the newest tenth of the events
            as production would meet them. `"last"` hides each user's last event, as papers do,
            `"basket"` each user's last basket, and `"time"` the newest tenth with no retraining.
        k: The lengths of list to score. 10 is always among them.
        negatives: Rank among this many sampled unseen items, not the whole catalogue. The default
            split is then `"last"`.
        repeats: Whether the headline figures allow seen items.
        progress: As for `fit`.
        **settings: As for `fit`.

    Returns:
        What `pgcn evaluate --json` prints: figures such as `"ndcg@10"`, each with its
        `"ndcg@10_margin"`, and the same for the baselines under `"methods"`. A baseline also has
        `"ndcg@10_difference"` and so on: the model's figure minus its own, with a paired margin.
        The attribute `cases` is an Arrow table with a row for each case, group and method.

    Raises:
        UserError: A row or an argument is not valid, `test` starts before `events` ends, a baseline
            fails, or there are too few events to hide any.
        OSError: A file cannot be opened.
    """
    config, ks = _build_config(settings), np.atleast_1d(k).tolist()
    if split not in (None, *get_args(SplitName)):
        raise UserError(f"split: must be one of {', '.join(get_args(SplitName))}")
    for name, numbers in (("k", ks), ("negatives", [] if negatives is None else [negatives])):
        if not all(isinstance(number, int) and number >= 1 for number in numbers):
            raise UserError(f"{name}: must be a whole number, 1 or more")
    functions = {} if baselines is None else baselines
    _validate_baselines(functions)
    store, test_start = MemoryStore.read(events, items, progress, users), None
    if test is None:
        dataset, user_ids = store.build_dataset()
    else:
        test_events = read_event_table(test, "test events", [], progress)
        dataset, user_ids, test_start = build_holdout_dataset(store, test_events)
    custom_baselines = [
        CustomBaseline(name, function, user_ids, dataset.items)
        for name, function in functions.items()
    ]
    with _prepare_training("Evaluating", dataset, config, progress) as bar:
        report = evaluate_recipe(
            dataset,
            config,
            split=split,
            test_start=test_start,
            baselines=custom_baselines,
            negatives=negatives,
            ks=ks,
            repeats=repeats,
            on_progress=bar.set_completed,
        )
    for baseline in custom_baselines:
        if not baseline.has_returned_known_item:
            warnings.warn(
                f"baselines: {baseline.name!r} returned no known item id, so it scores 0. "
                f"It is passed ids as text, such as the user_id {user_ids.get_id(0)!r}",
                stacklevel=2,
            )
    return Report.from_evaluation(report, user_ids, dataset.items)


def _validate_baselines(baselines: object) -> None:
    if not isinstance(baselines, Mapping) or not all(
        isinstance(name, str) and name and callable(function)
        for name, function in baselines.items()
    ):
        raise UserError(
            "baselines: must map names to functions of (user_id, history, k), as in "
            "{'mine': recommend}"
        )


def _build_config(settings: dict[str, Any]) -> RecipeConfig:
    try:
        return build_config(**settings)
    except ModelError as error:
        raise UserError(str(error)) from None


@contextmanager
def _prepare_training(
    label: str, dataset: Dataset, config: RecipeConfig, progress: bool
) -> Iterator[ProgressBar]:
    required_bytes = estimate_peak_memory(
        len(dataset.events), len(dataset.items), len(dataset.features.item), config
    )
    require_memory(required_bytes, len(dataset.events), "give only the newer events")
    limit_threads_to_cpu_quota()
    # Training seeds torch's global generator, so the caller's state is restored afterwards.
    with show_progress(label, is_enabled=progress) as bar, torch.random.fork_rng(devices=[]):
        try:
            yield bar
        except ModelError as error:
            raise UserError(str(error)) from error.__cause__  # a baseline's own exception, if any
