from typing import ClassVar

import pytest
import tensorflow as tf

from graphwright.rewrite import ROUNDING
from tests.support.graphs import check, noise
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    and_inner,
    edges,
    elsewhere,
    floats,
)


def joined(first, second):
    return tf.concat([first(edges()), second(edges("y"))], 0)


def leaky(alpha):
    return lambda x: tf.nn.leaky_relu(x, alpha)


def on_halves(first, second, sizes=2):
    left, right = tf.split(floats("x", 4), sizes)
    return first(left), second(right)


def biased_relu(x):
    return tf.nn.relu(tf.nn.bias_add(x[None], noise(1, 11)))


CONCAT = "function_after_concat"


class TestParts(RuleTests):
    fires: ClassVar = [
        Fires(
            CONCAT,
            lambda: joined(lambda x: tf.tanh(-x), lambda y: tf.tanh(abs(y))),
            "Tanh(ConcatV2(Neg(x), Abs(y), 0))",
            ROUNDING,
        ),
        Fires(CONCAT, lambda: joined(tf.tanh, tf.tanh), "Tanh(ConcatV2(x, y, 0))", ROUNDING),
    ]
    declines: ClassVar = [
        Declines(CONCAT, "different functions", lambda: joined(tf.tanh, tf.sigmoid)),
        Declines(CONCAT, "different slopes", lambda: joined(leaky(0.1), leaky(0.7))),
        Declines(CONCAT, "not element-wise", lambda: joined(tf.nn.softmax, tf.nn.softmax)),
        Declines(CONCAT, "another type", lambda: joined(tf.math.is_nan, tf.math.is_nan)),
        Declines(CONCAT, "one part repeated", lambda: tf.concat([tf.tanh(edges())] * 3, 0)),
        Declines(
            CONCAT,
            "another device",
            lambda: joined(tf.tanh, lambda y: elsewhere(lambda: tf.tanh(y))),
        ),
        Declines(
            CONCAT,
            "a second reader",
            lambda: and_inner(tf.tanh(edges()), lambda x: tf.concat([x, tf.tanh(edges("y"))], 0)),
        ),
    ]


@pytest.mark.parametrize(("target", "count"), [("portable", 1), ("cpu", 0)])
def test_an_activation_stays_where_the_target_fuses_it(target, count):
    after = check(lambda: joined(biased_relu, biased_relu), bits=False, target=target)
    assert after.rules[CONCAT] == count


@pytest.mark.parametrize(
    ("sizes", "split"), [(2, "Split(0, Exp(Tanh(x)))"), ([4, 0], "SplitV(Exp(Tanh(x)), [4, 0], 0)")]
)
@pytest.mark.fires("function_before_split")
def test_functions_move_before_a_split(sizes, split):
    def build():
        return on_halves(*[lambda x: tf.exp(tf.tanh(x))] * 2, sizes)

    assert check(build, bits=False).outputs == [split, f"{split}:1"]
    assert "function_before_split" not in check(build, exact=True).rules


@pytest.mark.parametrize(
    "second",
    [tf.sigmoid, lambda x: (), lambda x: (tf.tanh(x), x), lambda x: elsewhere(lambda: tf.tanh(x))],
    ids=["different functions", "an unread part", "a second reader", "another device"],
)
@pytest.mark.declines("function_before_split")
def test_functions_stay_after_a_split(second):
    assert "function_before_split" not in check(lambda: on_halves(tf.tanh, second)).rules


def test_a_fetched_function_stays_after_a_split():
    after = check(lambda: on_halves(tf.tanh, tf.tanh), fetches=["Tanh:0"])
    assert after.ops["Tanh"] == 2
