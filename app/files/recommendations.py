"""Export of users' lists, from the same ranking as the API's."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pgcn import times
from pgcn.files.exporting import JSON, write_table
from pgcn.model.ranking.data_source import DataSource
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.responses import SCORED, SOURCE_LABELS, Pages, read_item_fields
from pgcn.model.ranking.variables import bind_user_attributes
from pgcn.serving.ranker import StoreRanker
from pgcn.store import histories

SCHEMA = pa.schema(
    {
        "user_id": pa.string(),
        "rank": pa.int32(),
        "item_id": pa.string(),
        "score": pa.float64(),
        "source": pa.string(),
    }
)
ANY_USER = "*"  # the `user_id` of a request that is answered for many users
_ROWS_PER_BLOCK = 10_000


def get_export_schema(request: RecommendationRequest) -> pa.Schema:
    return SCHEMA.append(pa.field("attributes", JSON)) if request.fields else SCHEMA


def get_block_size(request: RecommendationRequest) -> int:
    """Return how many users to rank at once."""
    return max(1, min(1000, _ROWS_PER_BLOCK // (request.offset + request.k)))


def export_recommendations(
    ranker: StoreRanker,
    path: Path,
    request: RecommendationRequest,
    user_ids: Sequence[str] | None = None,
    on_users: Callable[[int], None] = lambda _count: None,
) -> None:
    """Answer `request` for each of these users, or for all."""
    now, size = times.now(), get_block_size(request)
    user_blocks: Iterable[Sequence[str]] = (
        histories.iterate_user_blocks(ranker.store, size)
        if user_ids is None
        else batched(user_ids, size, strict=False)
    )

    def iterate_blocks() -> Iterator[Iterable[Any]]:
        for block in user_blocks:
            with ranker.open_data_source() as source:
                batch = rank_as_record_batch(ranker.pipeline, source, request, block, now)
            yield batch.columns
            on_users(len(block))

    write_table(path, get_export_schema(request), iterate_blocks())


def rank_as_record_batch(
    pipeline: Pipeline,
    source: DataSource,
    request: RecommendationRequest,
    user_ids: Sequence[str],
    now: int,
) -> pa.RecordBatch:
    """Answer `request` for each user, as rows of `get_export_schema(request)`."""
    batches, user_indices = [], []
    for bound_request, indices in bind_user_attributes(request, user_ids, source):
        pages = pipeline.rank(bound_request, [user_ids[index] for index in indices], source, now)
        batches.append(_build_record_batch(pages))
        user_indices.append(np.array(indices)[pages.listed.query])
    if len(batches) == 1:
        return batches[0]
    return pa.concat_batches(batches).take(np.concatenate(user_indices).argsort(kind="stable"))


def _build_record_batch(pages: Pages) -> pa.RecordBatch:
    request, context = pages.queries.request, pages.queries.context
    listed, (scores, source_codes) = pages.listed, pages.compute_scores()
    rows, item_indices = np.unique(listed.row, return_inverse=True)
    item_ids = context.item_store.index.get_ids(rows)
    columns = [
        pa.array(context.user_ids, pa.string()).take(listed.query),
        pa.array(listed.get_ranks() + 1 + request.offset, pa.int32()),
        pa.array(item_ids, pa.string()).take(item_indices),
        pa.array(scores, mask=source_codes != SCORED),
        pa.array(SOURCE_LABELS).take(source_codes),
    ]
    if request.fields:
        fields = read_item_fields(context, item_ids)
        texts = [json.dumps(attributes, ensure_ascii=False) for attributes in fields]
        columns.append(pa.array(texts, JSON).take(item_indices))
    return pa.record_batch(columns, get_export_schema(request))
