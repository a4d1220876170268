from typing import ClassVar

import tensorflow as tf

from graphwright.rewrite import UNSAFE
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    and_inner,
    batch,
    floats,
    given,
    raw,
)


def positive(name="x"):
    return given(name, [0.25, 2.0, 9.0])


def fires(rule, build, result):
    return Fires(rule, build, result, UNSAFE)


def declines(rule, why, build):
    return Declines(rule, why, build, UNSAFE)


EXTREME = "extreme_of_increasing_function"


class TestRealNumbers(RuleTests):
    fires: ClassVar = [
        fires(
            "divide_by_square_root", lambda: positive() / tf.sqrt(positive("y")), "Mul(x, Rsqrt(y))"
        ),
        fires("power_as_root", lambda: positive() ** 0.5, "Sqrt(x)"),
        fires("power_as_root", lambda: positive() ** -0.5, "Rsqrt(x)"),
        fires("power_as_root", lambda: positive() ** -1.0, "Reciprocal(x)"),
        fires("log_of_one_plus", lambda: tf.math.log(1.0 + positive()), "Log1p(x)"),
        fires("exp_minus_one", lambda: tf.exp(positive()) - 1.0, "Expm1(x)"),
        fires("log_of_softmax", lambda: tf.math.log(tf.nn.softmax(positive())), "LogSoftmax(x)"),
        fires(EXTREME, lambda: tf.reduce_min(tf.tanh(positive()), 0), "Tanh(Min(x, 0))"),
    ]
    declines: ClassVar = [
        declines(
            "divide_by_square_root",
            "guards against 0",
            lambda: raw.DivNoNan(x=1.0, y=tf.sqrt(given("y", 0))),
        ),
        declines("power_as_root", "broadcasts", lambda: positive() ** [[0.5]]),
        declines("log_of_one_plus", "broadcasts", lambda: tf.math.log(tf.add(positive(), [[1.0]]))),
        declines("exp_minus_one", "the other way round", lambda: 1.0 - tf.exp(positive())),
        declines(
            "log_of_softmax",
            "a second reader",
            lambda: and_inner(tf.nn.softmax(positive()), tf.math.log),
        ),
        declines(EXTREME, "a batch of 0", lambda: tf.reduce_max(tf.exp(batch("x", 0, 3)), 0)),
        declines(EXTREME, "empty", lambda: tf.reduce_max(tf.exp(floats("x", 0, 3)), 0)),
        declines(
            EXTREME, "not monotonic", lambda: tf.reduce_max(tf.math.reciprocal(floats("x", 9)))
        ),
        declines(EXTREME, "ties", lambda: tf.argmin(tf.nn.relu(floats("x", 9)))),
    ]
