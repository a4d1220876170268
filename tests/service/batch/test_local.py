"""The command on local processes."""

import contextlib
import os
import pty
import shutil
import signal
import sqlite3
import sys

import psutil
import pytest
import tensorflow as tf

import graphwright
from tests.support.batches import COMMAND, contents, graph, kill_tree
from tests.support.frozen import train
from tests.support.graphs import v1
from tests.support.server import ROOT, eventually

ALL = 'job { input: "models/*.pb" output: "out/{name}" }'
SECOND_HOLDS = """
    defaults { output: "out/{name}" }
    job { input: "models/a.pb" }
    job { input: "models/b.pb" config { custom_optimizers { name: "hold" } } }
    job { input: "models/c.pb" }"""


def test_outputs_are_those_of_the_optimize_command(store):
    store.add_saved_model()
    store.write(
        store.file,
        """defaults { target: "cpu" config { debug_stripper: ON } }
           job { input: "models/a.pb" output: "out/a.pb" fetch: "logits"
                 config { constant_folding: AGGRESSIVE } }
           job { input: "models/b.pb" output: "out/b.pbtxt" shape: "x=2,?" fold_limit: 0 }
           job { input: "models/sm" output: "out/sm" }""",
    )
    run = store.batch()
    shared = "--target=cpu", "--set=debug_stripper=ON"
    assert contents(store / "out") == {
        name: store.optimize(f"models/{source}", name, *shared, *flags)
        for source, name, *flags in [
            ("a.pb", "a.pb", "--fetch=logits", "--set=constant_folding=AGGRESSIVE"),
            ("b.pb", "b.pbtxt", "--shape=x=2,?", "--fold-limit=0"),
            ("sm", "sm"),
        ]
    }
    summary = store.summary()
    assert summary["format_version"] == 1
    assert summary["counts"] == {"done": 3, "skipped": 0, "partial": 0, "failed": 0}
    assert summary["jobs"][0]["report"]["nodes_after"] == 3
    assert run.stdout.splitlines()[1].split()[:5] == ["out/a.pb", "done", "3", "->", "1"]
    assert "[3/3] done" in run.stderr


def test_a_dry_run_lists_the_jobs_and_writes_nothing(store):
    store.write(store.file, ALL)
    before = contents(store.cwd)
    lines = store.batch("--dry-run").stdout.splitlines()
    assert [line.split() for line in lines[1:-1]] == [
        ["1", f"models/{name}.pb", f"out/{name}.pb"] for name in "abc"
    ]
    assert contents(store.cwd) == before


def test_all_faults_are_told_and_no_job_starts(store):
    store.write(store.file, ALL + '\njob { input: "models/a.pb" output: "out/b.pb" }\njob { }')
    before = contents(store.cwd)
    errors = store.batch(status=2).stderr
    assert "line 2: the output out/b.pb is also the output of line 1" in errors
    assert "line 3: the job has no input" in errors
    assert contents(store.cwd) == before


def test_a_bad_model_or_a_dying_worker_fails_only_its_own_job(store):
    store.write("models/b.pb", "<html>")
    store.write("out/b.pb", "the old result")
    dies = 'job { input: "models/a.pb" output: "out/x.pb" config { optimizers: "die" } }'
    store.write(store.file, dies + ALL)
    errors = store.batch("--workers=2", status=1).stderr
    assert store.statuses() == ["failed", "done", "failed", "done"]
    assert "error: out/x.pb: the worker" in errors
    assert "it is an HTML or XML page" in store.summary()["jobs"][2]["error"]
    assert set(contents(store / "out")) == {"a.pb", "b.pb", "c.pb"}
    assert contents(store / "out/b.pb") == b"the old result"


def test_a_job_runs_again_only_if_something_of_its_own_changed(store):
    store.add_saved_model()
    shutil.copytree(store / "models/sm", store / "models/sm2")
    for name in "def":
        store.write(f"models/{name}.pb", graph())
    store.write("e.pbtxt", "debug_stripper: ON")
    store.write(
        store.file,
        """defaults { output: "out/{name}" }
           job { input: "models/[a-d].pb" }
           job { input: "models/e.pb" config_file: "e.pbtxt" }
           job { input: "models/f.pb" }
           job { input: "models/sm*" }""",
    )
    store.batch()
    first, untouched = contents(store / "out"), (store / "out/a.pb").stat().st_ino
    (store / "models/a.pb").touch()
    store.write("models/b.pb", graph(7))
    (store / "out/c.pb").unlink()
    store.write("out/d.pb", first["d.pb"][::-1])
    store.write("e.pbtxt", "debug_stripper: OFF")
    store.write("models/sm/assets/words.txt", "two")
    store.write("out/sm2/assets/words.txt", "two")
    store.batch()
    assert store.statuses() == ["skipped", *["done"] * 4, "skipped", "done", "done"]
    assert (store / "out/a.pb").stat().st_ino == untouched
    second = contents(store / "out")
    assert second["sm2"]["assets"].pop("words.txt.~1~") == b"two"  # No graph names it.
    assert {name for name in second if second[name] != first[name]} == {"b.pb", "e.pb", "sm"}

    store.file = store.folder.rename(store.cwd / "moved") / "jobs.pbtxt"
    store.batch()
    assert set(store.statuses()) == {"skipped"}
    store.batch("--force")
    assert set(store.statuses()) == {"done"}


def test_a_result_cut_short_is_written_but_never_counts_as_done(store):
    config = 'meta_optimizer_timeout_ms: 1 optimizers: ["dawdle", "constfold"]'
    store.write(store.file, f'job {{ input: "models/a.pb" output: "a.pb" config {{ {config} }} }}')
    for _ in range(2):
        assert "only partly optimized" in store.batch().stderr
        assert store.statuses() == ["partial"]
        assert (store / "a.pb").is_file()


def test_a_job_in_which_a_pass_failed_is_partial(store):
    assert store.run_flaky(fails=False) == "done"
    assert store.run_flaky("--force", fails=True) == "partial"
    assert store.run_flaky(fails=False) == "done"


def test_a_new_version_of_numpy_or_of_a_custom_pass_runs_the_job_again(store):
    store.write(store.file, 'job { input: "models/a.pb" output: "a.pb" }')
    store.batch()
    for name in "numpy", "trouble":
        store.write(store.plugins / f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 9\n")
        store.batch()
        assert store.statuses() == ["done"]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("how", ["SIGKILL to all", "SIGKILL", "SIGTERM", "SIGINT"])
def test_a_killed_run_resumes(store, how):
    store.write(store.file, SECOND_HOLDS)
    store.gate.mkdir()
    # Tests that run in the background ignore SIGINT, and the command would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = store.start_batch("--workers=1")
    signal.signal(signal.SIGINT, inherited)
    assert process.stderr.readline() == "[1/3] done out/a.pb\n"
    (worker,) = eventually(store.held_workers)
    if how == "SIGKILL to all":
        assert "another run of this batch" in store.batch(status=2).stderr
        kill_tree(process)
    else:
        process.send_signal(getattr(signal, how))
        assert store.finish(process).returncode != 0
    eventually(lambda: not is_alive(worker))
    assert set(contents(store / "out")) == {"a.pb"}

    store.open_gate()
    store.batch()
    assert store.statuses() == ["skipped", "done", "done"]
    assert set(contents(store / "out")) == {"a.pb", "b.pb", "c.pb"}
    assert contents(store / "out/c.pb") == graphwright.optimize(store / "models/c.pb").serialize()


def test_a_kill_while_writing_keeps_the_old_output_and_the_next_run_clears_up(store):
    store.add_saved_model()
    store.write(store.file, 'job { input: "models/sm" output: "out/sm" }')
    store.batch()
    whole = contents(store / "out/sm")
    (store / "out/.graphwright-another_programs").mkdir()
    doomed = 'config { optimizers: "doom" }'
    store.write(store.file, f'job {{ input: "models/sm" output: "out/sm" {doomed} }}')
    assert store.finish(store.start_batch()).returncode == -signal.SIGKILL
    left = contents(store / "out/sm")
    assert left.items() >= whole.items() and len(left) == len(whole) + 1

    store.write(store.file, 'job { input: "models/sm" output: "out/sm" }')
    store.batch()
    assert contents(store / "out") == {"sm": whole, ".graphwright-another_programs": {}}


def test_a_state_file_that_is_newer_or_foreign_is_left_alone(store):
    store.write(store.file, ALL)
    store.batch()
    with contextlib.closing(sqlite3.connect(store / "jobs.pbtxt.state")) as database:
        database.execute("PRAGMA user_version = 2")
    assert "format version 2" in store.batch(status=2).stderr
    notes = store.write("notes.txt", "Nothing to do with it.")
    assert "--state" in store.batch("--state", notes, status=2).stderr
    assert notes.read_text() == "Nothing to do with it."


def test_a_terminal_shows_a_bar(store, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    store.write(store.file, ALL)
    ours, theirs = pty.openpty()
    process = store.start_batch(stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:  # noqa: PTH123
        while chunk := screen.read(4096):
            shown += chunk
    assert store.finish(process).returncode == 0
    assert b"3/3" in shown
    assert b"[3/3]" not in shown


def test_the_example_runs_after_the_demo(store):
    examples = shutil.copytree(ROOT / "examples", store.cwd / "examples")
    assert store.finish(store.start(sys.executable, examples / "demo.py")).returncode == 0
    run = store.finish(store.start(*COMMAND, "batch", "examples/jobs.pbtxt"))
    assert (run.returncode, "warning" in run.stderr) == (0, False), run.stderr
    assert set(contents(store.cwd / "build/batch")) == {"mobilenet.pb", "serving"}
    assert (store.cwd / "build/batch/serving/1/saved_model.pb").is_file()


def test_a_job_freezes_again_when_its_checkpoint_changes(store):
    def build():
        tf.multiply(v1.placeholder(tf.float32, name="x"), v1.get_variable("w", [4]), "y")

    train(store / "models/net", build)
    job = 'input: "models/*.meta" checkpoint: "{stem}/last" output: "out/{stem}.pb" fetch: "y"'
    store.write(store.file, f"job {{ {job} }}")
    assert "of no use without `freeze: true`" in store.batch(status=2).stderr
    store.write(store.file, f"job {{ {job} freeze: true }}")
    statuses = []
    for is_trained in True, False, True:
        if is_trained:
            train(store / "net/last", build)
        store.batch()
        statuses += store.statuses()
    assert statuses == ["done", "skipped", "done"]
    flags = "--freeze", "--fetch=y", f"--checkpoint={store / 'net/last'}"
    assert contents(store / "out/net.pb") == store.optimize("models/net.meta", "net.pb", *flags)
