"""Load on loopback from wrk, with the server on one core and everything else on the other."""

import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

SERVER_CORE, CLIENT_CORE = 0, 1
ON_SERVER_CORE = ["taskset", "-c", str(SERVER_CORE)]

# Each line of the file is a path to GET, or a path, a tab and a body to POST.
# In a body, @ becomes a number that no other request has.
_SCRIPT = """
local lines, serial = {}, 1e12 + os.time() % 10000 * 1e7
function init(args)
  for line in io.lines(args[1]) do lines[#lines + 1] = line end
end
-- A busy server accepts connections slowly, so all connect before any sends.
local waiting = CONNECTIONS
function delay()
  waiting = waiting - 1
  return waiting >= 0 and 20 or 0
end
function request()
  local line = lines[math.random(#lines)]
  local tab = line:find("\\t", 1, true)
  if not tab then return wrk.format("GET", line) end
  serial = serial + 1
  local body = line:sub(tab + 1):gsub("@", string.format("%d", serial))
  return wrk.format("POST", line:sub(1, tab - 1), {["Content-Type"] = "application/json"}, body)
end
function done(summary, latency)
  local e = summary.errors
  print(string.format('\\n{"rate": %f, "p50": %f, "p99": %f, "failures": %d}',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass(frozen=True)
class LoadResult:
    rate: float  # requests a second
    p50: float  # milliseconds
    p99: float
    failures: int

    @classmethod
    def median(cls, loads: Sequence[LoadResult]) -> LoadResult:
        rate, p50, p99 = (
            median(getattr(load, n) for load in loads) for n in ("rate", "p50", "p99")
        )
        return cls(rate, p50, p99, sum(load.failures for load in loads))

    def __str__(self) -> str:
        failures = f", {self.failures} FAILED" if self.failures else ""
        return f"{self.rate:,.0f}/s, p99 {self.p99:.1f} ms{failures}"


def run_load(
    url: str, requests: Sequence[str], seconds: int = 3, connections: int = 64
) -> LoadResult:
    with tempfile.TemporaryDirectory() as directory:
        script, lines = Path(directory, "script.lua"), Path(directory, "requests")
        script.write_text(_SCRIPT.replace("CONNECTIONS", str(connections)))
        lines.write_text("\n".join(requests))
        command = ["taskset", "-c", str(CLIENT_CORE), "wrk", "-t1", f"-c{connections}"]
        command += [f"-d{seconds}s", "--timeout=30s", f"-s{script}", url, "--", str(lines)]
        output = subprocess.run(command, check=True, text=True, capture_output=True).stdout
    return LoadResult(**json.loads(output.splitlines()[-1]))


def run_load_and_drain(
    url: str, requests: Sequence[str], seconds: int, connections: int
) -> LoadResult:
    """Run a load, then wait for its last requests and aggregation, which would slow the next."""
    load = run_load(url, requests, seconds, connections)
    time.sleep(1 + 2 * load.p99 / 1000)
    return load


def compare_targets(
    targets: Sequence[tuple[str, Sequence[str]]], connections: int = 64, rounds: int = 3
) -> list[LoadResult]:
    """Return the median result of each (URL, requests) target, interleaved after a warm-up."""
    for target in targets:
        run_load_and_drain(*target, 1, connections)
    round_results = [
        [run_load_and_drain(*target, 3, connections) for target in targets] for _ in range(rounds)
    ]
    return [LoadResult.median(loads) for loads in zip(*round_results, strict=True)]
