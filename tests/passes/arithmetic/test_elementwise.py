from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf

from graphwright.rewrite import ROUNDING, UNSAFE
from tests.support.graphs import check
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
    ints,
    raw,
)

FLOATS = [np.float16, np.float32, np.float64, tf.bfloat16.as_numpy_dtype]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def squared(x):
    return x * x


def twice(function, x):
    return function(function(x))


def unequal_shapes():
    return raw.Equal(x=floats("x", 2), y=floats("y", 3), incompatible_shape_error=False)


class TestElementwise(RuleTests):
    fires: ClassVar = [
        Fires("cancel_involution", lambda: twice(tf.negative, edges()), "x"),
        Fires("cancel_involution", lambda: twice(tf.bitwise.invert, ints()), "x"),
        Fires("cancel_involution", lambda: twice(tf.logical_not, given("x", True, bool)), "x"),
        Fires("cancel_involution", lambda: twice(tf.math.conj, given("x", 1j, np.complex64)), "x"),
        Fires("apply_once", lambda: twice(tf.nn.relu, edges()), "Relu(x)"),
        Fires("apply_once", lambda: twice(tf.nn.relu6, edges()), "Relu6(x)"),
        Fires("apply_once", lambda: twice(tf.sign, edges()), "Sign(x)"),
        Fires("apply_once", lambda: twice(tf.abs, ints()), "Abs(x)"),
        Fires("add_negation", lambda: -edges("y") + edges(), "Sub(x, y)"),
        Fires("add_negation", lambda: given("x", [[0.0], [-0.0]]) + -edges("y"), "Sub(x, y)"),
        Fires(
            "subtract_negation", lambda: given("x", [[0.0], [-0.0]]) - -edges("y"), "AddV2(x, y)"
        ),
        Fires("multiply_by_itself", lambda: squared(edges()), "Square(x)"),
        Fires(
            "square_of_difference",
            lambda: tf.square(edges() - edges("y")),
            "SquaredDifference(x, y)",
        ),
        Fires("small_power", lambda: edges() ** 2.0, "Square(x)", ROUNDING),
        Fires("small_power", lambda: edges() ** 1.0, "x", ROUNDING),
        Fires("small_power", lambda: edges(shape=None) ** 0.0, "OnesLike(x)", ROUNDING),
        Fires("small_power", lambda: ints() ** 2, "Square(x)"),
        Fires("negate_comparison", lambda: ~(ints() < ints("y")), "GreaterEqual(x, y)"),
        Fires("negate_comparison", lambda: ~tf.equal(edges(), edges("y")), "NotEqual(x, y)"),
        Fires(
            "negate_float_comparison",
            lambda: ~(floats("x", 9) > floats("y", 9)),
            "LessEqual(x, y)",
            UNSAFE,
        ),
    ]
    declines: ClassVar = [
        Declines("cancel_involution", "two different ones", lambda: -tf.bitwise.invert(ints())),
        Declines(
            "cancel_involution", "reciprocals round", lambda: twice(tf.math.reciprocal, edges())
        ),
        Declines("cancel_involution", "another device", lambda: -elsewhere(lambda: -edges())),
        Declines("apply_once", "two different ones", lambda: tf.nn.relu6(tf.nn.relu(edges()))),
        Declines("add_negation", "a rare type", lambda: ints(dtype=np.int8) + -ints("y", np.int8)),
        Declines("subtract_negation", "the left operand", lambda: -edges() - edges("y")),
        Declines("multiply_by_itself", "complex", lambda: squared(edges(dtype=np.complex64))),
        Declines(
            "square_of_difference",
            "a second reader",
            lambda: and_inner(edges() - edges("y"), tf.square),
        ),
        Declines(
            "square_of_difference", "complex", lambda: tf.square(given("x", 1j, np.complex64) - 2)
        ),
        Declines("small_power", "broadcasts", lambda: batch("x", 1) ** [2.0, 2.0]),
        Declines("small_power", "a root of -0.0 and -infinity", lambda: edges() ** 0.5),
        Declines("small_power", "mixed", lambda: floats("x", 2) ** [1.0, 2.0]),
        Declines("negate_comparison", "NaN", lambda: ~(edges() < edges("y"))),
        Declines("negate_comparison", "shapes may differ", lambda: ~unequal_shapes()),
        Declines(
            "negate_float_comparison",
            "a second reader",
            lambda: and_inner(edges() < 1.0, tf.logical_not),
            UNSAFE,
        ),
    ]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
def test_new_ops_have_kernels_for_every_type(dtype):
    def build():
        make = ints if dtype in INTEGERS else edges
        x, y = make("x", dtype), make("y", dtype)
        tests = (raw.Equal, raw.NotEqual, raw.Less, raw.LessEqual, raw.Greater, raw.GreaterEqual)
        results = [x * x, *(~test(x=x, y=y) for test in tests)]
        if np.dtype(dtype).kind != "u":
            results += [x + -y, x - -y, 0 - x, tf.square(y - x)]
        return results

    assert check(build, exact=True).rules["negate_comparison"] >= 2
