import json
import re
import tempfile
from dataclasses import fields
from types import SimpleNamespace

import pytest

from pgcn.dashboard import jobs
from pgcn.dashboard.rendering import render_fragment
from pgcn.dashboard.uploads import UploadOptions
from pgcn.files.reading import Source
from tests.app.dashboard.helpers import ORDERS, extract_text
from tests.processes import wait_until

BINARY_HEADERS = {"Content-Type": "application/octet-stream"}


def upload_file(api, content, **options):
    response = api.post(
        "/dashboard/imports", params=options, content=content, headers=BINARY_HEADERS
    )
    *progress, result = map(json.loads, response.raise_for_status().iter_lines())
    text = extract_text(SimpleNamespace(text=result["html"]))
    return SimpleNamespace(**result, text=text, progress=[line["progress"] for line in progress])


def get_stored_item_ids(api):
    return [e["item_id"] for e in api.get("/users/ann/interactions").json()["interactions"]]


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def test_file_is_previewed_imported_and_undone(api, temporary_directory):
    api.post("/interactions", json={"user_id": "ann", "item_id": "sent"})
    name = "../<i>März.csv"
    preview = upload_file(api, ORDERS, name=name, dry_run=True)
    for expected in ("user_id from “Customer ID”", "2 purchase", "<b>mug</b>", "Line 4", name):
        assert expected in preview.text
    assert 'id="store"' not in preview.html
    assert "<b>" not in preview.html
    assert get_stored_item_ids(api) == ["sent"]

    imported = upload_file(api, ORDERS, name=name, skip_bad=True)
    assert f"Imported 2 events (0 duplicates) from {name}" in imported.text
    assert imported.progress == sorted(imported.progress)
    assert imported.progress[-1] == 1
    assert "2,bob,,1,2024-03-02 11:00,4," in imported.bad_rows.replace('"', "")
    assert sorted(get_stored_item_ids(api)) == ["<b>mug</b>", "pot", "sent"]
    assert f"{name} import 1 done just now 2 added" in extract_text(api.get("/dashboard/imports"))
    assert not list(temporary_directory.iterdir())

    assert api.post("/dashboard/imports/1/undo").status_code == 204
    wait_until(
        lambda: "undone just now 2 added, 2 removed" in extract_text(api.get("/dashboard/imports"))
    )
    assert get_stored_item_ids(api) == ["sent"]
    assert api.post("/dashboard/imports/2/undo").status_code == 404


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_errors_spell_options_as_form_fields(api):
    result = upload_file(api, "user,item,time\na,b,soon", name="a.csv", dry_run=True)
    assert "--time-format “%d/%m/%Y %H:%M”. To skip such rows, use --skip-bad. " in result.text


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_catalog_is_imported_and_corrupt_file_is_reported(api):
    content = "item_id,title,price\nmug,Mug,4.5\n"
    preview = upload_file(api, content, name="shop.csv", kind="item", dry_run=True)
    assert "price from “price” mug Mug true 4.5 " in preview.text
    imported = upload_file(api, content, name="shop.csv", kind="item")
    assert "Imported 1 item" in imported.text
    assert api.get("/items/mug").json()["attributes"] == {"price": 4.5}
    damaged = upload_file(api, b"\x00\xff", name="orders.parquet", dry_run=True)
    assert damaged.text.startswith("orders.parquet: it is damaged")


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_uploads_need_the_admin_key_and_are_bounded(start_api, temporary_directory, monkeypatch):
    api = start_api(api_key="shop", admin_key="admin")

    def get_status(key, **headers):
        headers |= BINARY_HEADERS | {"Authorization": f"Bearer {key}"}
        return api.post("/dashboard/imports?name=a.csv", content="x", headers=headers).status_code

    assert (get_status("wrong"), get_status("shop")) == (401, 403)
    assert get_status("admin", **{"Content-Length": str(2 << 30)}) == 413
    monkeypatch.setattr(jobs, "_MAX_CONCURRENT_JOBS", 0)
    assert get_status("admin") == 503
    assert not list(temporary_directory.iterdir())


def test_the_form_has_every_option_of_the_importer():
    html = render_fragment("upload.html")
    field_names = {*re.findall(r' name="(\w+)"', html), "name", "dry_run"}
    assert field_names == set(UploadOptions.model_fields)
    assert {field.name for field in fields(Source)} - {"data"} <= field_names


def test_uploaded_user_attributes_are_shown_as_text(api):
    content = "user,<i>lang</i>\nann,<b>de</b>\n"
    assert "Imported 1 user" in upload_file(api, content, name="users.csv", kind="user").text
    assert "id=ann" in api.get("/dashboard/explorer", params={"q": "an"}).text
    page = api.get("/dashboard/user", params={"id": "ann"})
    assert "Attributes i_lang_i <b>de</b> History This user has no events." in extract_text(page)
