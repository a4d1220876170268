from typing import ClassVar

import numpy as np
import tensorflow as tf

from graphwright.rewrite import UNSAFE
from tests.support.graphs import check
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    and_inner,
    edges,
    elsewhere,
    floats,
    given,
    ints,
)


def two_biases(second_format="NHWC"):
    first = tf.nn.bias_add(given("x", np.ones((1, 2, 2, 2)), np.int32), [1, 2])
    return tf.nn.bias_add(first, [10, 20], second_format)


def nested(inner_axis=0, outer_axis=0):
    inner = tf.concat([floats("x", 2, 2), floats("y", 2, 2)], inner_axis)
    return tf.concat([inner, floats("z", *inner.shape)], outer_axis)


class TestGathering(RuleTests):
    fires: ClassVar = [
        Fires("gather_addends", lambda: 2 + (ints() + 3), "AddV2(x, 5)"),
        Fires("gather_addends", lambda: floats("x", 2) + 1.0 + 2.0, "AddV2(x, 3.0)", UNSAFE),
        Fires("gather_factors", lambda: ints(dtype=np.int8) * 16 * 9, "Mul(x, -112)"),
        Fires("gather_factors", lambda: floats("x", 2) * 3.0 * 5.0, "Mul(x, 15.0)", UNSAFE),
        Fires("gather_biases", two_biases, "BiasAdd(x, [11, 22])"),
        Fires("gather_summands", lambda: tf.add_n([1, given("x", 4, np.int32), 2]), "AddN(x, 3)"),
        Fires("gather_summands", lambda: tf.add_n([1.0, floats("x"), 2.0]), "AddN(x, 3.0)", UNSAFE),
        Fires("flatten_concat", nested, "ConcatV2(x, y, z, 0)"),
        Fires("flatten_concat", lambda: nested(-1, 1), "ConcatV2(x, y, z, 1)"),
        Fires(
            "join_adjacent_constants",
            lambda: tf.concat([[1.0], [2.0], edges(), [3.0]], 0),
            "ConcatV2([1.0, 2.0], x, [3.0], 0)",
        ),
        Fires(
            "join_adjacent_constants",
            lambda: tf.concat([[1.0], tf.concat([[2.0], [3.0], edges()], 0)], 0),
            "ConcatV2([1.0, 2.0, 3.0], x, 0)",
        ),
    ]
    declines: ClassVar = [
        Declines("gather_addends", "an epsilon", lambda: tf.math.log(given("x", -1) + 1 + 1e-10)),
        Declines(
            "gather_addends", "a second reader", lambda: and_inner(ints() + 1, lambda y: y + 2)
        ),
        Declines("gather_addends", "would grow", lambda: tf.add(ints(), [[1], [2]]) + np.arange(5)),
        Declines("gather_addends", "another device", lambda: elsewhere(lambda: ints() + 1) + 2),
        Declines("gather_factors", "an overflow in between", lambda: edges() * 4.0 * 0.25),
        Declines("gather_biases", "different axes", lambda: two_biases("NCHW")),
        Declines("gather_summands", "one constant", lambda: tf.add_n([1, given("x", 4, np.int32)])),
        Declines("flatten_concat", "different axes", lambda: nested(0, 1)),
        Declines("flatten_concat", "different axes, one negative", lambda: nested(0, -1)),
        Declines(
            "flatten_concat",
            "a second reader",
            lambda: and_inner(nested(0, 1), lambda y: tf.concat([y, floats("w", 4, 1)], 1)),
        ),
        Declines(
            "flatten_concat",
            "another device",
            lambda: tf.concat([elsewhere(lambda: nested(1, 0)), floats("w", 1, 4)], 0),
        ),
        Declines("join_adjacent_constants", "apart", lambda: tf.concat([[1.0], edges(), [2.0]], 0)),
        Declines(
            "join_adjacent_constants",
            "strings",
            lambda: tf.strings.length(tf.concat([["a"], ["bc"], tf.as_string(ints())], 0)),
        ),
    ]


def test_a_chain_of_concatenations_is_flattened_in_one_step():
    def build():
        joined = x = floats("x", 1)
        for _ in range(100):
            joined = tf.concat([joined, x], 0)
        return joined

    after = check(build)
    assert (after.ops["ConcatV2"], after.rules["flatten_concat"]) == (1, 1)


def test_constants_too_large_to_fold_come_to_rest():
    def build():
        table = tf.constant(np.arange(300))
        return table + np.array([1]) + np.array([2]), table * given("x", 3, np.int64)

    assert check(build, fold_limit=100).ops["AddV2"] == 2
