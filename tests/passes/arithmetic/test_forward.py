from typing import ClassVar

import numpy as np
import tensorflow as tf

from graphwright.rewrite import ROUNDING
from tests.support.graphs import noise, v1
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    activation,
    and_inner,
    batch,
    floats,
    looked_up,
)

GAINS, SHIFTS = noise(1, 5) + 2, noise(2, 5)


def image():
    return activation(2, 4, 4, 5)


def conv(x, padding="VALID", weights=None, size=2):
    return tf.nn.conv2d(x, noise(3, size, size, 5, 6) if weights is None else weights, 1, padding)


def shared():
    weights = tf.constant(noise(3, 2, 2, 5, 600))
    return conv(image() * 0.3, weights=weights), weights * floats("y")


def norm(x, gains=GAINS):
    return v1.nn.fused_batch_norm(x, gains, SHIFTS, SHIFTS[::-1], GAINS, is_training=False)[0]


def heads(name="x"):
    rows = tf.nn.bias_add(batch(name, 3, 5) @ noise(4, 5, 6), noise(5, 6))
    return tf.reshape(rows, [-1, 2, 3])


X = looked_up(5)
NEXT, ACROSS, BACK = "fold_into_next_layer", "scale_across_relu", "scale_into_projection"


class TestForward(RuleTests):
    fires: ClassVar = [
        Fires(
            NEXT,
            lambda: conv(image() * GAINS + SHIFTS),
            f"BiasAdd(Conv2D({X}, const[2, 2, 5, 6]), const[6])",
            ROUNDING,
        ),
        Fires(
            NEXT,
            lambda: conv(image() * 0.3 + 0.0, "SAME"),
            f"Conv2D({X}, const[2, 2, 5, 6])",
            ROUNDING,
        ),
        Fires(
            NEXT,
            lambda: conv(norm(image()), "SAME", size=1),
            f"BiasAdd(Conv2D({X}, const[1, 1, 5, 6]), const[6])",
            ROUNDING,
        ),
        Fires(
            NEXT,
            lambda: tf.nn.depthwise_conv2d(norm(image()), noise(3, 2, 2, 5, 2), [1] * 4, "VALID"),
            f"BiasAdd(DepthwiseConv2dNative({X}, const[2, 2, 5, 2]), const[10])",
            ROUNDING,
        ),
        Fires(
            NEXT,
            lambda: tf.matmul(
                (activation(3, 5) - SHIFTS) / GAINS, noise(3, 6, 5), transpose_b=True
            ),
            f"BiasAdd(MatMul({X}, const[5, 6]), const[6])",
            ROUNDING,
        ),
        Fires(
            NEXT,
            lambda: (batch("x", 3, 5) - SHIFTS) * GAINS @ noise(3, 5, 6),
            "MatMul(Sub(x, const[5]), const[5, 6])",
            ROUNDING,
        ),
        Fires(
            ACROSS,
            lambda: conv(tf.nn.relu(norm(image())), "SAME"),
            f"Conv2D(Relu(BiasAdd({X}, const[5])), const[2, 2, 5, 6])",
            ROUNDING,
        ),
        Fires(
            BACK,
            lambda: tf.matmul(heads(), batch("y", 3, 3, 2)) * 0.3,
            "BatchMatMulV2(Reshape(BiasAdd(MatMul(x, const[5, 6]), const[6]), [-1, 2, 3]), y)",
            ROUNDING,
        ),
    ]
    declines: ClassVar = [
        Declines(NEXT, "padding gets no shift", lambda: conv(image() * GAINS + SHIFTS, "SAME")),
        Declines(NEXT, "a large mean", lambda: conv((image() - (GAINS + 1000)) * GAINS)),
        Declines(NEXT, "a shift of a feed", lambda: conv(batch("x", 2, 4, 4, 5) * GAINS + SHIFTS)),
        Declines(NEXT, "whole weights", lambda: image() * 0.3 @ np.arange(30.0).reshape(5, 6)),
        Declines(NEXT, "a scale for each column", lambda: conv(image() * noise(2, 4, 1))),
        Declines(NEXT, "infinity times padding", lambda: conv(image() * np.inf, "SAME")),
        Declines(NEXT, "zero", lambda: conv(image() * 0.0)),
        Declines(NEXT, "shared weights", shared),
        Declines(NEXT, "a second reader", lambda: and_inner(image() * GAINS, conv)),
        Declines(
            NEXT,
            "rows are summed",
            lambda: tf.matmul(floats("x", 5, 5) * GAINS, noise(3, 5, 6), transpose_a=True),
        ),
        Declines(NEXT, "groups", lambda: conv(batch("x", 1, 3, 3, 10) * noise(1, 10))),
        Declines(ACROSS, "a negative gain", lambda: conv(tf.nn.relu(norm(image(), GAINS - 2)))),
        Declines(ACROSS, "a feed", lambda: conv(tf.nn.relu(norm(batch("x", 2, 4, 4, 5))))),
        Declines(ACROSS, "a second reader", lambda: and_inner(tf.nn.relu(norm(image())), conv)),
        Declines(
            BACK, "a second reader", lambda: and_inner(heads(), lambda x: tf.transpose(x) * 0.3)
        ),
        Declines(BACK, "a step", lambda: tf.floor(tf.transpose(heads()) * 0.3)),
    ]
