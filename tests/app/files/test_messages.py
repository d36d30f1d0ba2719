"""Each interface spells the options in an import's errors and notes in its own syntax."""

import pytest

import pgcn
from pgcn.library.inputs import MemoryStore
from tests.app.files.helpers import import_file, read_fields

CASES = {
    "switch": ("user,item\nNULL,b", "--keep-ids", "pgcn.source(…, keep_ids=True)"),
    "skip": ("user,item\n,b", "use --skip-bad FILE", "use pgcn.source(…, skip_bad=True)"),
    "value": (
        "user,item,time\na,b,soon",
        "--time-format '%d/%m/%Y %H:%M'",
        "pgcn.source(…, time_format='%d/%m/%Y %H:%M')",
    ),
    "mapping": (
        "user,item,Paid on\na,b,2024-03-04",
        "--columns timestamp='Paid on', or --columns timestamp= to",
        "columns={'timestamp': 'Paid on'}), or pgcn.source(…, columns={'timestamp': ''}) to",
    ),
    "list": ("a,b", "--columns user_id,item_id,…;", "columns=['user_id', 'item_id', '…']);"),
    "cell that resembles an option": (
        "user,item,value\na,b,x --type y",
        "value 'x --type y' is",
        "value 'x --type y' is",
    ),
}


@pytest.mark.parametrize(("content", "cli_text", "library_text"), CASES.values(), ids=CASES)
def test_error_spells_options_for_each_interface(write_file, content, cli_text, library_text):
    path = write_file(content)
    with pytest.raises(pgcn.UserError) as cli_error:
        read_fields(path, "user_id")
    with pytest.raises(pgcn.UserError) as library_error:
        MemoryStore.read(path, None, progress=False)
    assert cli_text in str(cli_error.value)
    assert library_text in str(library_error.value)
    assert "Nothing was imported" not in str(library_error.value)


def test_notes_and_rejected_rows_spell_options_for_each_interface(
    sqlite_store, write_file, tmp_path
):
    events, rejects = write_file("user,item\na,b\nNULL,b"), tmp_path / "rejects.csv"
    items = write_file("id,Stock\nb,0", "items.csv")
    assert import_file(sqlite_store, events, skip_bad=rejects).errors[0].endswith("use --keep-ids")
    assert "use --keep-ids" in rejects.read_text()

    notes = MemoryStore.read(pgcn.source(events, skip_bad=rejects), items, progress=False).notes
    assert notes[1].endswith("use pgcn.source(…, keep_ids=True)")
    assert notes[2].endswith("use pgcn.source(…, columns={'available': 'Stock'})")
    assert "keep_ids=True" in rejects.read_text()
