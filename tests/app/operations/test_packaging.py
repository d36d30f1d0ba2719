"""What can be checked of the image and the compose file without a Docker engine."""

import json
import re
import shutil
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
import yaml

from pgcn.settings import load_settings
from tests.postgres import find_free_port
from tests.processes import PGCN, Installation, Process, wait_until
from tests.shop import build_shop_events, get_item_ids

ROOT = Path(__file__).parents[3]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_compose_exposes_only_the_api_and_only_to_this_machine():
    assert {name: service.get("ports") for name, service in SERVICES.items()} == {
        "database": None,
        "api": ["127.0.0.1:${PGCN_PORT:-8000}:8000"],
        "trainer": None,
    }
    assert all(service["restart"] and service["healthcheck"] for service in SERVICES.values())


def test_compose_overrides_no_setting_of_the_env_file():
    for name in ("api", "trainer"):
        for variable, value in SERVICES[name]["environment"].items():
            assert value.startswith(f"${{{variable}:-") or not variable.startswith("PGCN_")


@pytest.mark.parametrize(
    ("version_file", "starts"),
    [(None, True), ("18/docker/PG_VERSION", True), ("PG_VERSION", False)],
)
def test_compose_refuses_a_volume_of_postgresql_17(tmp_path, version_file, starts):
    database = SERVICES["database"]
    [mount_point] = [volume.partition(":")[2] for volume in database["volumes"]]
    if version_file:
        (tmp_path / version_file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / version_file).touch()
    command = [
        part.replace(mount_point, str(tmp_path)).replace("docker-entrypoint.sh", "echo")
        for part in database["entrypoint"]
    ]
    result = subprocess.run(command, text=True, capture_output=True)
    assert (result.returncode, result.stdout) == ((0, "postgres\n") if starts else (1, ""))
    if not starts:
        [heading] = re.findall("'(.*)'", result.stderr)
        assert f"# {heading}\n" in (ROOT / "docs/install.md").read_text()


def test_kubernetes_service_variables_are_not_read_as_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PGCN_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("PGCN_PORT_80_TCP", "tcp://127.0.0.1:80")
    monkeypatch.setenv("PGCN_SERVICE_PORT", "80")
    assert load_settings().port == 8000
    Path(".env").write_text("PGCN_PORT=8001")
    assert load_settings().port == 8001
    monkeypatch.setenv("PGCN_PORT", "8002")
    assert load_settings().port == 8002


def test_make_replaces_an_environment_with_the_required_python(tmp_path):
    required = (ROOT / ".python-version").read_text().strip()
    (tmp_path / "pyvenv.cfg").write_text("version = 3.11.7")
    command = ["make", f"{tmp_path}/python-{required}", f"VENV={tmp_path}"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    reported = subprocess.check_output([tmp_path / "bin/python", "--version"], text=True)
    assert reported.startswith(f"Python {required}.")
    assert f'requires-python = ">={required}"' in (ROOT / "pyproject.toml").read_text()
    assert set(re.findall(r"FROM python:([\d.]+)", (ROOT / "Dockerfile").read_text())) == {required}


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_compose_commands_work_as_local_processes(pgcn):
    port = find_free_port()
    database = pgcn.database_url.partition("@")[2]

    def localize_config(text):
        text = re.sub(r"\$\{\w+:-(.*?)}", r"\1", text).replace("8000", str(port))
        return text.replace("database:5432/pgcn", database).replace("0.0.0.0", "127.0.0.1")

    health_checks = []
    for name in ("api", "trainer"):
        service = SERVICES[name]
        environment = {key: localize_config(value) for key, value in service["environment"].items()}
        environment |= {"PATH": str(Path(PGCN).parent), "HOME": str(pgcn.directory)}
        options = {"env": environment, "cwd": pgcn.directory}
        process = Process(
            list(map(localize_config, service["command"])), pgcn.directory / name, **options
        )
        pgcn.callback(process.kill_with_children)
        health_checks.append(
            (list(map(localize_config, service["healthcheck"]["test"][1:])), options)
        )

    wait_until(
        lambda: all(
            subprocess.run(c, **o, capture_output=True).returncode == 0 for c, o in health_checks
        )
    )
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        http.post("/interactions", json=build_shop_events())
        wait_until(lambda: http.get("/users/user-0/recommendations").json()["model_version"])


def test_a_wheel_built_from_the_files_of_the_image_migrates_trains_and_serves(tmp_path):
    source, environment, project_directory = (
        tmp_path / "source",
        tmp_path / "venv",
        tmp_path / "home",
    )
    source.mkdir()
    for copied in re.findall(r"^COPY (?!--)(.*) \S+$", (ROOT / "Dockerfile").read_text(), re.M):
        for name in copied.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True)

    venv.create(environment)
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", environment, "--no-deps"]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    # Borrows the dependencies. The checkout's own editable install is not picked up this way.
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(str(Path(httpx.__file__).parents[1]))
    shutil.rmtree(source)

    # A user's project may have modules named like our source directories.
    (project_directory / "app").mkdir(parents=True)
    for file_name in ("app/__init__.py", "model.py"):
        (project_directory / file_name).write_text("IS_THE_USERS = True")
    (project_directory / "events.json").write_text(json.dumps(build_shop_events(8)))
    (project_directory / "main.py").write_text(
        "import app, model, pgcn\n"
        "assert app.IS_THE_USERS and model.IS_THE_USERS\n"
        "assert len(pgcn.fit('events.json', epochs=1).recommend('user-0')) == 10"
    )
    subprocess.run([environment / "bin" / "python", "main.py"], cwd=project_directory, check=True)
    assert {path.name for path in packages.iterdir() if path.is_dir()} == {
        "pgcn",
        f"pgcn-{version('pgcn')}.dist-info",
    }
    assert (packages / "pgcn" / "py.typed").exists()

    with Installation(project_directory, "sqlite:///pgcn.db", environment / "bin" / "pgcn") as pgcn:
        server = pgcn.serve()
        server.http.post("/interactions", json=build_shop_events())
        wait_until(lambda: server.http.get("/readyz").json()["model_version"])
        assert len(get_item_ids(server.http.get("/users/user-0/recommendations"))) == 10
        for page in ("/", "/docs"):
            assets = re.findall(r'"(/static/.*?)"', server.http.get(page).text)
            assert assets
            assert all(server.http.get(asset).status_code == 200 for asset in assets)
