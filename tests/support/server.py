"""A real `graphwright serve` process on loopback."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]


def eventually(condition):
    """The first true value. The limit only keeps a broken server from hanging the tests."""
    limit = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < limit, "it never happened"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, process, log, scratch):
        self.process, self.log, self.scratch = process, log, scratch
        eventually(lambda: self.events("listening") or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        [started] = self.events("listening")
        self.address, self._metrics = started["address"], started["metrics"]

    def events(self, name):
        lines = self.log.read_text().splitlines(keepends=True)
        events = (json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n")
        return [event for event in events if event["event"] == name]

    def metric(self, name, **labels):
        with contextlib.closing(http.client.HTTPConnection(self._metrics)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [s for f in families for s in f.samples if s.name == f"graphwright_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):  # It is being replaced.
                if "--multiprocessing-fork" in child.cmdline():
                    found.append(child)
        return found


@contextlib.contextmanager
def serving(folder, *flags, path=(), env=None):
    """One worker, unless the flags say otherwise. `path` has more folders to import from."""
    scratch, log = folder / "scratch", folder / "server.log"
    scratch.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "graphwright", "serve", "--workers", "1"]
    command += ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", *map(str, flags)]
    inherited = {name: value for name, value in os.environ.items() if name != "GRAPHWRIGHT_TOKEN"}
    own = {"TMPDIR": str(scratch), "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))}
    with log.open("w") as stream:
        process = subprocess.Popen(command, stderr=stream, env=inherited | own | (env or {}))
    try:
        yield Server(process, log, scratch)
    finally:
        process.kill()
        process.wait()
