from typer.testing import CliRunner

from pgcn.cli.main import cli
from tests.app.files.helpers import get_stored_events
from tests.processes import Installation


def test_import_and_export_from_the_command_line(tmp_path, write_file):
    pgcn = Installation(tmp_path, f"sqlite:///{tmp_path}/pgcn.db")
    write_file("=ann;tea;1,5;04.03.2024\nbob;cup;2;05.03.2024\nbob;cup;2;05.03.2024\n")
    command = ["import", "data.csv", "--columns", "user,item,value,date", "--decimal-comma"]

    result = pgcn.run(*command, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("pgcn: data.csv, line 1: timestamp '04.03.2024'")

    assert pgcn.run(*command, "--time-format", "%d.%m.%Y").stdout.splitlines() == [
        "Imported 2 events (1 duplicate)",
        "Rows by type: 3 view",
        "Times run from 2024-03-04 to 2024-03-05",
        "To take it back: pgcn imports undo 1",
    ]
    assert "no model yet" in pgcn.run("export", "recommendations", "top.csv", "-k", 1).stdout
    assert (tmp_path / "top.csv").read_text().splitlines() == [
        "user_id,rank,item_id,score,source,pgcn_escaped",
        '"\'=ann",1,"cup",,"popular","user_id"',
        '"bob",1,"tea",,"popular",',
    ]


def test_preview_skip_list_and_undo(sqlite_store, write_file, tmp_path, monkeypatch):
    def run_cli(*arguments):
        environment = {"PGCN_DATABASE_URL": f"sqlite:///{sqlite_store.file}"}
        return CliRunner().invoke(cli, arguments, env=environment, catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgcn.cli.imports.reduce_gc_frequency", lambda: None)
    write_file("customer,sku,date\nann,tea,2024-03-04\nNULL,cup,2024-03-04", "[b]uys.csv")
    command = ["import", "[b]uys.csv", "--type", "purchase", "--skip-bad", "bad.csv"]

    preview = run_cli(*command, "--dry-run")
    assert "user_id           from 'customer'" in preview
    assert '"item_id": "tea", "type": "purchase", "timestamp": "2024-03-04T00:00:00Z"}' in preview
    assert "1 purchase\n1 bad row:\n  line 3: user_id 'NULL'" in preview
    assert run_cli("imports") == "There are no imports yet\n"

    assert "Set aside 1 bad row in bad.csv" in run_cli(*command)
    assert run_cli("imports").split()[-4:] == ["done", "1", "0", "[b]uys.csv"]
    assert run_cli("imports", "undo", "1") == "Removed 1 event of import 1\n"
    assert get_stored_events(sqlite_store) == []
    assert "undone" in run_cli("imports")
