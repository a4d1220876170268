from typing import ClassVar

import numpy as np
import tensorflow as tf

from graphwright.rewrite import UNSAFE
from tests.support.graphs import check
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    batch,
    edges,
    floats,
    given,
    ints,
    raw,
)


def flags(shape="static"):
    return given("p", [True, False], bool, shape)


def times_filled(x, value):
    return x * raw.Fill(dims=tf.shape(x), value=value)


def plus_zeros_like(x):
    return x + raw.ZerosLike(x=x)


class TestNeutral(RuleTests):
    fires: ClassVar = [
        Fires("times_one", lambda: tf.abs(edges() * 1.0), "Abs(x)"),
        Fires("times_one", lambda: 1.0 * edges(shape=None), "x"),
        Fires("times_one", lambda: batch("x", 0, 3) / np.ones((1, 3), np.float32), "x"),
        Fires("plus_nothing", lambda: edges() + -0.0, "x"),
        Fires("plus_nothing", lambda: 0 + ints(), "x"),
        Fires("minus_zero", lambda: edges() - 0.0, "x"),
        Fires("plus_zero", lambda: floats("x", 3) + 0.0, "x", UNSAFE),
        Fires("plus_zero", lambda: tf.nn.bias_add(given("x", [[1, 2]], np.int32), [0, 0]), "x"),
        Fires("zero_minus", lambda: 0 - ints(), "Neg(x)"),
        Fires("zero_minus", lambda: 0.0 - floats("x", 3), "Neg(x)", UNSAFE),
        Fires("times_zero", lambda: given("x", [3, 4], np.int32) * [[0], [0]], "[[0, 0], [0, 0]]"),
        Fires("times_zero", lambda: floats("x", 2) * 0.0, "[0.0, 0.0]", UNSAFE),
        Fires("scalar_for_filled", lambda: times_filled(batch("x", 2, 3), 3.0), "Mul(x, 3.0)"),
        Fires("scalar_for_filled", lambda: times_filled(batch("x", 0, 3), 1.0), "x"),
        Fires("scalar_for_filled", lambda: plus_zeros_like(ints(shape=None)), "x"),
        Fires("scalar_for_filled", lambda: plus_zeros_like(edges(shape=None)), "AddV2(x, 0.0)"),
        Fires("divide_by_power_of_two", lambda: edges() / 4.0, "Mul(x, 0.25)"),
        Fires("divide_by_power_of_two", lambda: edges(dtype=np.float64) / -0.5, "Mul(x, -2.0)"),
        Fires("divide_by_constant", lambda: edges(dtype=np.float64) / 5.0, "Mul(x, 0.2)", UNSAFE),
        Fires("neutral_truth_value", lambda: flags() & True, "p"),
        Fires("neutral_truth_value", lambda: False | flags(None), "p"),
        Fires("deciding_truth_value", lambda: flags() & False, "[False, False]"),
        Fires("deciding_truth_value", lambda: flags() | True, "[True, True]"),
    ]
    declines: ClassVar = [
        Declines("times_one", "almost one", lambda: tf.floor(edges() * 0.999999)),
        Declines("times_one", "not all ones", lambda: floats("x", 2) * [1.0, 2.0]),
        Declines("times_one", "a batch of 1 is broadcast", lambda: batch("x", 1) * [1.0, 1.0]),
        Declines("times_one", "adds an axis", lambda: edges() * [[1.0]]),
        Declines("times_one", "unknown rank", lambda: floats("x", shape=None) * [1.0]),
        Declines("times_one", "no ones at all", lambda: floats("x", 1) * tf.ones([0])),
        Declines("times_one", "one is the dividend", lambda: 1.0 / edges()),
        Declines("times_one", "complex infinity", lambda: edges(dtype=np.complex64) * (1 + 0j)),
        Declines("plus_nothing", "0.0 clears -0.0", lambda: edges() + 0.0),
        Declines(
            "plus_nothing", "mixed zeros", lambda: tf.add(given("x", [-0.0] * 2), [-0.0, 0.0])
        ),
        Declines("plus_nothing", "broadcasts", lambda: tf.add(ints(), [[0], [0]])),
        Declines("minus_zero", "-0.0 clears -0.0", lambda: edges() - -0.0),
        Declines("minus_zero", "broadcasts", lambda: edges() - [[0.0], [0.0]]),
        Declines("plus_zero", "an epsilon", lambda: edges() + 1e-30, UNSAFE),
        Declines("plus_zero", "broadcasts", lambda: tf.add(edges(), [[0.0]]), UNSAFE),
        Declines("zero_minus", "0.0 - 0.0 is not -0.0", lambda: 0.0 - edges()),
        Declines("zero_minus", "no unsigned Neg", lambda: 0 - ints(dtype=np.uint8)),
        Declines("zero_minus", "broadcasts", lambda: [[0]] - ints()),
        Declines("times_zero", "NaN and infinity", lambda: edges() * 0.0),
        Declines("times_zero", "unknown size", lambda: ints(shape=[None]) * 0),
        Declines(
            "scalar_for_filled",
            "the fill broadcasts x",
            lambda: batch("x", 1) * raw.OnesLike(x=batch("y", 3)),
        ),
        Declines("divide_by_power_of_two", "inexact", lambda: tf.floor(edges() / 41.0)),
        Declines("divide_by_power_of_two", "one is inexact", lambda: floats("x", 2) / [2.0, 3.0]),
        Declines("divide_by_power_of_two", "a denormal reciprocal", lambda: edges() / 2.0**127),
        Declines("divide_by_power_of_two", "zero", lambda: edges() / 0.0),
        Declines("divide_by_power_of_two", "infinity", lambda: edges() / np.inf),
        Declines("divide_by_power_of_two", "integers", lambda: raw.Div(x=ints(), y=4)),
        Declines("divide_by_power_of_two", "half", lambda: edges(dtype=np.float16) / 2.0**-20),
        Declines("divide_by_constant", "integers", lambda: raw.Div(x=ints(), y=3), UNSAFE),
        Declines("divide_by_constant", "far from 1", lambda: edges() / 3e38, UNSAFE),
        Declines("neutral_truth_value", "broadcasts", lambda: flags() & [[True], [True]]),
        Declines("deciding_truth_value", "unknown size", lambda: flags([None]) & False),
    ]


def test_a_large_shared_divisor_is_not_copied():
    def build():
        divisor = tf.constant(2.0 ** (np.arange(64, dtype=np.float32) % 3))
        return floats("x", 64) / divisor, floats("y", 64) - divisor

    assert check(build, fold_limit=256).ops["RealDiv"] == 1
    assert check(build, fold_limit=257).ops["RealDiv"] == 0


def test_a_removed_node_hands_on_its_control_inputs():
    def build():
        x = edges()
        with tf.control_dependencies([raw.Assert(condition=given("p", True, bool), data=[x])]):
            scaled = x * 1.0
        return tf.abs(scaled)

    assert check(build).outputs == ["Abs(x, ^Assert)"]
