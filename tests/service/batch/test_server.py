"""The command against a real server process."""

import signal

import pytest

import graphwright
from tests.support.batches import contents
from tests.support.server import eventually, serving

JOBS = """
    defaults { output: "out/{name}" config { custom_optimizers { name: "hold" } } }
    job { input: "models/*" }"""


@pytest.fixture
def server(store):
    """With room for one request, and a token."""
    store.write(store.file, JOBS)
    token = store.write("token", "a-token-for-this-test-only")
    with serving(store.cwd, "--queue=0", "--token-file", token, path=[store.plugins]) as server:
        server.flags = "--server", server.address, "--token-file", token
        yield server


def test_jobs_wait_out_a_full_queue_and_give_the_local_bytes(store, server):
    store.add_saved_model()
    store.gate.mkdir()
    batch = store.start_batch(*server.flags)
    eventually(lambda: "RESOURCE_EXHAUSTED" in server.log.read_text())
    store.open_gate()
    run = store.finish(batch)
    assert run.returncode == 0, run.stderr
    assert store.statuses() == ["done"] * 4
    for source in (store / "models").iterdir():
        graphwright.optimize(source).save(store / "local" / source.name)
    assert contents(store / "out") == contents(store / "local")

    store.write(store.file, JOBS + 'job { input: "models/a.pb" output: "x.pb" fetch: "logit" }')
    assert "Did you mean 'logits'?" in store.batch(*server.flags, status=1).stderr
    assert store.statuses() == [*["skipped"] * 4, "failed"]


def test_a_job_in_which_a_pass_failed_is_partial(store, server):
    assert store.run_flaky(*server.flags, fails=True) == "partial"
    assert store.run_flaky(*server.flags, fails=False) == "done"


def test_a_job_runs_again_on_a_server_with_other_software(store, server, tmp_path_factory):
    store.write(store.file, 'job { input: "models/a.pb" output: "a.pb" }')
    store.batch()
    store.batch(*server.flags)
    assert store.statuses() == ["skipped"]
    site = tmp_path_factory.mktemp("site")
    store.write(site / "numpy-9.dist-info/METADATA", "Name: numpy\nVersion: 9\n")
    with serving(site, path=[site, store.plugins]) as upgraded:
        store.batch("--server", upgraded.address)
    assert store.statuses() == ["done"]


def test_a_refused_or_stopped_batch_writes_nothing_and_frees_the_server(store, server):
    assert "UNAUTHENTICATED" in store.batch("--server", server.address, status=1).stderr
    store.gate.mkdir()
    batch = store.start_batch(*server.flags)
    (held,) = eventually(store.held_workers)
    batch.terminate()
    assert store.finish(batch).returncode == 128 + signal.SIGTERM
    eventually(lambda: held not in [worker.pid for worker in server.workers()])
    assert not (store / "out").exists()
