import json
import socket

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pyarrow import parquet

from pgcn.store.events import users
from tests.postgres import PASSWORD, find_free_port
from tests.processes import Installation, wait_until
from tests.shop import build_shop_events, get_item_ids


@pytest.fixture
def sqlite_installation(tmp_path):
    with Installation(tmp_path, f"sqlite:///{tmp_path}/pgcn.db") as installation:
        yield installation


def test_serve_trains_and_recommends_from_posted_events(pgcn):
    server = pgcn.serve(train_interval=1, export_dir="vectors", log_format="json", api_key="key-1")
    server.http.headers["Authorization"] = "Bearer key-1"

    def get_model_version():
        return server.http.get("/users/user-0/recommendations").json()["model_version"]

    assert server.http.post("/interactions", json=build_shop_events()).status_code == 201
    assert wait_until(get_model_version) == 1
    server.http.post("/interactions", json={"user_id": "ann", "item_id": "tea-3"})
    assert "tea-4" in get_item_ids(server.http.get("/users/ann/recommendations?k=3"))
    wait_until(lambda: get_model_version() == 2)
    wait_until((pgcn.directory / "vectors" / "users.parquet").exists)
    assert not any("torch" in region.path for region in server.memory_maps())

    server.terminate()
    assert server.wait(30) == 0
    log = server.log.read_text()
    assert any("Published model 1" in json.loads(line)["message"] for line in log.splitlines())
    assert PASSWORD not in log
    assert "key-1" not in log


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_erased_user_is_removed_from_exported_vectors_before_next_run(shop, pgcn):
    file = pgcn.directory / "vectors" / "users.parquet"

    def is_exported():
        return "user-0" in parquet.read_table(file)["id"].to_pylist()

    pgcn.start("trainer", export_dir="vectors")
    wait_until(lambda: file.exists() and is_exported())
    users.erase_user(shop, "user-0")
    wait_until(lambda: not is_exported())


def test_metrics_are_summed_over_workers(sqlite_installation):
    server = sqlite_installation.serve("--no-trainer", "--workers", 2)
    wait_until(lambda: server.log.read_text().count("startup complete") == 2)
    fresh_connection = {"Connection": "close"}
    for number in range(30):
        server.http.post(
            "/interactions", json={"user_id": "ann", "item_id": number}, headers=fresh_connection
        )
    wait_until(
        lambda: (
            get_item_ids(server.http.get("/popular"))
            and "pgcn_stored_events 30" in server.http.get("/metrics").text
        )
    )
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for descendants in text_string_to_metric_families(server.http.get("/metrics").text)
        for sample in descendants.samples
    }
    assert samples["pgcn_events_total", "accepted"] == 30
    assert samples["pgcn_requests_total", "POST", "/interactions", "201"] == 30
    assert samples["pgcn_request_duration_seconds_count", "POST", "/interactions"] == 30


def test_models_can_be_listed_and_pinned_from_the_command_line(shop, pgcn):
    assert "serving" in pgcn.run("models").stdout
    pgcn.run("models", "pin", 1)
    assert "pinned" in pgcn.run("models").stdout
    pgcn.run("models", "unpin")
    assert "pinned" not in pgcn.run("models").stdout


@pytest.mark.parametrize(
    ("command", "settings", "cause"),
    [
        ("serve --host 0.0.0.0", {}, "PGCN_API_KEY"),
        ("serve --port {taken}", {}, "cannot listen"),
        ("models", {"train_interval": "soon"}, "PGCN_TRAIN_INTERVAL"),
        ("models", {"event_weights": "{view"}, "event_weights"),
        (
            "models",
            {"database_url": f"postgres://a:{PASSWORD}@127.0.0.1:{find_free_port()}/a"},
            "unavailable",
        ),
        ("models pin 3", {}, "no model version 3"),
        ("train --recipe best", {}, "--recipe"),
        ("train", {}, "event"),
        ("export vectors out", {}, "no model"),
        ("import missing.csv", {}, "missing.csv"),
    ],
)
def test_cli_error_is_one_line_that_names_cause(sqlite_installation, command, settings, cause):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        arguments = command.format(taken=occupied_socket.getsockname()[1]).split()
        result = sqlite_installation.run(*arguments, check=False, **settings)
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert cause in result.stderr
    assert PASSWORD not in result.stderr


def test_no_process_outlives_a_killed_server(sqlite_installation):
    server = sqlite_installation.serve("--workers", 2)
    server.http.post("/interactions", json=build_shop_events(users=1500))
    wait_until(
        lambda: [
            run for run in server.http.get("/models").json()["models"] if run["status"] == "running"
        ]
    )
    descendants = server.children(recursive=True)
    assert len(descendants) >= 4
    server.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), timeout=10)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_unencodable_output_does_not_fail_command(sqlite_installation, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (sqlite_installation.directory / "events.csv").write_text(
        "user_id,item_id\nann,café\n", "utf-8"
    )
    assert r"caf\xe9" in sqlite_installation.run("import", "events.csv", "--dry-run").stdout
