"""The serving peer: implicit's ALS behind async FastAPI routes, on our own events table."""

import os
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import asyncpg
import numpy as np
import orjson
from fastapi import FastAPI, Response
from implicit.cpu.als import AlternatingLeastSquares
from pydantic import BaseModel
from scipy.sparse import csr_matrix

from pgcn import times

DATABASE_URL = os.environ["PGCN_DATABASE_URL"]
HISTORY = "SELECT item_id FROM events WHERE user_id = $1 ORDER BY timestamp DESC LIMIT 256"
INSERT = "INSERT INTO events (user_id, item_id, type, timestamp) VALUES ($1, $2, $3, $4)"


class SqliteClient:
    """Called on the event loop, which for a local file is quicker than a thread."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect(
            DATABASE_URL.removeprefix("sqlite:///"), isolation_level=None
        )
        for statement in (
            "synchronous = FULL",
            "cache_size = -16000",
            "wal_autocheckpoint = 10000",
        ):
            self._connection.execute(f"PRAGMA {statement}")

    async def fetch(self, query: str, *values: object) -> Sequence[Any]:
        return self._connection.execute(query.replace("$", "?"), values).fetchall()


async def _skip_reset(_connection: object) -> None:
    """Replaces the pool's reset, which costs a round trip whenever a connection is released."""


@asynccontextmanager
async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
    global database, model, item_ids, item_rows
    is_sqlite = DATABASE_URL.startswith("sqlite")
    database = (
        SqliteClient() if is_sqlite else await asyncpg.create_pool(DATABASE_URL, reset=_skip_reset)
    )
    if path := os.environ.get("PGCN_PEER_MODEL"):
        saved = np.load(path)
        model = AlternatingLeastSquares(factors=saved["factors"].shape[1], num_threads=1)
        model.item_factors, item_ids = saved["factors"], saved["ids"].tolist()
        item_rows = {item_id: row for row, item_id in enumerate(item_ids)}
    yield


app = FastAPI(lifespan=lifespan)
database: Any
model: Any
item_ids: list[str]
item_rows: dict[str, int]


class PeerEvent(BaseModel):
    user_id: str
    item_id: str
    type: str = "view"


def build_response(content: object, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


@app.get("/users/{user_id}/recommendations")
async def recommend(user_id: str, k: int = 10) -> Response:
    history = await database.fetch(HISTORY, user_id)
    rows = np.array(list({item_rows[row[0]] for row in history}), np.int32)
    liked = csr_matrix((np.ones(len(rows), np.float32), rows, [0, len(rows)]), (1, len(item_ids)))
    best, scores = model.recommend(0, liked, N=k, recalculate_user=True)
    found = zip(best.tolist(), scores.tolist(), strict=True)
    return build_response(
        {"items": [{"item_id": item_ids[row], "score": score} for row, score in found]}
    )


@app.post("/interactions")
async def record_event(event: PeerEvent) -> Response:
    await database.fetch(INSERT, event.user_id, event.item_id, event.type, times.now())
    return build_response({"accepted": 1}, 201)


@app.get("/readyz")
async def get_readiness() -> Response:
    return build_response({})
