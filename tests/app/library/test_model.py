import inspect
import json
import os
import pty
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import pgcn
from pgcn.library import serialization
from tests.shop import START_TIME, build_shop_events

REQUEST_TIME = START_TIME + 50_000
EVENTS = pa.Table.from_pylist(build_shop_events(40))


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, **options)


def test_documented_examples_run(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[3] / "docs/library.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("orders.csv").write_text("Kunde;Artikel;Datum\nann;tea;1.2.2026\nann;pot;2.2.2026\n")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(block, names)
    output = capsys.readouterr()
    assert re.match(r"tea-(\d+) tea no. \1 0\.\d+\n", output.out)
    assert "no item has the attribute colour" in output.out
    assert not output.err
    assert names["page"][0]["item_id"] == "toy-0"
    assert not {i["item_id"] for i in names["page"]} & {i["item_id"] for i in names["next_page"]}
    assert len(pd.read_csv("top.csv")) == 60 * 5
    assert len(names["model"].popular(placement="bargains")) == 4
    assert len(pgcn.fit(names["orders"], epochs=1).buy_again("ann")) == 2


def test_public_docstrings_describe_all_arguments():
    methods = [getattr(pgcn.Model, name) for name in vars(pgcn.Model) if name[0] != "_"]
    for public_object in [*(getattr(pgcn, name) for name in pgcn.__all__), *methods]:
        assert public_object.__doc__
        if "Args:" in public_object.__doc__:
            described = re.findall(r"^    \**(\w+):", inspect.getdoc(public_object), re.M)
            assert set(inspect.signature(public_object).parameters) - {"self"} <= set(described)


def test_import_is_lazy_and_loading_needs_no_torch(model, tmp_path):
    model.save(tmp_path / "shop.pgcn")
    code = f"""if True:
        import json, sys, pgcn
        assert not {{"numpy", "pydantic", "pyarrow"}} & set(sys.modules)
        print(json.dumps(pgcn.load("shop.pgcn").recommend("user-0", at={REQUEST_TIME})))
        assert not {{"torch", "fastapi", "polars"}} & set(sys.modules)
    """
    output = run_python(code, cwd=tmp_path, stdout=subprocess.PIPE).stdout
    assert json.loads(output) == model.recommend("user-0", at=REQUEST_TIME)


def test_user_vectors_are_saved_without_pickle(tmp_path):
    model = pgcn.fit(EVENTS, recipe="pgcn-c", epochs=1, seen_types="Purchase")
    model.save(tmp_path / "shop.pgcn")
    loaded = pgcn.load(tmp_path / "shop.pgcn")
    assert loaded.recommend_all(at=REQUEST_TIME) == model.recommend_all(at=REQUEST_TIME)
    assert len(loaded.recommend("user-0", k=500)) == len(loaded.popular(k=500))
    assert (loaded.metrics, loaded.notes) == (model.metrics, model.notes)
    suffixes = {Path(name).suffix for name in ZipFile(tmp_path / "shop.pgcn").namelist()}
    assert suffixes == {".json", ".safetensors", ".parquet", ".npy"}
    assert [path.name for path in tmp_path.iterdir()] == ["shop.pgcn"]


def test_corrupt_or_newer_model_file_is_rejected(model, tmp_path, monkeypatch):
    path = tmp_path / "shop.pgcn"
    model.save(path)
    archive_bytes, middle = path.read_bytes(), path.stat().st_size // 2
    for content in (
        b"",
        b"user_id,item_id",
        archive_bytes[:middle],
        archive_bytes[:middle] + b"x" * 9 + archive_bytes[middle + 9 :],
    ):
        path.write_bytes(content)
        with pytest.raises(pgcn.UserError, match="it is damaged"):
            pgcn.load(path)
    path.write_bytes(archive_bytes)
    monkeypatch.setattr(serialization, "FORMAT_VERSION", 0)
    with pytest.raises(pgcn.UserError, match="a newer release"):
        pgcn.load(path)


def test_arguments_accept_data_frame_types(model):
    history = ["tea-1", "tea-2"]
    expected = model.recommend(history=history, k=3, at=REQUEST_TIME)
    for container_type in (tuple, iter, np.array, pd.Series, pl.Series, pa.array):
        assert (
            model.recommend(history=container_type(history), k=np.int64(3), at=REQUEST_TIME)
            == expected
        )
    for request_time in (
        np.int64(REQUEST_TIME),
        pd.Timestamp(REQUEST_TIME, unit="s"),
        datetime.fromtimestamp(REQUEST_TIME, UTC),
        np.datetime64(REQUEST_TIME * 10**9, "ns"),
    ):
        assert model.recommend(history=history, k=3, at=request_time) == expected
    numbered = pgcn.fit(pd.DataFrame({"user": [1, 1, 2], "item": [5, 6, 5]}), epochs=1)
    assert [item["item_id"] for item in numbered.recommend(np.int64(2))] == ["6"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k: .* greater than or equal to 1"),
        ({"categories": ["tea"]}, "categories: there is no such option"),
        ({"filter": "price <"}, "filter: "),
        ({"at": "soon"}, "at: must be ISO 8601"),
        ({"history": [None]}, "history.0: must be text"),
        ({"history": object()}, "history: .* cannot be read"),
        ({"placement": "home"}, "'home' is not in model.placements"),
    ],
)
def test_invalid_option_is_reported(model, options, message):
    with pytest.raises(pgcn.UserError, match=message):
        model.recommend("user-0", **options)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (pgcn.fit, {"layers": 1}),
        (pgcn.fit, {"epochs": 0}),
        (pgcn.evaluate, {"split": "random"}),
        (pgcn.evaluate, {"k": [0]}),
        (pgcn.evaluate, {"k": 2.5}),
    ],
)
def test_invalid_setting_is_rejected_before_reading(call, arguments):
    with pytest.raises(pgcn.UserError, match=f"^{next(iter(arguments))}: "):
        call("no such file", **arguments)


def test_model_is_thread_safe(model):
    users = [f"user-{n}" for n in range(40)]
    with ThreadPoolExecutor(4) as threads:
        lists = list(threads.map(lambda user: model.recommend(user, at=REQUEST_TIME), users))
    assert lists == [model.recommend(user, at=REQUEST_TIME) for user in users]


def test_training_preserves_torch_rng_state():
    before = torch.get_rng_state()
    pgcn.fit(EVENTS.slice(0, 12), epochs=1)
    assert torch.equal(torch.get_rng_state(), before)


def test_terminal_shows_progress_unless_disabled(model, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    controller_fd, terminal_fd = pty.openpty()
    with os.fdopen(terminal_fd, "w") as terminal, os.fdopen(controller_fd, "rb", 0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        model.recommend_all(progress=False)
        print("start", file=terminal, flush=True)
        model.recommend_all()
        print("end", file=terminal, flush=True)
        output = b""
        while b"end" not in output:
            output += screen.read(4096)
    assert re.match(rb"start.*Ranking.*100%", output, re.S)


def test_max_rating_decides_dislikes_and_is_saved(tmp_path):
    rating = {"user_id": "ann", "item_id": "tea-1", "type": "rating", "timestamp": START_TIME}
    events = pd.DataFrame([*build_shop_events(40), rating | {"value": 4}]).fillna({"type": "view"})
    pgcn.fit(events, max_rating=10, epochs=1).save(tmp_path / "model.pgcn")
    model = pgcn.load(tmp_path / "model.pgcn")
    assert model.max_rating == 10
    assert model.recommend("ann", candidates=["tea-1"]) == []


def test_item_content_is_returned_and_saved(tmp_path):
    embeddings = list(np.eye(2, dtype=np.float32))
    items = pd.DataFrame({"id": ["tea-1", "new"], "description": "Green", "embedding": embeddings})
    model = pgcn.fit(pd.DataFrame(build_shop_events(40)), items, epochs=1)
    model.save(tmp_path / "model.pgcn")
    loaded = pgcn.load(tmp_path / "model.pgcn")
    (item,) = loaded.recommend(candidates=["new"], fields=["description", "url"])
    assert item["attributes"] == {"description": "Green"}
    assert loaded._state.contents.items[0].decode_embedding().tolist() == [0, 1]
