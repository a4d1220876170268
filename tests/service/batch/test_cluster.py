"""The command on a real Dask scheduler with two worker processes."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import graphwright
from tests.support.batches import COMMAND, contents, graph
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
    assert store.run_flaky("--scheduler", address, fails=True) == "partial"
    assert store.run_flaky("--scheduler", address, fails=False) == "done"


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs Linux's /proc")
def test_a_job_fails_unless_both_sides_see_the_same_files(store, cluster):
    """The link `own` leads each process to its own folder, as an unshared disk would."""
    theirs, ours = store.cwd / "disk", store.cwd / "client/disk"
    (store / "own").symlink_to("/proc/self/cwd/disk")
    store.write(ours / "stale.pb", "an older result")
    store.write(ours / "in.pb", graph(1))
    store.write(theirs / "in.pb", graph(2))
    jobs = [("models/a.pb", f"own/{name}.pb") for name in ("unseen", "stale")]
    jobs += [("own/in.pb", "wrong.pb"), ("models/a.pb", "shared.pb")]
    store.write(store.file, "".join(f'job {{ input: "{a}" output: "{b}" }}' for a, b in jobs))

    def errors(cwd):
        flags = "--scheduler", cluster[0], "--summary", store.cwd / "s.json"
        store.finish(store.start(*COMMAND, "batch", store.file, *flags, cwd=cwd))
        return [job["error"] for job in store.summary()["jobs"]]

    unseen, stale, wrong, _ = errors(ours.parent)
    assert store.statuses() == ["failed", "failed", "failed", "done"]
    assert "this machine cannot see it. Workers must share" in unseen
    assert "this machine sees other bytes there" in stale
    assert "the worker sees other bytes there" in wrong
    assert not (store / "wrong.pb").exists()

    assert errors(store.cwd) == [None] * 4  # The state now says that all is up to date.
    shutil.copy(theirs / "stale.pb", ours)
    assert "cannot see it" in errors(ours.parent)[0]
    assert store.statuses() == ["failed", "skipped", "failed", "skipped"]


def test_without_dask_the_extra_is_named(store):
    store.write(store.plugins / "distributed.py", "raise ImportError")
    store.write(store.file, 'job { input: "models/a.pb" output: "a.pb" }')
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        run = store.batch(f"--scheduler=127.0.0.1:{reserved.getsockname()[1]}", status=2)
    assert "graphwright[dask]" in run.stderr
