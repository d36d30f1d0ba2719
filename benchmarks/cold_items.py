"""The quality of item vectors computed from titles alone: python -m benchmarks.cold_items

On online-retail, one model is trained on all events. For another, 10% of the items lose their
events and keep their titles. Prints the overlap of those items' 10 similar items in both models.
"""

from dataclasses import replace

import numpy as np

from benchmarks.datasets import infer_feedback_config, read_store
from pgcn.model.arrays import Ints
from pgcn.model.data.dataset import Dataset
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories, build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import build_config
from pgcn.model.training.run import train_model

NAME, WITHHELD_SHARE = "online-retail", 0.1


def find_similar_items(dataset: Dataset, catalog: list[CatalogItem], item_ids: list[str]) -> Ints:
    model = train_model(dataset, build_config()).load_model().serving_model
    pipeline = Pipeline(build_item_store(model, dataset, infer_feedback_config(dataset), catalog))
    data_source = MemoryDataSource.from_ranges(
        UserHistories.from_dataset(dataset), np.arange(0), np.arange(0)
    )
    requests = [RecommendationRequest(similar_to=item_id) for item_id in item_ids]
    return np.array([pipeline.rank(each, [""], data_source, 0).listed.row for each in requests])


if __name__ == "__main__":
    store = read_store(NAME)
    dataset, _ = store.build_dataset()
    catalog = [item.to_catalog_item() for item in store.items]
    is_withheld = np.random.default_rng(0).random(len(dataset.items)) < WITHHELD_SHARE
    withheld = [dataset.items.get_id(row) for row in np.flatnonzero(is_withheld)]
    without_events = replace(dataset, events=dataset.events.take(~is_withheld[dataset.events.item]))
    expected, actual = (
        find_similar_items(each, catalog, withheld) for each in (dataset, without_events)
    )
    overlap = np.array(list(map(np.isin, actual, expected, strict=True))).mean(axis=1)
    margin = 1.96 * overlap.std() / len(overlap) ** 0.5
    print(f"{overlap.mean():.1%} ±{margin:.1%}, of {len(overlap)} items")
