"""A throwaway PgBouncer on loopback, in front of a test cluster."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.postgres import PASSWORD, find_free_port
from tests.processes import wait_until


@contextmanager
def run_pgbouncer(cluster, pool_mode, pool_size):
    """Yield the URL of the cluster's database through a new PgBouncer."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("PgBouncer is not installed")
    port = find_free_port()
    with tempfile.TemporaryDirectory(prefix="pgcn-pgbouncer-") as directory:
        config_path = Path(directory) / "pgbouncer.ini"
        config_path.write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={cluster.port} user=pgcn\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {pool_mode}\ndefault_pool_size = {pool_size}\n"
        )
        Path(directory).chmod(0o755)
        user = "nobody" if os.geteuid() == 0 else None  # PgBouncer refuses to run as root.
        with subprocess.Popen([program, "--quiet", config_path], user=user) as process:
            try:
                wait_until(lambda: _is_listening(port), timeout=10)
                yield f"postgresql://pgcn:{PASSWORD}@127.0.0.1:{port}/postgres"
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
