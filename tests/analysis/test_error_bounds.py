"""A constant is folded with rounding only if nothing after it magnifies the error."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, noise
from tests.support.rules import batch, floats, given

LENGTHS = np.float32([1024, 2048, 4096, 8192, 16384, 32768])


def frequencies():
    return 1 / tf.pow(1e4, tf.range(32.0) / 32)


def decay(steps):
    return tf.math.cumprod(1 - tf.constant(np.linspace(1e-4, 0.02, steps), tf.float32))


MAGNIFIED = {
    "Log": lambda: tf.math.ceil(tf.math.log(LENGTHS) / np.float32(np.log(2))),
    "Sqrt": lambda: tf.cast(tf.sqrt(LENGTHS), tf.int32),
    "Rsqrt": lambda: tf.equal(tf.math.rsqrt(LENGTHS), 2.0**-5),
    "Tanh": lambda: tf.argmax(tf.tanh(LENGTHS / 200)),
    "Exp": lambda: (1 - tf.exp(-1 / LENGTHS)) * floats("x", 6),
    "Cosh": lambda: tf.cosh(1 / LENGTHS)[None] @ np.float32([[1], [-1], [0], [0], [0], [0]]),
    "Sigmoid": lambda: tf.sigmoid(LENGTHS / 100) ** given("x", 1e5),
    "Softplus": lambda: tf.floor(tf.nn.softplus(LENGTHS) * floats("x", 6)),
    "Sin": lambda: tf.acos(tf.sin(np.float32(np.pi / 2))),
    "Cos": lambda: 1 - tf.gather(tf.cos(1 / LENGTHS), given("x", [0, 1], np.int32)),
    "Cumprod": lambda: 1 - decay(100),
    "Cumsum": lambda: tf.cumsum(np.full(20_000, 0.1, np.float32)),
}


@pytest.mark.parametrize("op", MAGNIFIED)
def test_a_magnified_error_is_not_folded(op):
    assert check(MAGNIFIED[op]).ops[op] == 1


@pytest.mark.parametrize(
    "positions",
    [
        lambda: tf.range(0.0, 32768.0, 256.0),
        lambda: tf.range(0.0, 32768.0),
        lambda: given("x", [30_000.0]),
    ],
    ids=["a small table", "a table too large to try", "fed"],
)
def test_rotary_angles_stay_those_that_the_model_was_trained_with(positions):
    after = check(lambda: tf.cos(positions()[:, None] * frequencies()) * given("y", 1.0))
    assert after.ops["Pow"] == 1


def batch_norm():
    mean, offset, gain = (noise(seed, 500) for seed in range(3))
    layer = batch("x", 2, 8) @ noise(3, 8, 500)
    return tf.nn.batch_normalization(layer, mean, tf.constant(gain**2), offset, gain, 1e-3) > 0.5


FOLDED = {
    "Sqrt": lambda: floats("x", 3) / tf.sqrt(64.0),
    "Log": lambda: tf.cast(tf.math.ceil(tf.math.log(400.0) / tf.math.log(2.0)), tf.int32),
    "Exp": lambda: floats("x", 6) * (1 - tf.exp(-LENGTHS / 1000)),
    "Rsqrt": batch_norm,
    "Sum": lambda: tf.argmax(floats("x", 2, 60) @ tf.math.l2_normalize(noise(0, 60, 20), 0), 1),
}


@pytest.mark.parametrize("op", FOLDED)
def test_a_small_error_is_folded(op):
    assert op not in check(FOLDED[op], bits=False).ops


def exponents():
    return tf.math.log(LENGTHS) / np.float32(np.log(2))


@pytest.mark.parametrize(
    "returned",
    [
        lambda: tf.function(exponents, experimental_attributes={"_noinline": True})(),
        lambda: tf.cond(given("flag", True, bool), exponents, lambda: tf.zeros(6)),
    ],
    ids=["call", "branch"],
)
def test_a_constant_that_a_function_returns_is_sensitive_too(returned):
    assert check(lambda: tf.math.ceil(returned())).function_ops["Log"] == 1
