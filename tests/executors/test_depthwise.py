"""A depthwise convolution is a sum of shifted images on a CPU, and a convolution elsewhere."""

import jax
import numpy as np
import tensorflow as tf

import graphwright
from graphwright.analysis.program import Program
from graphwright.executors.xla.function import stablehlo
from graphwright.formats import loading
from tests.support.executors import agrees
from tests.support.graphs import feed, noise, v1


def test_every_geometry_and_type():
    def build():
        x, w = feed("x", noise(0, 2, 7, 6, 3)), feed("w", noise(1, 3, 2, 3, 2))
        in_groups, pads = tf.reshape(w, [3, 2, 1, 6]), [[0, 0], [2, 0], [1, 3], [0, 0]]
        return [
            tf.nn.depthwise_conv2d(x, w, [1, 3, 3, 1], pads),
            tf.nn.conv2d(x, in_groups, 1, "SAME", dilations=(2, 3)),
            tf.nn.conv2d(x, in_groups, (2, 1), "VALID"),
            *(
                tf.nn.depthwise_conv2d(tf.cast(x, t), tf.cast(w, t), [1] * 4, "SAME")
                for t in (tf.float16, tf.bfloat16, tf.float64)
            ),
        ]

    agrees("xla", build)


def _layer():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, (None, 5, 5, 2), "x")
        y = tf.nn.depthwise_conv2d(x, w := tf.constant(noise(0, 3, 3, 2, 1)), [1] * 4, "SAME")
        tf.identity(tf.gradients(tf.sin(y), w)[0], "dw")
    return graph.as_graph_def(), y.name


def test_only_a_cpu_goes_without_the_convolution():
    program = Program.of(loading.load(_layer()[0]))
    for platform in "cpu", "cuda", "tpu":
        text, _ = stablehlo(program, {"x": (2, 5, 5, 2)}, ["dw"], platform)
        assert ("stablehlo.convolution" in text) == (platform != "cpu")


def test_the_batch_size_may_be_symbolic():
    graph_def, y = _layer()
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 5, 2"), np.float32)
    exported = jax.export.export(jax.jit(graphwright.to_jax(graph_def, ["x"], [y])))(images)
    x = noise(1, 3, 5, 5, 2)
    want = tf.nn.depthwise_conv2d(x, noise(0, 3, 3, 2, 1), [1] * 4, "SAME")
    np.testing.assert_allclose(exported.call(x)[0], want, atol=1e-5)
