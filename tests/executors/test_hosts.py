"""Real processes on the loopback address."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

import graphwright
from benchmarks import keras_steps
from tests.support import shell
from tests.support.networks import assert_near, built
from tests.support.replicas import convolutional_step, lowered, steps

SERVER = """
import json, sys, tensorflow as tf
config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
cluster = json.load(open("cluster.json"))
tf.distribute.Server(cluster, "worker", int(sys.argv[1]), config=config).join()
"""
CLUSTER_RUNS = """
ip link set lo up
"$0" server.py 0 2>/dev/null & first=$!
"$0" server.py 1 2>/dev/null & second=$!
trap 'kill -9 $first $second 2>/dev/null' EXIT
"$0" "$@" --steps 3 || exit 3
timeout 90 "$0" "$@" --steps 1000000 | { read -r _; kill -9 $second; cat >/dev/null; }
exit ${PIPESTATUS[0]}
"""
RUN = [
    "-m",
    "graphwright",
    "run",
    "model.pb",
    "--inputs",
    "feeds.npz",
    "--init",
    "init",
    "--fetch",
    "out0",
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("hosts"), built(convolutional_step)
    optimized = lowered(network, 4, buckets=True, shard_optimizer=True)
    (folder / "model.pb").write_bytes(optimized.graph_def.SerializeToString())
    np.savez(folder / "feeds.npz", **network.feeds)
    return folder, steps("stock", network.graph_def, network, 3)


def losses(text, name="out0"):
    return [np.float32(line.split()[-1]) for line in text.splitlines() if line.startswith(name)]


@contextlib.contextmanager
def two_processes(folder, count, run=RUN):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = f"--executor xla --coordinator {address} --num-processes 2 --steps {count}".split()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder}
    started = [
        subprocess.Popen([sys.executable, *run, *flags, "--process-id", i], **pipes) for i in "01"
    ]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.communicate()


def test_two_processes_train_to_the_same_losses(job):
    folder, want = job
    with two_processes(folder, 3) as processes:
        for process in processes:
            out, err = process.communicate(timeout=240)
            assert process.returncode == 0, err
            assert_near(losses(out), want, 1e-3)


def test_a_keras_step_trains_across_two_processes(tmp_path):
    def build():
        stack = [keras.layers.SimpleRNN(4, dropout=0.25), keras.layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((3, 2)), *stack, keras.layers.Dense(10)])
        return model, keras.optimizers.SGD(0.1)

    model = keras_steps.compiled(build, metrics=())
    keras_steps.save(model, tmp_path / "one")
    config = {"auto_parallel": {"enable": True, "num_replicas": 2}}
    graphwright.optimize(tmp_path / "one", config).save(tmp_path / "two")
    np.savez(tmp_path / "feeds.npz", **(feeds := keras_steps.batch(keras_steps.specs(model)[0], 7)))
    want = [model.train_step((feeds["x"], feeds["y"]))["loss"].numpy() for _ in range(3)]
    with two_processes(tmp_path, 3, [*RUN[:3], "two", *RUN[4:6]]) as processes:
        for process in processes:
            out, err = process.communicate(timeout=240)
            assert process.returncode == 0, err
            assert_near(losses(out, "loss"), want, 1e-3)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_is_killed_the_other_stops_and_says_why(job, victim):
    with two_processes(job[0], 10**6) as processes:
        survivor = processes[1 - victim]
        assert next(line for line in survivor.stdout if line.startswith("out0"))
        processes[victim].kill()
        err = survivor.communicate(timeout=60)[1]
    assert survivor.returncode
    # Losing the coordinator, JAX may end the process before the failed exchange is reported.
    assert "error: another process has stopped" in err or (
        not victim and "another task died" in err
    )


def test_a_tensorflow_cluster(job):
    """TensorFlow's servers listen on every address, so they get a network with only a loopback."""
    isolated = ["unshare", "--map-root-user", "--net"]
    probe = subprocess.run(" ".join([*isolated, "ip link"]), shell=True, capture_output=True)
    if probe.returncode:
        pytest.skip("this machine gives no private network namespace")
    folder, want = job
    (folder / "server.py").write_text(SERVER)
    (folder / "cluster.json").write_text(
        json.dumps({"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]})
    )
    flags = ["--executor", "tensorflow", "--cluster", "cluster.json", "--timeout", "120"]
    command = [*isolated, "bash", "-c", CLUSTER_RUNS, sys.executable, *RUN, *flags]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1, done.stderr
    assert_near(losses(done.stdout), want, 1e-3)
    assert "error: a task has stopped" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--executor xla --coordinator 127.0.0.1:1", "the number of processes and this one's id"),
        ("--executor xla --coordinator 127.0.0.1 --num-processes 2 --process-id 0", "HOST:PORT"),
        (
            "--executor xla --coordinator 127.0.0.1:1 --num-processes 2 --process-id 2",
            "no process 2 among 2",
        ),
        (
            "--executor numpy --coordinator 127.0.0.1:1 --num-processes 2 --process-id 0",
            "runs in one process",
        ),
        (
            "--executor tensorflow --coordinator 127.0.0.1:1 --num-processes 2 --process-id 0",
            "takes a cluster spec",
        ),
        ("--executor tensorflow --cluster model.pb", "model.pb"),
    ],
)
def test_bad_addresses(job, monkeypatch, flags, message):
    monkeypatch.chdir(job[0])
    done = shell.graphwright(*RUN[2:], *flags.split())
    assert done.status == 2
    assert message in done.err
