"""The command on a real Dask scheduler with two worker processes."""

import json
import socket
import subprocess
import sys

import pytest

import graphwright
from tests.support.batches import contents, graph
from tests.support.server import eventually

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@pytest.fixture
def cluster(store, monkeypatch):
    """The scheduler's address, and the workers by process id."""
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(store.cwd))
    contact = store.cwd / "scheduler.json"
    flags = [*LOOPBACK, f"--scheduler-file={contact}"]
    store.start(*DASK, "scheduler", *flags, "--port=0", stderr=subprocess.DEVNULL)
    eventually(lambda: contact.exists() and contact.read_text().endswith("}"))
    flags += "--nthreads=1", "--no-nanny"
    workers = [store.start(*DASK, "worker", *flags, stderr=subprocess.DEVNULL) for _ in range(2)]
    return json.loads(contact.read_text())["address"], {worker.pid: worker for worker in workers}


def test_a_batch_survives_the_loss_of_a_worker_in_the_middle_of_a_job(store, cluster):
    address, workers = cluster
    for number in range(5):
        store.write(f"models/d{number}.pb", graph(number + 10))
    store.write("models/z.pb", "<html>")
    store.write(
        store.file,
        """defaults { config { custom_optimizers { name: "hold" } } }
           job { input: "models/*.pb" output: "out/{name}" }""",
    )
    store.gate.mkdir()
    batch = store.start_batch("--scheduler", address)
    eventually(lambda: set(store.held_workers()) == set(workers))
    lost, _ = workers.values()
    lost.kill()
    lost.wait()
    store.open_gate()
    run = store.finish(batch)
    assert run.returncode == 1, run.stderr
    assert store.statuses() == [*["done"] * 8, "failed"]
    assert "it is an HTML or XML page" in run.stderr
    (store / "models/z.pb").unlink()
    assert contents(store / "out") == {
        name: graphwright.optimize(model).serialize()
        for name, model in contents(store / "models").items()
    }
    store.batch("--scheduler", address)
    assert set(store.statuses()) == {"skipped"}


def test_without_dask_the_extra_is_named(store):
    store.write(store.plugins / "distributed.py", "raise ImportError")
    store.write(store.file, 'job { input: "models/a.pb" output: "a.pb" }')
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        run = store.batch(f"--scheduler=127.0.0.1:{reserved.getsockname()[1]}", status=2)
    assert "graphwright[dask]" in run.stderr
