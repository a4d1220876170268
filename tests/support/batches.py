"""Small model stores, and the batch command run on them as a real process."""

import contextlib
import json
import os
import subprocess
import sys

import psutil

import graphwright
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.support import text
from tests.support.server import ROOT

COMMAND = [sys.executable, "-m", "graphwright"]
PATIENCE = 60

_GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "c" op: "Const" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "value" value { tensor { dtype: DT_FLOAT tensor_shape {} float_val: VALUE } } } }
node { name: "n" op: "Neg" input: "c" attr { key: "T" value { type: DT_FLOAT } } }
node { name: "k" op: "CheckNumerics" input: "x" attr { key: "T" value { type: DT_FLOAT } }
       attr { key: "message" value { s: "x" } } }
node { name: "logits" op: "Mul" input: ["k", "n"] attr { key: "T" value { type: DT_FLOAT } } }
node { name: "y" op: "Relu" input: "logits" attr { key: "T" value { type: DT_FLOAT } } }
versions { producer: 27 }
"""

# Custom passes, installed as a user's would be, that bring a worker's trouble about on cue.
_PASSES = """
import multiprocessing, os, pathlib, signal, sys, time
import graphwright

class Die(graphwright.CustomPass):
    def optimize(self, graph, context):
        os.kill(os.getpid(), signal.SIGKILL)

class Hold(graphwright.CustomPass):
    def optimize(self, graph, context):
        gate = pathlib.Path(__file__).parent / "gate"
        if gate.exists():
            (gate / str(os.getpid())).touch()
        while gate.exists():
            time.sleep(0.02)

class Doom(graphwright.CustomPass):
    # Ends the batch and this worker when a SavedModel's assets are written and its graph is not.
    def optimize(self, graph, context):
        def on_event(event, arguments):
            if event == "open" and str(arguments[0]).endswith("saved_model.pb"):
                for pid in multiprocessing.parent_process().pid, os.getpid():
                    os.kill(pid, signal.SIGKILL)
        sys.addaudithook(on_event)

class Flaky(graphwright.CustomPass):
    def optimize(self, graph, context):
        if (pathlib.Path(__file__).parent / "fails").read_text() == "True":
            raise ValueError("on purpose")

class Dawdle(graphwright.CustomPass):
    def optimize(self, graph, context):
        time.sleep(0.05)
"""


def graph(value=3):
    return text.parse(_GRAPH.replace("VALUE", str(value)), GraphDef(), "").SerializeToString()


def contents(path):
    if path.is_file():
        return path.read_bytes()
    return {entry.name: contents(entry) for entry in path.iterdir()}


def kill_tree(process):
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.communicate()


class Store:
    """A folder with models/a.pb, b.pb and c.pb. Commands run outside it."""

    def __init__(self, folder):
        self.cwd, self.folder, self.plugins = folder, folder / "store", folder / "plugins"
        self.gate = self.plugins / "gate"
        self.file = self.folder / "jobs.pbtxt"
        self.processes = []
        for value, name in enumerate("abc", 2):
            self.write(f"models/{name}.pb", graph(value))
        self.write(self.plugins / "trouble.py", _PASSES)
        self.write(self.plugins / "trouble-1.dist-info/METADATA", "Name: trouble\nVersion: 1\n")
        names = "Die", "Hold", "Doom", "Flaky", "Dawdle"
        entries = "".join(f"{name.lower()} = trouble:{name}\n" for name in names)
        points = self.plugins / "trouble-1.dist-info/entry_points.txt"
        self.write(points, f"[graphwright.passes]\n{entries}")

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def add_saved_model(self):
        graphwright.optimize(graph(), "disable_meta_optimizer: true").save(self / "models/sm")
        self.write("models/sm/assets/words.txt", "one")

    def start(self, *command, stderr=subprocess.PIPE, cwd=None):
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(self.plugins)])
        process = subprocess.Popen(
            command,
            cwd=cwd or self.cwd,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
        self.processes.append(process)
        return process

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def start_batch(self, *flags, **streams):
        return self.start(*COMMAND, "batch", self.file, "--summary", "s.json", *flags, **streams)

    def batch(self, *flags, status=0):
        run = self.finish(self.start_batch(*flags))
        assert run.returncode == status, run.stderr
        return run

    def optimize(self, source, output, *flags):
        """What the plain command writes."""
        output = self.cwd / "expected" / output
        run = self.finish(self.start(*COMMAND, "optimize", self / source, "-o", output, *flags))
        assert run.returncode == 0, run.stderr
        return contents(output)

    def summary(self):
        return json.loads((self.cwd / "s.json").read_text())

    def statuses(self):
        return [job["status"] for job in self.summary()["jobs"]]

    def run_flaky(self, *flags, fails):
        """The status of a job whose pass changes nothing, and fails on request."""
        config = 'config { custom_optimizers { name: "flaky" } }'
        self.write(self.file, f'job {{ input: "models/a.pb" output: "flaky.pb" {config} }}')
        self.write(self.plugins / "fails", str(fails))
        assert ("on purpose" in self.batch(*flags).stderr) == fails
        assert (self / "flaky.pb").is_file()
        return self.statuses()[0]

    def held_workers(self):
        return [int(entry.name) for entry in self.gate.iterdir()]

    def open_gate(self):
        self.gate.rename(self.plugins / "opened")

    def close(self):
        for process in self.processes:
            if process.returncode is None:
                kill_tree(process)
