"""Concurrent trainers, heartbeat timeouts, and the vector export."""

import signal
import subprocess
import sys

import pytest
from pyarrow import parquet

from pgcn import times
from pgcn.cli.main import main
from pgcn.files.atomic_write import write_atomically
from pgcn.store import registry
from pgcn.store.events import users
from pgcn.training import loop
from pgcn.training.schedule import is_due
from tests.shop import add_events, build_shop_events, train_and_publish


def test_newest_trainer_determines_the_settings(shop, settings, shop_model, monkeypatch):
    def get_due_flags():
        monkeypatch.setattr(times, "now", lambda now=times.now: now() + 3 * times.SECOND)
        with shop.read() as connection:
            return [is_due(connection, candidate) for candidate in (settings, other)]

    monkeypatch.setattr("pgcn.training.run.train_model", lambda *_: shop_model)
    monkeypatch.setattr("pgcn.training.schedule._MIN_RUN_GAP", 0)
    other = settings.model_copy(update={"seed": 1})
    with loop._run_heartbeat(shop, settings):
        with loop._run_heartbeat(shop, other):
            assert get_due_flags() == [False, True]
            train_and_publish(shop, other)
            assert get_due_flags() == [False, False]
            add_events(shop, build_shop_events(users=1, seed=1))
            assert get_due_flags() == [False, False]
        assert get_due_flags() == [True, False]


def test_models_route_reports_trainer_and_run_liveness(store, settings, api, monkeypatch):
    def get_liveness():
        models = api.get("/models").json()
        assert f"pgcn_trainers {models['trainers']}.0" in api.get("/metrics").text
        return models["trainers"], models["models"][0]["status"]

    monkeypatch.setattr("pgcn.store.trainers.HEARTBEAT_INTERVAL_SECONDS", 600)
    with loop._run_heartbeat(store, settings):
        with store.try_training_lock():
            with store.write() as connection:
                registry.begin_run(connection, "live", "", 0, 0)
            assert get_liveness() == (1, "running")
        assert get_liveness() == (1, "interrupted")
        monkeypatch.setattr(times, "now", lambda now=times.now: now() + 20 * times.SECOND)
        assert get_liveness() == (0, "interrupted")


def test_export_reflects_erasures_and_pins_and_is_retried(
    shop, settings, shop_model, tmp_path, monkeypatch
):
    outcomes = iter([True, False, True, True])

    def run_in_this_process(task, settings):
        if succeeds := next(outcomes):
            task(shop, settings)
        return succeeds

    def export_and_read():
        exporter.export_if_stale()
        table = parquet.read_table(tmp_path / "out/users.parquet")
        return int(table.schema.metadata[b"model_version"]), "user-0" in table["id"].to_pylist()

    monkeypatch.setattr("pgcn.training.run.train_model", lambda *_: shop_model)
    monkeypatch.setattr(loop, "_run_in_child_process", run_in_this_process)
    monkeypatch.setattr(loop, "_MAX_EXPORT_BACKOFF_SECONDS", 0)
    train_and_publish(shop, settings)
    exporter = loop._VectorExporter(
        shop, settings.model_copy(update={"export_dir": tmp_path / "out"})
    )
    assert export_and_read() == export_and_read() == (2, True)
    users.erase_user(shop, "user-0")
    assert [export_and_read(), export_and_read()] == [(2, True), (2, False)]
    with shop.write() as connection:
        registry.pin_version(connection, 1)
    assert export_and_read() == (1, False)


SLOW_EXPORT = """
import pathlib, sys
from pgcn.files.atomic_write import write_atomically

with write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("user-0")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_killed_export_leaves_no_permanent_temporary_file(tmp_path, signal_number):
    def write_export():
        with write_atomically(target) as temporary_path:
            temporary_path.write_text("new")

    def read_file_contents():
        return {path.read_text() for path in tmp_path.iterdir()}

    target = tmp_path / "users[1].csv"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SLOW_EXPORT, target], **pipes) as writer:
        writer.stdout.readline()
        write_export()
        assert "user-0" in read_file_contents()  # A live writer's temporary file is not deleted.
        writer.send_signal(signal_number)
        writer.wait()
    if signal_number == signal.SIGKILL:
        write_export()
    assert list(tmp_path.iterdir()) == [target]


def test_windows_is_rejected_at_startup_with_alternatives(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    with pytest.raises(SystemExit, match="WSL or in Docker"):
        main()
