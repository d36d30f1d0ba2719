"""Runs the commands in the documentation, and checks its links."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from pgcn.errors import Unavailable
from pgcn.settings import Settings
from pgcn.store.database import Store
from pgcn.store.events import users
from tests.postgres import Cluster

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def run_shell(command, server):
    command = command.replace("localhost:8000", server.url).replace(
        "curl ", "curl -sS --noproxy '*' --fail-with-body "
    )
    result = subprocess.run(["bash", "-ec", command], text=True, capture_output=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


@sqlite_only
def test_the_readme_shows_the_real_output_of_its_calls(pgcn):
    server = pgcn.serve("--no-trainer")
    calls = re.findall(r"^\$ (curl .*?)\n(\{.*?)\n(?=\$|```|\n)", PAGES[0].read_text(), re.M | re.S)
    assert len(calls) == 2
    for command, expected in calls:
        assert json.loads(run_shell(command, server)) == json.loads(expected)


@sqlite_only
def test_integration_guide_commands_return_documented_results(shop, pgcn):
    server = pgcn.serve("--no-trainer")
    guide = (ROOT / "docs/integration.md").read_text()
    lists = {}
    for section in re.split(r"^#+ ", guide, flags=re.M):
        heading = section.partition("\n")[0]
        for block in re.findall(r"```sh\n((?:curl|pgcn export) .*?)```", section, re.S):
            if block.startswith("pgcn"):
                (pgcn.directory / "subscribers.txt").write_text("ann\n")
                pgcn.run(*block.split()[1:])
            elif "items" in (response := json.loads(run_shell(block, server))):
                lists.setdefault(heading, []).append(
                    {item["item_id"] for item in response["items"]}
                )
    unseen = {"sku-43", "sku-9"}
    assert lists == {
        "Home page": [unseen, {"sku-42", "sku-7"}, unseen],
        "Product page": [{"sku-7", "sku-9"}] * 2,
        "Basket": [{"sku-9"}],
        "Category page": [{"sku-42", "sku-7", *unseen}],
        "Search results": [{"sku-42", "sku-7", "sku-9"}],
        "A visitor who declined tracking": [unseen],
    }
    assert set(re.findall(r"sku-\d+", (pgcn.directory / "mail.csv").read_text())) == unseen
    assert response == {"erased": 3}


@sqlite_only
def test_measuring_guide_commands_attribute_sale_and_adopt_variant(pgcn):
    server = pgcn.serve("--no-trainer")
    server.http.post("/interactions", json={"user_id": "bob", "item_id": "sku-9"})
    guide = (ROOT / "docs/measuring.md").read_text()
    fields = {"recommendation_id": ""}
    for block in re.findall(r"```sh\n(.*?)```", guide, re.S):
        for call in re.split(r"\n(?=curl)", block):
            call = call.replace("ID-FROM-THE-LIST", fields["recommendation_id"])
            fields |= json.loads(run_shell(call, server))
    assert (fields["lists"], fields["clicks"], fields["purchases"], fields["revenue"]) == (
        1,
        1,
        1,
        12,
    )
    assert fields["adopted"] == "personal"


def test_the_backup_commands_restore_events_and_models(shop, pgcn, start_api):
    [block] = re.findall(
        r"```sh\n(rm -f backup.*?)```", (ROOT / "docs/operations.md").read_text(), re.S
    )
    back_up, restore = block.split("\n\n")[0 if shop.file else 1].splitlines()
    options = {"cwd": pgcn.directory, "env": pgcn.build_environment(), "check": True}
    for _ in range(2):
        subprocess.run(["bash", "-ec", back_up], **options)
    users.erase_user(shop, "user-0")
    shop.close()
    subprocess.run(["bash", "-ec", restore], **options)
    api = start_api()
    assert api.get("/users/user-0/recommendations").json()["items"][0]["source"] == "pgcn"
    assert api.post("/interactions", json={"user_id": "ann", "item_id": "tea-1"}).is_success


@sqlite_only
def test_a_reader_does_not_block_writes_after_a_restore(store, pgcn):
    store.close()
    commands = re.findall(r"^rm -f .*", (ROOT / "docs/operations.md").read_text(), re.M)
    subprocess.run(["bash", "-ec", "\n".join(commands)], cwd=pgcn.directory, check=True)
    server = pgcn.serve("--no-trainer")
    with closing(sqlite3.connect(store.file, isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM events")
        assert server.http.post("/interactions", json={"user_id": "a", "item_id": "b"}).is_success


def test_the_url_for_tls_connects_and_checks_the_certificate(postgres, tmp_path, monkeypatch):
    [options] = re.findall(r"(\?sslmode=[^`]*)`", (ROOT / "docs/operations.md").read_text())
    monkeypatch.chdir(tmp_path)
    with Cluster(postgres.binaries) as cluster:
        (tmp_path / "ca.pem").write_text(cluster.enable_tls())
        url = cluster.reset_database() + options
        with closing(Store(url)) as store:
            store.migrate()
        with pytest.raises(Unavailable, match="does not match"):
            Store(url.replace("127.0.0.1", "localhost") + "&hostaddr=127.0.0.1").migrate()


def test_every_setting_is_documented():
    documented = set(re.findall(r"`PGCN_([A-Z0-9_]+)", "".join(page.read_text() for page in PAGES)))
    assert documented - {"DATA_DIR"} == {name.upper() for name in Settings.model_fields}


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def iterate_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_and_anchors_resolve(page):
    for target, anchor in iterate_links(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_page_is_linked_from_a_readme():
    readmes = [page for page in PAGES if page.name == "README.md"]
    linked = {target for page in readmes for target, _ in iterate_links(page)}
    assert {page.resolve() for page in PAGES[1:]} <= linked
