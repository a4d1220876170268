"""The run-time context, on each executor."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from graphwright import CancelledError, InputError, PlacementWarning, RunError, Runtime
from tests.support.graphs import v1

X = np.float32([1, 2])


@pytest.fixture(params=["numpy", "tensorflow", "xla"])
def executor(request):
    return request.param


@pytest.fixture(scope="module")
def graph_def():
    with tf.Graph().as_default() as graph:
        x, total = v1.placeholder(tf.float32, [None], "x"), v1.Variable(X, name="total")
        tf.group(total.assign_add(x), name="step")
        tf.identity(x, "same")
        with tf.device("/job:ps/gpu:3"):
            tf.negative(x, "stray")
        tf.add(tf.sin(x), tf.function(lambda y: tf.cos(y))(x), "odd")
        tf.gather(x, v1.placeholder(tf.int32, [], "i"), name="picked")
        tf.debugging.Assert(x[0] > 5, ["too small"], name="check")
        tf.identity(tf.tile(x, [250_000]) + 1, "large")
        tf.identity(tf.while_loop(lambda n: n < x[0], lambda n: [n + 1], [0.0])[0], "count")
        v1.global_variables_initializer()
    made = graph.as_graph_def()
    for node in (*made.node, *(n for f in made.library.function for n in f.node_def)):
        node.op = {"Sin": "Mystery", "Cos": "Enigma"}.get(node.op, node.op)
    return made


@pytest.fixture
def session(executor, graph_def):
    with Runtime(executor).load(graph_def, initializers=["init"]) as loaded:
        yield loaded


def test_variables_last_from_run_to_run(session):
    assert session.run({"x": X}, ["step"]) == [None]
    session.run({"x:0": [1, 1]}, ["^step"])
    assert session.variables()["total"].tolist() == [3, 5]


def test_all_lacking_ops_are_listed_before_anything_runs(session):
    with pytest.raises(InputError, match="lacks these ops: Enigma, Mystery"):
        session.run({"x": X}, ["step", "odd"])
    assert session.variables()["total"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("feeds", "fetch", "error", "message"),
    [
        ({"x": X}, "sane", InputError, "Did you mean 'same'"),
        ({"y": X}, "same", InputError, "no node 'y' to feed"),
        ({"x": ["a"]}, "same", InputError, "must be an array of float32"),
        ({"x": X, "i": 0.5}, "picked", InputError, "cannot hold its values"),
        ({"x": X, "i": 7}, "picked", RunError, "picked"),
        ({"x": X}, "check/Assert", RunError, "too small"),
    ],
)
def test_a_fault_is_named(session, feeds, fetch, error, message):
    with pytest.raises(error, match=message):
        session.run(feeds, [fetch])
    assert np.array(session.run({"x": X}, ["same"])[0]).tolist() == [1, 2]


def test_the_policy_for_absent_devices(executor, graph_def):
    def run(policy):
        places = {}
        runtime = Runtime(executor, absent_device=policy, log_placement=places.__setitem__)
        with runtime.load(graph_def) as session:
            assert np.array(session.run({"x": X}, ["stray"])[0]).tolist() == [-1, -2]
        return places

    assert run("silent")["stray"] == "cpu:0"
    with pytest.warns(PlacementWarning, match="GPU:3"):
        run("warn")
    with pytest.raises(InputError, match="'stray' is placed on"):
        run("error")
    with pytest.raises(InputError, match="there is no tpu"):
        Runtime(executor, device="tpu").load(graph_def)


def test_the_cpu_can_be_split(executor):
    runtime = f"graphwright.Runtime('{executor}', cpu_devices=3)"
    script = f"import graphwright; print(*(device.name for device in {runtime}.devices()))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"cpu:0 cpu:1 cpu:2\n"


def test_an_endless_run_can_be_cancelled_and_the_session_lives_on(session):
    assert session.start({"x": [3]}, ["count"]).result(60)[0] == 3
    endless, queued = session.start({"x": [np.inf]}, ["count"]), session.start({"x": X}, ["step"])
    with pytest.raises(TimeoutError):
        endless.result(0.3)
    for run in (queued, endless):
        run.cancel()
    for run in (queued, endless):
        with pytest.raises(CancelledError):
            run.result(60)
    assert endless.done() and session.variables()["total"].tolist() == [1, 2]
    assert session.run({"x": [2]}, ["count"])[0] == 2


def test_memory_statistics_see_a_large_tensor(session):
    session.run({"x": X}, ["large"])
    assert session.memory().peak_bytes >= 2_000_000 > session.memory().current_bytes


class Foreign:
    """An array of a library that we know nothing of."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("executor", ["numpy", "xla"])
def test_arrays_go_in_and_out_by_dlpack_without_a_copy(session):
    source = jnp.arange(1000.0)
    (result,) = session.run({"x": Foreign(source)}, ["x"])
    assert np.from_dlpack(result).ctypes.data == source.unsafe_buffer_pointer()


def test_a_saved_model_brings_its_variables_tables_and_assets(executor, tmp_path):
    (words := tmp_path / "words.txt").write_text("cat\ndog\n")
    model = tf.Module()
    whole, number = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
    reader = tf.lookup.TextFileInitializer(str(words), tf.string, whole, tf.int64, number)
    model.table, model.rows = tf.lookup.StaticHashTable(reader, 2), tf.Variable([10.0, 20.0, 30.0])
    spec = [tf.TensorSpec([None], tf.string, "w")]
    model.call = tf.function(lambda w: tf.gather(model.rows, model.table[w]), spec, autograph=False)
    tf.saved_model.save(model, str(tmp_path / "model"), model.call)
    words.unlink()
    with Runtime(executor).load(tmp_path / "model") as session:
        (found,) = session.run({"serving_default_w": ["dog", "fox"]}, ["StatefulPartitionedCall"])
    assert np.array(found).tolist() == [20, 30]
