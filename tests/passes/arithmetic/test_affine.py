from typing import ClassVar

import numpy as np
import tensorflow as tf

import graphwright
from graphwright.rewrite import ROUNDING
from tests.support.graphs import STRICT, Optimized, check, noise
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    and_inner,
    batch,
    edges,
    elsewhere,
    floats,
    given,
    raw,
)

SCALE = np.array([2.0, 3.0, -0.5], np.float32)
SHIFT = np.array([1.0, -2.0, 4.0], np.float32)
FOLD = "fold_scale_and_shift"
CONV = "Conv2D(x, const[2, 2, 2, 3])"


def conv(weights=None, x=None):
    weights = noise(1, 2, 2, 2, 3) if weights is None else weights
    return tf.nn.conv2d(batch("x", 2, 3, 3, 2) if x is None else x, weights, 1, "SAME")


def depthwise():
    weights = noise(1, 2, 2, 3, 2)
    return raw.DepthwiseConv2dNative(
        input=batch("x", 1, 3, 3, 3), filter=weights, strides=[1] * 4, padding="SAME"
    )


def dense(rows=3, transpose_b=False, x=None):
    weights = noise(1, 3, 4) if transpose_b else noise(1, 4, 3)
    return tf.matmul(batch("x", rows, 4) if x is None else x, weights, transpose_b=transpose_b)


def norm(x, size=3, **overrides):
    arguments = {
        "scale": noise(2, size) + 2,
        "offset": noise(3, size),
        "mean": noise(4, size),
        "variance": noise(5, size) ** 2,
        "epsilon": 0.05,
        "is_training": False,
    }
    return raw.FusedBatchNormV3(x=x, **arguments | overrides)


def shared_weights():
    weights = tf.constant(noise(1, 16, 16, 2, 4))
    return conv(weights) * noise(2, 4), conv(weights, batch("y", 1, 3, 3, 2))


def statistics_read():
    normalized = norm(conv())
    return normalized.y, normalized.batch_mean


def scaled_apart(size, weight, scale):
    return given("x", noise(0, 2, 4) * size) @ (noise(1, 4, 3) * weight) * scale


def folds(build, result):
    return Fires(FOLD, build, result, ROUNDING)


class TestAffine(RuleTests):
    fires: ClassVar = [
        folds(lambda: conv() * SCALE + SHIFT, f"BiasAdd({CONV}, [1.0, -2.0, 4.0])"),
        folds(lambda: tf.nn.bias_add(conv(), SHIFT) * SCALE, f"BiasAdd({CONV}, [2.0, -6.0, -2.0])"),
        folds(lambda: 0.5 * conv(), CONV),
        folds(
            lambda: norm(conv(noise(1, 1, 1, 2, 5)), 5).y,
            "BiasAdd(Conv2D(x, const[1, 1, 2, 5]), const[5])",
        ),
        folds(
            lambda: norm(depthwise(), 6).y,
            "BiasAdd(DepthwiseConv2dNative(x, const[2, 2, 3, 2]), const[6])",
        ),
        folds(
            lambda: (
                tf.nn.conv3d(floats("x", 1, 2, 2, 2, 1), noise(1, 2, 2, 1, 1, 3), [1] * 5, "SAME")
                * SCALE
            ),
            "Conv3D(x, const[2, 2, 1, 1, 3])",
        ),
        folds(lambda: dense(transpose_b=True) * SCALE, "MatMul(x, const[4, 3])"),
        folds(lambda: dense(rows=0) * SCALE, "MatMul(x, const[4, 3])"),
        folds(
            lambda: dense() + SHIFT - SCALE, "BiasAdd(MatMul(x, const[4, 3]), [-1.0, -5.0, 4.5])"
        ),
        folds(
            lambda: (dense() - SHIFT) / [5.0, 10.0, 1.0] * 5.0,
            "BiasAdd(MatMul(x, const[4, 3]), [-1.0, 1.0, -20.0])",
        ),
        folds(
            lambda: and_inner(dense(), lambda y: (y - SHIFT) * SCALE + SHIFT),
            "AddV2(Mul(MatMul(x, const[4, 3]), [2.0, 3.0, -0.5]), [-1.0, 4.0, 6.0]); "
            "MatMul(x, const[4, 3])",
        ),
        folds(
            lambda: norm(conv(x=batch("x", 1, 5, 2, 2)), 5, data_format="NCHW").y * 2.0 * 3.0,
            f"AddV2(Mul({CONV}, const[5, 1, 1]), const[5, 1, 1])",
        ),
    ]
    declines: ClassVar = [
        Declines(FOLD, "a second reader", lambda: and_inner(conv(), lambda y: norm(y).y)),
        Declines(FOLD, "another device", lambda: elsewhere(conv) * SCALE),
        Declines(FOLD, "shared weights", shared_weights),
        Declines(FOLD, "weights are fed", lambda: conv(floats("w", 2, 2, 2, 3)) * SCALE),
        Declines(FOLD, "compact weights", lambda: conv(tf.fill([32, 32, 2, 3], 0.5)) * SCALE),
        Declines(FOLD, "the scale is fed", lambda: conv() * floats("y", 3)),
        Declines(FOLD, "training", lambda: norm(conv(), is_training=True).y),
        Declines(FOLD, "statistics are read", statistics_read),
        Declines(FOLD, "NCHW after NHWC", lambda: norm(conv(), data_format="NCHW").y),
        Declines(FOLD, "a scale for each row", lambda: dense() * SCALE[:, None]),
        Declines(FOLD, "a scale for each element", lambda: dense() * noise(2, 3, 3)),
        Declines(FOLD, "adds axes", lambda: dense() * SCALE[None, None]),
        Declines(FOLD, "adds channels", lambda: conv(noise(1, 2, 2, 2, 1)) * SCALE),
        Declines(FOLD, "no channels", lambda: tf.nn.bias_add(floats("x", 2, 0) * 2.0, noise(1, 0))),
        Declines(
            FOLD, "unknown rank", lambda: (floats("x", 3, shape=None) - SHIFT) * SCALE + SHIFT
        ),
        Declines(FOLD, "an infinite scale", lambda: dense() * [np.inf, 1.0, 2.0]),
        Declines(FOLD, "a NaN scale", lambda: norm(conv(), variance=[-1.0, 1.0, 1.0]).y),
        Declines(FOLD, "weights overflow", lambda: scaled_apart(1e-30, 1e30, 1e20)),
        Declines(FOLD, "weights underflow", lambda: scaled_apart(1e20, 1e-15, 1e-25)),
        Declines(
            FOLD,
            "half precision",
            lambda: tf.matmul(floats("x", 1, 1, dtype=np.float16), [[3.0]]) * 0.1,
        ),
        Declines(FOLD, "the layer is subtracted", lambda: SHIFT - dense() + SCALE),
        Declines(FOLD, "an inexact reciprocal", lambda: dense() / [41.0, 47.0, 3.0]),
        Declines(FOLD, "an epsilon", lambda: dense() + SHIFT + 1e-10),
        Declines(FOLD, "an epsilon for each channel", lambda: dense() + SHIFT + [1e-8, 1e-9, 0]),
        Declines(FOLD, "rounding by a shift", lambda: dense() + [2.0**23] * 3 - [2.0**23] * 3),
        Declines(FOLD, "then truncated", lambda: tf.cast(dense() * SCALE, tf.int32)),
        Declines(FOLD, "a large mean", lambda: (dense() - SHIFT * 1e4) * SCALE),
        Declines(FOLD, "large inputs", lambda: (dense() - SHIFT * 1e4) * SCALE * 1e-4),
        Declines(FOLD, "exact zeros", lambda: (tf.nn.relu(dense()) - SHIFT) * SCALE + SHIFT),
        Declines(FOLD, "a mean of a feed", lambda: (batch("x", 2, 3) - SHIFT) * SCALE + SHIFT),
        Declines(FOLD, "whole weights", lambda: conv(np.round(noise(1, 2, 2, 2, 3) * 99)) * SCALE),
        Declines(FOLD, "decimal weights", lambda: conv(noise(1, 2, 2, 2, 3).round(3)) * SCALE),
        Declines(FOLD, "numbers alone", lambda: edges() * 3.0 * 5.0 + 1.0),
    ]


def test_small_shared_weights_are_copied_not_changed():
    def build():
        weights = tf.constant(noise(1, 2, 2, 2, 3))
        return conv(weights) * SCALE, conv(weights, batch("y", 1, 3, 3, 2))

    assert check(build, bits=False).ops["Mul"] == 0


def test_a_dead_channel_does_not_keep_a_norm_from_folding():
    weights = noise(1, 2, 2, 2, 3) * np.float32([1, 1, 2e-38])
    after = check(lambda: conv(weights) * SCALE + SHIFT, bits=False)
    assert after.outputs == [f"BiasAdd({CONV}, [1.0, -2.0, 4.0])"]


def test_a_fetched_step_ends_a_chain():
    after = check(
        lambda: tf.multiply(conv(), SCALE, name="inner") + SHIFT, bits=False, fetches=["inner:0"]
    )
    assert after.outputs == [f"AddV2({CONV}, [1.0, -2.0, 4.0])"]


def test_a_channels_first_layer_gets_a_channels_first_bias():
    """TensorFlow's plain CPU kernel cannot run this layout, so the weights are checked instead."""
    weights = noise(1, 2, 2, 2, 3)
    with tf.Graph().as_default() as graph:
        y = tf.nn.conv2d(batch("x", 1, 2, 3, 3), weights, 1, "SAME", "NCHW", name="conv")
        tf.add(y * SCALE[:, None, None], SHIFT[:, None, None], name="y")
    after = Optimized(graphwright.optimize(graph.as_graph_def(), STRICT, fetches=["y"]))
    assert after.expression("y") == f"BiasAdd({CONV}, [1.0, -2.0, 4.0])"
    assert after.nodes["y"].attr["data_format"].s == b"NCHW"
    scaled = after.nodes[after.nodes[after.nodes["y"].input[0]].input[1]]
    np.testing.assert_array_equal(tf.make_ndarray(scaled.attr["value"].tensor), weights * SCALE)
