import json
import socket
import subprocess

import pytest

from tests.postgres import find_free_port
from tests.processes import Installation, wait_until


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user's installation, whose `.env` and variables all point into its directory."""
    for directory in ("home", "temporary"):
        (tmp_path / directory).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    home = tmp_path / "home"
    (home / ".env").write_text(f"PGCN_EXPORT_DIR={home}/export\nPGCN_API_KEY=secret\n")
    with Installation(home, f"sqlite:///{home}/own.db") as installation:
        yield installation


def test_demo_instructions_work_and_exit_removes_files(home, tmp_path):
    port = find_free_port()
    demo = home.connect(home.start("demo", "--port", port, admin_key="secret"), port, wait=False)
    wait_until(lambda: "Ctrl-C" in demo.log.read_text() or demo.poll() is not None, 120)
    output = demo.log.read_text()
    assert "Generated a shop" in output
    assert f"{demo.url}/\n" in output

    lines = [line for line in output.splitlines() if line.startswith("curl ")]
    receipt, *lists = [json.loads(subprocess.check_output(line, shell=True)) for line in lines]
    assert receipt == {"accepted": 1, "duplicates": 0}
    items = [item for response in lists for item in response["items"]]
    assert [item["source"] for item in items] == ["pgcn"] * 6
    for item in items:  # The event was on a tent.
        assert demo.http.get(f"/items/{item['item_id']}").json()["categories"] == ["Camping"]
    assert "Model 1" in demo.http.get("/").text

    assert list(tmp_path.glob("temporary/pgcn-demo-*/pgcn.db"))
    demo.terminate()
    assert demo.wait(30) == 0
    assert not list(tmp_path.glob("temporary/pgcn-*"))
    assert {path.name for path in home.directory.iterdir()} == {".env", demo.log.name}


def test_busy_port_is_reported_before_training(home):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = home.run("demo", "--port", busy.getsockname()[1], check=False)
    assert "cannot listen" in result.stderr
    assert (result.returncode, result.stdout) == (1, "")
