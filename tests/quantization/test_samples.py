"""Reading the samples."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support import shell
from tests.support.graphs import v1
from tests.support.quantized import TARGETS, Layers, Network, normal


@pytest.fixture(scope="module")
def network():
    return Network(lambda n, x: n.dense(x), (32,))


def test_each_way_to_save_them_gives_the_same_model(network, tmp_path):
    x, wanted = network.samples, network.quantized("onnx").data
    np.savez_compressed(tmp_path / "compressed.npz", **{"x:0": x}, labels=np.arange(3))
    np.savez(tmp_path / "double.npz", x=np.asfortranarray(x).astype(">f8"))
    (folder := tmp_path / "folder").mkdir()
    for name, part in ("b.NPZ", x[5:]), ("a.npz", x[:5]):
        with (folder / name).open("wb") as stream:
            np.savez(stream, x=part)
    for name in "._a.npz", "notes.txt":
        (folder / name).write_text("no samples")
    for source in (
        tmp_path / "compressed.npz",
        str(tmp_path / "double.npz"),
        folder,
        {"x": x.tolist()},
    ):
        assert network.quantized("onnx", calibration=source).data == wanted


@pytest.mark.parametrize(
    ("declared", "shape", "runs"), [((2, 32), (32,), 12), ((3, 32), (3, 32), 24)]
)
def test_a_fixed_batch_is_filled_from_the_first_axis(declared, shape, runs):
    network = Network(lambda n, x: n.dense(x), shape, declared=declared)
    assert network.quantized("onnx").accuracy.samples == runs


@pytest.mark.parametrize("engine", TARGETS)
def test_an_inner_tensor_that_is_fed_has_samples_too(engine):
    def build(n, x):
        first, second = tf.split(x, 2, 1, name="halves")
        return n.dense(first) + second[:, :1]

    network = Network(build, (64,))
    samples = dict(zip(["halves:0", "halves:1"], np.split(network.samples, 2, 1), strict=True))
    quantized = network.quantized(
        engine, feeds=[*samples], calibration=samples, shapes=dict.fromkeys(samples, (None, 32))
    )
    assert 0 < quantized.accuracy.error < 0.03


def two_inputs():
    with tf.Graph().as_default() as graph:
        x, gain = (
            v1.placeholder(tf.float32, [None, 32], "x"),
            v1.placeholder(tf.float32, [], "gain"),
        )
        tf.identity(Layers().dense(x) * gain, "y")
    return graph.as_graph_def()


X = normal(0, 12, (32,))


@pytest.mark.parametrize("gain", [np.float32(2), np.arange(1, 13)])
def test_an_input_without_a_batch_is_the_same_or_has_an_axis_more(gain):
    samples = {"x": X, "gain": gain}
    result = graphwright.optimize(two_inputs(), target="onnx", quantize="int8", calibration=samples)
    assert result.report.accuracy.samples == 12


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X[:7], "gain": 1}, "samples for 7 runs, and calibration needs at least 8"),
        (
            {"x": np.where(np.arange(12)[:, None] == 9, np.nan, X), "gain": 1},
            "x has NaN in sample 9",
        ),
        ({"arr_0": X, "gain": 1}, "no samples of x:0, only of arr_0, gain"),
        ({"x": X[:, :5], "gain": 1}, "x has the shape [12,5], but the model takes [?,32]"),
        ({"x": X[0], "gain": 1}, "x has the shape [32], but"),
        ({"x": X, "gain": np.ones(11)}, "different numbers of runs: x for 12, gain for 11"),
        ({"x": X.astype(str), "gain": 1}, "must be an array of float32"),
        ({"x": X.astype(object), "gain": 1}, "pickled"),
        (b"PK not really", "not an .npz file"),
        (None, "No such file"),
    ],
)
def test_bad_samples_are_a_clear_error(tmp_path, arrays, message):
    source, samples, output = tmp_path / "in.pb", tmp_path / "samples.npz", tmp_path / "out.onnx"
    source.write_bytes(two_inputs().SerializeToString())
    if isinstance(arrays, dict):
        np.savez(samples, **arrays)
    elif arrays:
        samples.write_bytes(arrays)
    done = shell.graphwright(
        "optimize", source, "-o", output, "--quantize=int8", "--calibration", samples
    )
    assert (done.status, output.exists()) == (2, False)
    assert message.replace(" ", "") in done.err.replace(" ", "")
    assert "samples.npz" in done.err


def test_memory_does_not_grow_with_the_samples(tmp_path):
    network, peaks = Network(lambda n, x: n.dense(tf.reshape(x, [-1, 64]), 4), (256, 64)), []
    for count in 16, 16, 256:
        np.savez(tmp_path / "samples.npz", x=normal(0, count, (256, 64)))
        tracemalloc.start()
        network.quantized("onnx", calibration=tmp_path / "samples.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (tmp_path / "samples.npz").stat().st_size / 8


def test_an_op_that_may_act_outside_is_not_run(tmp_path):
    def build(n, x):
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "trace"), "ran")]):
            return n.dense(x)

    with pytest.raises(graphwright.RunError, match="--allow-side-effects"):
        Network(build, (32,)).quantized("tensorflow")
    assert not (tmp_path / "trace").exists()
