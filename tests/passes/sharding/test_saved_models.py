"""Keras's training steps, as SavedModels, train on many devices as they do on one."""

import functools
import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import graphwright
from benchmarks import keras_steps
from tests.support import shell
from tests.support.graphs import STRICT, noise, v1
from tests.support.replicas import skipped

ROWS = 8, 7, 1, 8


def scaled_loss():
    """Its update is inside conditionals."""
    stack = [layers.Dense(4, "silu"), layers.Dense(10)]
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01))
    return keras.Sequential([keras.Input((3,)), *stack]), optimizer


def plain_descent():
    stack = [layers.Embedding(keras_steps.WORDS, 4), layers.GlobalMaxPool1D(), layers.Dense(10)]
    return keras.Sequential([keras.Input((8,), dtype="int32"), *stack]), keras.optimizers.SGD(0.1)


def keras_2():
    stack = [tf_keras.layers.Conv2D(4, 3, use_bias=False), tf_keras.layers.BatchNormalization()]
    stack += tf_keras.layers.Flatten(), tf_keras.layers.Dense(10, "swish")
    model = tf_keras.Sequential([tf_keras.Input((4, 4, 2)), *stack])
    model.compile(
        tf_keras.optimizers.Adam(0.01), tf_keras.losses.SparseCategoricalCrossentropy(True)
    )
    module = tf.Module()
    module.model, specs = model, keras_steps.specs(model)
    module.step = tf.function(lambda x, y: model.train_step((x, y)), input_signature=specs)
    module.step.get_concrete_function()
    return module


MODELS = {
    "convolutional": functools.partial(keras_steps.convolutional, 4, 2),
    "transformer": functools.partial(keras_steps.transformer, None, 8, 1),
    "recurrent": functools.partial(keras_steps.recurrent, None, 4),
    "scaled_loss": scaled_loss,
    "plain_descent": plain_descent,
}


class Original:
    """A SavedModel, some batches, and what one device makes of them."""

    def __init__(self, folder):
        self.folder, self.model = folder, tf.saved_model.load(str(folder))
        spec = self.model.signatures["serving_default"].structured_input_signature[1]["x"]
        self.batches = [keras_steps.batch(spec, rows, seed) for seed, rows in enumerate(ROWS)]
        self.first = tf.train.Checkpoint(self.model).write(f"{folder}.first")
        self.results = [train(self.model, feeds) for feeds in self.batches]
        self.last = tf.train.Checkpoint(self.model).write(f"{folder}.last")

    def lowered(self, folder, count=2, target="cpu", **options):
        config = {"auto_parallel": {"enable": True, "num_replicas": count}}
        config["scoped_allocator_optimization"] = "ON"
        result = graphwright.optimize(self.folder, STRICT | config, target=target, **options)
        result.save(folder)
        return result


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    @functools.cache
    def original(name):
        folder = tmp_path_factory.mktemp(name) / "model"
        if name == "keras_2":
            tf.saved_model.save(module := keras_2(), str(folder), module.step)
        else:
            keras_steps.save(keras_steps.compiled(MODELS[name]), folder)
        return Original(folder)

    return original


def train(model, feeds):
    results = model.signatures["serving_default"](**feeds)
    return [results[key] for key in sorted(results)]


def in_session(folder, batches, checkpoint=None):
    """The results of the v1 loader's steps. Its saver then writes the checkpoint."""
    config = v1.ConfigProto(device_count={"CPU": 4}, operation_timeout_in_ms=60_000)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        meta = v1.saved_model.load(session, ["serve"], str(folder))
        step, saver = meta.signature_def["serving_default"], meta.saver_def
        fetches = [step.outputs[key].name for key in sorted(step.outputs)]
        found = [session.run(fetches, {step.inputs[k].name: x[k] for k in x}) for x in batches]
        if checkpoint:
            session.run(saver.save_tensor_name, {saver.filename_tensor_name: str(checkpoint)})
        return found


def assert_close(got, want):
    np.testing.assert_allclose(got, want, 1e-3, 1e-4)


def assert_same_checkpoints(got, want):
    ours, theirs = (tf.train.load_checkpoint(str(prefix)) for prefix in (got, want))
    assert ours.get_variable_to_shape_map() == theirs.get_variable_to_shape_map()
    for key in (key for key in ours.get_variable_to_shape_map() if key[0] != "_"):
        # Adam's step is 0.01 at most, and may go either way where a gradient is only rounding.
        np.testing.assert_allclose(ours.get_tensor(key), theirs.get_tensor(key), 1e-3, 2e-3, key)


def variables_of(folder):
    meta = tf.__internal__.saved_model.parse_saved_model(str(folder)).meta_graphs[0]
    nodes = (node for node in meta.graph_def.node if node.op == "VarHandleOp")
    return {n.name: (n.device, [d.size for d in n.attr["shape"].shape.dim]) for n in nodes}


@pytest.mark.parametrize("name", [*MODELS, "keras_2"])
def test_both_loaders_train_as_one_device_does(name, originals, tmp_path):
    original, out = originals(name), tmp_path / "out"
    result = original.lowered(out)
    assert (skipped(result), result.report.warnings) == ({}, [])
    assert result.report.cost_after.collectives
    assert b"CollectiveGather" not in (out / "saved_model.pb").read_bytes()
    assert_close(in_session(out, original.batches, tmp_path / "session"), original.results)
    assert_same_checkpoints(tmp_path / "session", original.last)
    devices = [device for device, _ in variables_of(out).values()]
    assert devices.count("/device:CPU:0") == devices.count("/device:CPU:1") == len(devices) / 2

    model = tf.saved_model.load(str(out))
    assert {"/device:CPU:1"} <= {
        op.device for op in model.step.concrete_functions[0].graph.get_operations()
    }
    assert_close([train(model, feeds) for feeds in original.batches], original.results)
    assert_same_checkpoints(tf.train.Checkpoint(model).write(str(tmp_path / "py")), original.last)
    tf.train.Checkpoint(model).read(original.first).assert_consumed()
    assert_close(train(model, original.batches[0]), original.results[0])


def test_what_python_assigns_reaches_every_replica_and_a_failed_step_harms_no_other(
    originals, tmp_path
):
    original = originals("plain_descent")
    original.lowered(tmp_path / "out")
    found = []
    for folder in original.folder, tmp_path / "out":
        model, feeds = tf.saved_model.load(str(folder)), original.batches[1]
        with pytest.raises(tf.errors.InvalidArgumentError):
            train(model, {"x": feeds["x"] + 10**6, "y": feeds["y"]})
        for variable in model.state:
            variable.assign(tf.ones_like(variable) if variable.shape.rank else variable * 2)
        train(model, feeds)
        found.append(model.signatures["predict"](x=feeds["x"])["y"])
    assert_close(*found)


@pytest.mark.parametrize(
    ("name", "options", "sharded", "mirrored"),
    [
        ("scaled_loss", {"shard_optimizer": True}, "kernel_velocity", "/kernel"),
        ("convolutional", {"shards": {"dense*/kernel": 1}}, "/kernel", "/bias"),
    ],
    ids=["optimizer", "weight"],
)
def test_sharded_variables(name, options, sharded, mirrored, originals, tmp_path):
    original, out = originals(name), tmp_path / "out"
    assert not original.lowered(out, **options).report.warnings
    before, after = variables_of(original.folder), variables_of(out)
    halved = [key for key in before if 2 * np.prod(after[key][1]) == np.prod(before[key][1])]
    assert any(key.endswith(sharded) for key in halved)
    assert not any(key.endswith(mirrored) for key in halved)
    assert_close(in_session(out, original.batches, tmp_path / "session"), original.results)
    assert_same_checkpoints(tmp_path / "session", original.last)

    model = tf.saved_model.load(str(out))
    assert sum(not isinstance(each, tf.Variable) for each in model.state) == len(halved) > 1
    assert_close([train(model, feeds) for feeds in original.batches], original.results)
    written = tf.train.Checkpoint(model).write(str(tmp_path / "py"))
    assert_same_checkpoints(written, original.last)
    tf.train.Checkpoint(original.model).read(written).assert_consumed()
    tf.train.Checkpoint(model).read(original.first).assert_consumed()
    assert_close(train(model, original.batches[0]), original.results[0])


def test_a_weight_that_other_functions_need_stays_whole_in_python(originals, tmp_path):
    original = originals("keras_2")
    (warning,) = original.lowered(tmp_path / "out", shards={"dense*/kernel": 1}).report.warnings
    assert "under tf.saved_model.load, dense" in warning
    model = tf.saved_model.load(str(tmp_path / "out"))
    assert_close([train(model, feeds) for feeds in original.batches], original.results)


def test_python_differentiates_a_loop_that_exchanges_and_was_compiled(tmp_path):
    def centered(x):
        def step(i, y):
            y = tf.tanh(y @ module.w)
            return i + 1, y - tf.reduce_mean(y, 0)

        return {"y": tf.while_loop(lambda i, _: i < 3, step, (0, x), maximum_iterations=3)[1]}

    module, config = tf.Module(), {"auto_parallel": {"enable": True, "num_replicas": 2}}
    module.w, spec = tf.Variable(noise(0, 4, 4)), tf.TensorSpec([None, 4])
    module.f = tf.function(centered, input_signature=[spec], jit_compile=True)
    tf.saved_model.save(module, str(tmp_path / "in"), module.f)
    result = graphwright.optimize(tmp_path / "in", STRICT | config, target="cpu")
    result.save(tmp_path / "out")
    assert [text.split(",")[0] for text in result.report.warnings] == ["jit_compile is dropped"]
    model, found = tf.saved_model.load(str(tmp_path / "out")), []
    library = tf.__internal__.saved_model.parse_saved_model(str(tmp_path / "out")).meta_graphs[0]
    steps = (f for f in library.graph_def.library.function if "CPU:1" in str(f))
    assert {f.attr["_XlaMustCompile"].b for f in steps} == {False} and not model.f._jit_compile
    for owner, f in (model, model.f), (module, centered):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(f(tf.constant(noise(1, 5, 4)))["y"])
        found.append(tape.gradient(loss, owner.w))
    assert_close(*found)


def test_a_frozen_step_is_split_and_keeps_its_checkpoints(originals, tmp_path):
    original, out = originals("convolutional"), tmp_path / "out"
    assert max(original.lowered(out, freeze=True).report.replica_shares) < 0.6
    assert_close(in_session(out, original.batches), original.results)
    model = tf.saved_model.load(str(out))
    assert_close([train(model, feeds) for feeds in original.batches], original.results)
    written = tf.train.Checkpoint(model).write(str(tmp_path / "py"))
    tf.train.Checkpoint(original.model).read(written).assert_nontrivial_match().expect_partial()
    assert_close(train(original.model, original.batches[0]), train(model, original.batches[0]))


@pytest.mark.parametrize(("target", "executor"), [("gpu", "numpy"), ("tpu", "xla")])
def test_other_targets(target, executor, originals, tmp_path):
    original = originals("recurrent" if target == "gpu" else "plain_descent")
    original.lowered(tmp_path / "out", 4, target)
    with graphwright.Runtime(executor, absent_device="silent").load(tmp_path / "out") as session:
        found = [session.run(x, ["accuracy", "loss"]) for x in original.batches[:2]]
    assert_close(found, original.results[:2])
    assert tf.saved_model.load(str(tmp_path / "out")).signatures["predict"]


def test_the_summary_gives_each_replicas_share(originals, tmp_path):
    settings = "--set", "auto_parallel.enable=true", "--set", "auto_parallel.num_replicas=4"
    source, report = originals("convolutional").folder, tmp_path / "report.json"
    done = shell.graphwright(
        "optimize", source, "-o", tmp_path / "out", *settings, "--report", report
    )
    assert (done.status, done.err) == (0, "")
    shares = json.loads(report.read_text())["replica_shares"]
    assert len(shares) == 4 and 0.25 <= min(shares) <= max(shares) < 0.27
    (line,) = (line for line in done.out.splitlines() if "share of the FLOPs" in line)
    assert "replicas 0 to 3" in line and line.endswith(f"{shares[0]:.0%}")
    assert "bytes communicated" in done.out


IN_ONEDNN = """
import sys, numpy as np, tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
feeds = np.load(sys.argv[1])
one, two = (tf.saved_model.load(folder) for folder in sys.argv[2:])
for _ in range(2):
    got, want = (model.signatures["serving_default"](**feeds)["loss"] for model in (two, one))
    np.testing.assert_allclose(got, want, 1e-3)
"""


def test_a_replica_without_rows_trains_with_onednn(originals, tmp_path):
    """TensorFlow reads the setting once, and the other tests have it off."""
    original = originals("convolutional")
    original.lowered(tmp_path / "two")
    np.savez(tmp_path / "row.npz", **original.batches[ROWS.index(1)])
    paths = tmp_path / "row.npz", original.folder, tmp_path / "two"
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    subprocess.run([sys.executable, "-c", IN_ONEDNN, *paths], env=environment, check=True)
