"""A killed process leaves no copy of users' rows on disk."""

import socket
import subprocess
import sys

import httpx
import pytest

KILLED_EXPORT = """
import os, pathlib, sys
import pyarrow as pa
from pgcn.files.exporting import write_table

def generate_blocks():
    yield [["ann"] * 10_000]
    os.kill(os.getpid(), 9)

write_table(pathlib.Path(sys.argv[1]), pa.schema({"user_id": pa.string()}), generate_blocks())
"""


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_killed_server_leaves_no_upload_file(pgcn, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    server = pgcn.serve("--no-trainer")
    body = b"user_id,item_id\n" + b"ann,mug\nann,\n" * 200_000
    head = (
        "POST /dashboard/imports?name=a.csv&skip_bad=true HTTP/1.1\r\nHost: localhost\r\n"
        "Content-Type: application/octet-stream\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as client:
        client.sendall(head.encode() + body)
        assert any(b"progress" in line for line in client.makefile("rb"))
        server.kill_with_children()
    assert list(temporary_directory.iterdir()) == []


def test_killed_export_leaves_no_file(tmp_path):
    result = subprocess.run([sys.executable, "-c", KILLED_EXPORT, tmp_path / "events.csv"])
    assert result.returncode == -9
    assert list(tmp_path.iterdir()) == []
