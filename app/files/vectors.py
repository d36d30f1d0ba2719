"""Export of hᵤ, hᵢ and the pair logits, which together give the scores that are served."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from pgcn import times
from pgcn.errors import UserError
from pgcn.files.atomic_write import open_atomically
from pgcn.model.arrays import Floats
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.serving.recommender import Recommender
from pgcn.settings import Settings
from pgcn.store import histories
from pgcn.store.database import Store

_USERS_PER_BLOCK, _ITEMS_PER_BLOCK = 1000, 20_000


def export_vectors(
    store: Store,
    settings: Settings,
    output_directory: Path,
    on_users: Callable[[int], None] = lambda _count: None,
) -> int:
    """Write the three files for the serving model as of now, and return its version."""
    recommender = Recommender(store, settings, is_serving=False)
    recommender.catch_up()
    ranker, now = recommender.ranker, times.now()
    item_store, model = ranker.item_store, ranker.model
    if model.version is None:
        raise UserError("there is no model yet: run `pgcn train` first")
    request = RecommendationRequest(exclude_seen=False)
    items = item_store.search_space.vectors
    count, width = (
        (len(items), items.width) if model.encoder.scores_newer_items else items.trained.shape
    )
    vectors = {"id": pa.string(), "vector": pa.list_(pa.float32(), width)}
    terms = {"user_id": pa.string(), "item_id": pa.string(), "term": pa.float32()}
    metadata = {"model_version": str(model.version), "at": times.to_datetime(now).isoformat()}

    def to_list_array(rows: Floats) -> Any:
        return pa.FixedSizeListArray.from_arrays(rows[:, :width].ravel(), width)

    output_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files, ExitStack() as writers:

        def open_file(name: str, columns: dict[str, Any]) -> Callable[[Sequence[Any]], None]:
            schema = pa.schema(columns, metadata)
            output = files.enter_context(open_atomically(output_directory / f"{name}.parquet"))
            file = writers.enter_context(
                parquet.ParquetWriter(output, schema, use_dictionary=False)
            )
            return lambda block: file.write_table(pa.table(block, schema=schema))

        write_users, write_pairs = open_file("users", vectors), open_file("own", terms)
        write_items = open_file("items", vectors)
        for user_ids in histories.iterate_user_blocks(store, _USERS_PER_BLOCK):
            with ranker.open_data_source() as source:
                encoding = ranker.pipeline.build_queries(request, user_ids, source, now).encoding
            # Users with no event that the model can use have no scores, and are left out.
            ids, is_usable = np.array(user_ids, object), encoding.is_usable
            write_users([ids[is_usable].tolist(), to_list_array(encoding.vectors[is_usable])])
            if encoding.pair_logits:
                pairs, logits = encoding.pair_logits
                is_kept = is_usable[pairs.user]
                item_ids = item_store.index.get_ids(pairs.item[is_kept])
                write_pairs([ids[pairs.user[is_kept]].tolist(), item_ids, logits[is_kept]])
            on_users(len(user_ids))
        for rows in np.array_split(np.arange(count), 1 + count // _ITEMS_PER_BLOCK):
            write_items([item_store.index.get_ids(rows), to_list_array(items.take(rows))])
    return model.version


def export_after_run(store: Store, settings: Settings) -> None:
    """Export the vectors to `PGCN_EXPORT_DIR`, if that is set."""
    if settings.export_dir:
        export_vectors(store, settings, settings.export_dir)
