"""Each integer kernel in its engine, against a NumPy model of it."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from onnx.reference import ReferenceEvaluator

import graphwright
from tests.support.quantized import Network, error

CONV, DEPTHWISE = "_FusedQuantizedConv2D", "_FusedQuantizedDepthwiseConv2D"
PADS = [[0, 0], [2, 0], [1, 3], [0, 0]]


def residual(n, x):
    x = n.conv(x)
    return n.conv(x) + x


def pooled(pool):
    return lambda n, x: n.conv(pool(n.relu(x), 3, 2, "SAME"))


KERNELS = {
    "padded with a zero point": (lambda n, x: n.conv(x), CONV, "QLinearConv"),
    "strided": (lambda n, x: n.relu(tf.abs(x), stride=2), CONV, "QLinearConv"),
    "explicitly padded": (lambda n, x: n.conv(tf.abs(x), padding=PADS), CONV, "QLinearConv"),
    "dilated": (lambda n, x: n.conv(x, dilations=2), CONV, "QLinearConv"),
    "depthwise": (lambda n, x: tf.nn.relu6(n.depthwise(x) * 4), DEPTHWISE, "QLinearConv"),
    "depthwise, twice": (lambda n, x: n.depthwise(x, 2), DEPTHWISE, "QLinearConv"),
    "residual": (residual, "DeepCopy", "QLinearAdd"),
    "max pool": (pooled(tf.nn.max_pool2d), "QuantizedMaxPool", "NhwcMaxPool"),
    "average pool": (pooled(tf.nn.avg_pool2d), "QuantizedAvgPool", "QLinearAveragePool"),
    "product": (lambda n, x: n.dense(tf.reshape(x, [-1, 32])), CONV, "QGemm"),
    "products": (lambda n, x: n.dense(tf.nn.relu(n.dense(tf.reshape(x, [-1, 32])))), CONV, "QGemm"),
}


def by_numpy(quantized, x):
    with graphwright.Runtime("numpy").load(quantized.data) as session:
        return session.run({"x:0": x}, ["y:0"])[0]


def assert_same_levels(got, model):
    """A sum that lies between two levels may go to either."""
    assert np.mean(np.abs(got - model) > 1e-4) < 0.1
    assert error(got, model) < 5e-3


@pytest.mark.parametrize("name", KERNELS)
def test_tensorflow_computes_what_numpy_does(name):
    network = Network(KERNELS[name][0])
    quantized = network.quantized("tensorflow")
    assert quantized.ops[KERNELS[name][1]]
    got = quantized.run(network.unseen * 1.5)  # Some values are clipped.
    if name == "average pool":  # Without oneDNN, a tie rounds up.
        assert error(got, by_numpy(quantized, network.unseen * 1.5)) < 0.02
    else:
        assert_same_levels(got, by_numpy(quantized, network.unseen * 1.5))
    assert error(quantized.run(network.unseen), network.want()) < 0.05
    if "product" in name:  # oneDNN's convolutions misshape an empty batch, in float32 too.
        assert quantized.run(network.unseen[:0]).shape == (0, 24)


@pytest.mark.parametrize("name", KERNELS)
def test_onnx_runtime_fuses_each_layer_and_computes_what_numpy_does(name, tmp_path):
    network = Network(KERNELS[name][0])
    quantized = network.quantized("onnx")
    kernels = quantized.kernels(tmp_path)
    assert kernels[KERNELS[name][2]]
    assert kernels.keys().isdisjoint({"Conv", "FusedConv", "Gemm", "MatMul", "FusedGemm"})
    x = network.unseen[:2] * 1.5
    (model,) = ReferenceEvaluator(quantized.model).run(None, {"x:0": x})
    assert error(quantized.run(x), model) < (0.02 if name == "average pool" else 5e-3)
    assert error(quantized.run(network.unseen), network.want()) < 0.05
    assert quantized.run(network.unseen[:0]).shape == network.want(network.unseen[:0]).shape


IN_ONEDNN = """
import sys
import numpy as np
import tensorflow as tf

for path in sys.argv[1:]:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session, open(path, "rb") as file:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(file.read()), name="")
        np.save(path + ".npy", session.run("y:0", {"x:0": np.load(path + ".x.npy")}))
"""


def near_the_top(seed, count, shape):
    x = np.random.default_rng(seed).uniform(0.9, 1, (count, *shape))
    return np.float32(x * (np.arange(count) % 6 > 0).reshape(-1, 1, 1, 1))


def ones(*shape):
    return np.float32(
        np.random.default_rng(0).uniform(0.9, 1, shape) * np.resize([1, -1], shape[-1])
    )


SATURATING = {
    "three channels": (3, lambda _, x: tf.nn.conv2d(x, ones(3, 3, 3, 16), 1, "SAME")),
    "convolution": (32, lambda _, x: tf.nn.conv2d(x, ones(3, 3, 32, 16), 1, "SAME")),
    "odd channels": (7, lambda _, x: tf.nn.conv2d(x, ones(2, 2, 7, 5), 1, "VALID")),
    "depthwise": (32, lambda _, x: tf.nn.depthwise_conv2d(x, ones(3, 3, 32, 1), [1] * 4, "SAME")),
    "multiplier": (8, lambda _, x: tf.nn.depthwise_conv2d(x, ones(3, 3, 8, 2), [1] * 4, "SAME")),
    "product": (64, lambda _, x: tf.reshape(x, [-1, 64]) @ ones(64, 16)),
}


def saturating(name):
    channels, build = SATURATING[name]
    return Network(build, (6, 6, channels), near_the_top)


@pytest.mark.parametrize("name", SATURATING)
def test_the_largest_products_do_not_saturate_in_onnx_runtime(name):
    network = saturating(name)
    got, want = network.quantized("onnx", max_error=9).run(network.unseen), network.want()
    assert np.abs(got - want).max() < 0.02 * np.abs(want).max()


def test_onednn_agrees_with_grappler_on_and_without_vnni(tmp_path):
    networks = [Network(build) for build, *_ in KERNELS.values()] + [*map(saturating, SATURATING)]
    paths, models = [tmp_path / f"{i}.pb" for i in range(len(networks))], []
    for network, path in zip(networks, paths, strict=True):
        path.write_bytes((quantized := network.quantized("tensorflow", max_error=9)).data)
        np.save(f"{path}.x.npy", network.unseen)
        models.append(by_numpy(quantized, network.unseen))
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", IN_ONEDNN, *paths], env=environment, check=True)
    for network, path, model in zip(networks, paths, models, strict=True):
        got, want = np.load(f"{path}.npy"), network.want()
        assert np.mean(np.abs(got - model) > 1e-4 * np.abs(model).max()) < 0.1
        assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)
