"""A throwaway PostgreSQL cluster on loopback, from the installed binaries."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

PASSWORD = "not-for-the-logs"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_binaries():
    on_path = [Path(path).resolve() for path in [shutil.which("initdb")] if path]
    candidates = [*on_path, *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return candidates[0].parent if candidates else None


class Cluster:
    def __init__(self, binaries):
        self.binaries = binaries
        self.port = find_free_port()
        self._directory = Path(tempfile.mkdtemp(prefix="pgcn-postgres-"))
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._directory, self._user)

    def __enter__(self):
        self._run_program(
            "initdb", "-D", "data", "-U", "pgcn", "-A", "trust", "-E", "UTF8", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._directory}"
        self._run_program("pg_ctl", "-D", "data", "-o", options, "-l", "log", "-w", "start")

    def stop(self):
        self._run_program("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    @property
    def pid(self):
        return int((self._directory / "data" / "postmaster.pid").read_text().split()[0])

    def reset_database(self):
        """Empty the cluster's database, which is faster than creating one, and return its URL."""
        url = f"postgresql://pgcn:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return url

    def enable_tls(self):
        """Restart with TLS, and return the server's self-signed certificate."""
        data_directory = self._directory / "data"
        command = "openssl req -x509 -nodes -subj /CN=127.0.0.1 -keyout server.key -out server.crt"
        subprocess.run(
            command.split(), cwd=data_directory, user=self._user, check=True, capture_output=True
        )
        with (data_directory / "postgresql.conf").open("a") as config_file:
            config_file.write("ssl = on\n")
        self.stop()
        self.start()
        return (data_directory / "server.crt").read_text()

    def _run_program(self, program, *arguments):
        command = [self.binaries / program, *arguments]
        subprocess.run(
            command, cwd=self._directory, user=self._user, check=True, stdout=subprocess.DEVNULL
        )
