import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.processes import PGCN
from tests.shop import build_shop_items

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@sqlite_only
def test_a_generated_client_has_every_route_and_works(shop, pgcn, clients_directory, pytestconfig):
    server = pgcn.serve("--no-trainer", api_key="secret")
    document = server.http.get("/openapi.json")
    (pgcn.directory / "openapi.json").write_bytes(document.content)
    (pgcn.directory / "config.json").write_text('{"post_hooks": []}')
    generate_command = [
        clients_directory / "bin/openapi-python-client",
        "generate",
        "--path",
        "openapi.json",
    ]
    generate_command += ["--meta", "none", "--config", "config.json", "--fail-on-warning"]
    client_command = [
        clients_directory / "bin/python",
        pytestconfig.rootpath / "tests/clients/generated.py",
        server.url,
    ]
    for command in (generate_command, client_command):
        environment = os.environ | {"PYTHONPATH": str(pgcn.directory), "NO_PROXY": "127.0.0.1"}
        result = subprocess.run(
            command, cwd=pgcn.directory, env=environment, text=True, capture_output=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    paths = document.json()["paths"].values()
    operations = [operation["operationId"] for path in paths for operation in path.values()]
    modules = pgcn.directory.glob("pgcn_client/api/*/[!_]*.py")
    assert sorted(module.stem for module in modules) == sorted(operations)


@sqlite_only
def test_document_omits_defaults_and_lists_error_responses(api):
    document = api.get("/openapi.json").json()
    for misleading in ('"default":', "$defs", "encoded"):
        assert misleading not in json.dumps(document)
    responses = document["paths"]["/interactions"]["post"]["responses"]
    assert {"201", "400", "401", "409", "413", "422", "503"} <= set(responses)


@sqlite_only
def test_the_example_event_can_be_sent_again_with_another_item(api):
    operation = api.get("/openapi.json").json()["paths"]["/interactions"]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    for event in (example, example | {"item_id": "another"}):
        assert api.post("/interactions", json=event).json()["accepted"] == 1


def test_schemathesis_reports_no_failure(shop, pgcn):
    server = pgcn.serve("--no-trainer", api_key="secret")
    server.http.put("/items", json=build_shop_items(), headers={"Authorization": "Bearer secret"})
    checks = [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_schema_conformance",
        "ignored_auth",
    ]
    command = [Path(PGCN).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", ",".join(checks), "--header", "Authorization: Bearer secret"]
    command += ["--phases", "examples,fuzzing", "--max-examples", "20", "--seed", "1"]
    result = subprocess.run(command, cwd=pgcn.directory, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
