"""The installed `pgcn` command, run as real processes."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import httpx
import psutil

from tests.postgres import find_free_port

PGCN = str(Path(sys.executable).with_name("pgcn"))


def wait_until(condition, timeout=60):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.05)


def build_python_prefix(code):
    """Return a command `prefix` that runs the Python `code` in the process before the command."""
    launcher = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    return [sys.executable, "-c", f"{code}\n{launcher}"]


class Process(psutil.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("wb") as file:
            super().__init__(command, stdout=file, stderr=file, **options)

    def kill_with_children(self):
        with suppress(psutil.NoSuchProcess):
            for process in [self, *self.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait()


class Installation(ExitStack):
    """A store and a working directory. Exiting the context kills every process it started."""

    def __init__(self, directory, database_url, program=PGCN):
        super().__init__()
        self.directory, self.database_url, self.program = directory, database_url, program
        self._log_numbers = count()

    def build_environment(self, **settings):
        settings = {
            "database_url": self.database_url,
            "cache_dir": self.directory / "cache",
            **settings,
        }
        inherited = {name: value for name, value in os.environ.items() if "PGCN_" not in name}
        return inherited | {f"PGCN_{name.upper()}": str(value) for name, value in settings.items()}

    def run(self, *arguments, check=True, **settings):
        result = subprocess.run(
            [self.program, *map(str, arguments)],
            cwd=self.directory,
            env=self.build_environment(**settings),
            text=True,
            capture_output=True,
        )
        assert not (check and result.returncode), result.stderr
        return result

    def spawn(self, command, **settings):
        log = self.directory / f"process-{next(self._log_numbers)}.log"
        process = Process(command, log, cwd=self.directory, env=self.build_environment(**settings))
        self.callback(process.kill_with_children)
        return process

    def start(self, *arguments, prefix=(), **settings):
        return self.spawn([*prefix, self.program, *map(str, arguments)], **settings)

    def serve(self, *arguments, port=None, wait=True, **settings):
        port = port or find_free_port()
        return self.connect(self.start("serve", "--port", port, *arguments, **settings), port, wait)

    def connect(self, server, port, wait=True):
        """Set `server.url`, and attach an HTTP client as `server.http`."""
        server.url = f"http://127.0.0.1:{port}"
        client = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        server.http = self.enter_context(client)
        if wait:
            wait_until_ready(server)
        return server


def wait_until_ready(server):
    def is_ready():
        assert server.poll() is None, server.log.read_text()
        return server.http.get("/readyz").status_code == 200

    wait_until(is_ready)
