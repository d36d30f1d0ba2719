"""Context columns in files of events, and files of user attributes."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from pgcn.cli.main import cli
from pgcn.errors import UserError
from pgcn.store.events import users
from tests.app.files.helpers import get_counts, get_stored_users, import_file, read_fields
from tests.shop import add_events


def read_contexts(path, **options):
    return [text and json.loads(text) for text in read_fields(path, "context", **options)]


def test_only_columns_with_the_dotted_prefix_are_context(write_file):
    path = write_file(
        "user,item,context.day,Context.action,context_ip,context\n"
        'a,b,2024-03-04,buy,192.0.2.1,"{""day"": 1, ""x"": 2}"\n'
        "a,c,NULL,,192.0.2.1,\n"
    )
    assert read_contexts(path) == [{"day": "2024-03-04", "action": "buy", "x": 2}, None]
    assert read_contexts(path, ignore=["context.day", "context"]) == [{"action": "buy"}, None]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_typed_formats_have_nested_and_dotted_context(write_file, tmp_path, suffix):
    rows = [
        {"user": "a", "item": "b", "context": {"city": "Bern"}, "context.floor": 3},
        {"user": "a", "item": "c", "context": {"is_new": True}},
        {"user": "a", "item": "d"},
    ]
    write_file("\n".join(map(json.dumps, rows)), "a.jsonl")
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = [{"city": "Bern", "floor": 3}, {"is_new": True}, None]
    assert read_contexts(tmp_path / f"a.{suffix}") == expected


def test_a_text_column_named_context_is_ignored(sqlite_store, write_file):
    path = write_file("user,item,context\na,b,home page")
    assert read_contexts(path) == [None]
    assert "Ignored the column 'context'" in import_file(sqlite_store, path).notes[0]


def test_a_nested_context_is_a_bad_row(write_file):
    path = write_file('{"user": "a", "item": "b", "context": {"page": {"url": "/"}}}', "a.jsonl")
    with pytest.raises(UserError, match=r"line 1: context .* must be flat, and 'page'"):
        read_contexts(path)


def test_user_columns_are_merged_and_an_attributes_column_replaces(store, write_file):
    path = write_file("id,email,Age Group,age\n7,a@b.c,30s,31\n8,,,4\n7,,40s,\n")
    assert get_counts(import_file(store, path, users=True, dry_run=True)) == (0, 0)
    assert get_counts(import_file(store, path, users=True, ignore=["email"])) == (2, 1)
    assert get_stored_users(store) == {"7": {"age_group": "40s", "age": 31}, "8": {"age": 4}}
    path = write_file('user,attributes,age\n7,"{""x"": 1}",\n8,,5\n')
    import_file(store, path, users=True)
    assert get_stored_users(store) == {"7": {"x": 1}, "8": {"age": 5}}


def test_a_file_of_users_with_an_error_stores_nothing(sqlite_store, write_file):
    with pytest.raises(UserError, match=r"line 3: attributes .* must be flat.*Nothing was"):
        import_file(sqlite_store, write_file("user,tags\na,x\nb,[1]"), users=True)
    import_file(sqlite_store, write_file(f"user,first\na,{'x' * 1500}"), users=True)
    with pytest.raises(UserError, match=r"user 'a' must be at most 2 KiB.*Nothing was"):
        import_file(sqlite_store, write_file(f"user,second\nb,y\na,{'x' * 1500}"), users=True)
    assert get_stored_users(sqlite_store) == {"a": {"first": "x" * 1500}}


def test_a_reimport_does_not_restore_an_erased_user_until_they_return(store, write_file):
    path = write_file("user,lang\nann,de\nbob,fr\n")
    import_file(store, path, users=True)
    users.erase_user(store, "ann")
    assert get_counts(import_file(store, path, users=True)) == (1, 1)
    assert list(get_stored_users(store)) == ["bob"]
    add_events(store, [{"user_id": "ann", "item_id": "tea"}])
    assert get_counts(import_file(store, path, users=True)) == (2, 0)


def test_the_commands_take_users_and_context(sqlite_store, write_file, tmp_path, monkeypatch):
    def run_cli(*arguments):
        environment = {"PGCN_DATABASE_URL": f"sqlite:///{sqlite_store.file}"}
        return CliRunner().invoke(cli, arguments, env=environment, catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgcn.cli.imports.reduce_gc_frequency", lambda: None)
    write_file("user,lang\nann,de\n")
    preview = run_cli("import", "data.csv", "--users", "--dry-run")
    assert '{"user_id": "ann", "attributes": {"lang": "de"}}' in preview
    assert run_cli("import", "data.csv", "--users").startswith("Imported 1 user (0 duplicates)")
    assert run_cli("export", "users", "users.csv") == "Wrote 1 user to users.csv\n"
    assert "Wrote" in run_cli("export", "recommendations", "top.csv", "--context", '{"a": 1}')
    with pytest.raises(UserError, match="--context: must be flat"):
        run_cli("export", "recommendations", "top.csv", "--context", '{"a": []}')
