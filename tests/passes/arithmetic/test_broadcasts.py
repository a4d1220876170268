from typing import ClassVar

import tensorflow as tf

from graphwright.rewrite import ROUNDING
from tests.support.graphs import noise
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    activation,
    and_inner,
    floats,
    looked_up,
    raw,
)


def spread(name="y"):
    return tf.broadcast_to(floats(name, 3, 1), [3, 4])


def total(shape):
    return tf.reshape(tf.reduce_sum(floats("x", 2, 3, 4), [0], keepdims=True), shape)


def unsized(name):
    return floats(name, 3, shape=[None])


def select_zeros(name):
    return raw.SelectV2(
        condition=unsized("y") > 0, t=unsized("x"), e=raw.ZerosLike(x=unsized(name))
    )


def select_own_zeros():
    x = unsized("x")
    return raw.SelectV2(condition=unsized("y") > 0, t=x, e=raw.ZerosLike(x=x))


class TestBroadcasts(RuleTests):
    fires: ClassVar = [
        Fires("scale_before_broadcast", lambda: spread() * 3.0, "BroadcastTo(Mul(y, 3.0), [3, 4])"),
        Fires(
            "scale_before_broadcast",
            lambda: spread() / floats("x"),
            "BroadcastTo(RealDiv(y, x), [3, 4])",
        ),
        Fires("broadcast_implicitly", lambda: floats("x", 3, 4) / spread(), "RealDiv(x, y)"),
        Fires(
            "add_compact_terms",
            lambda: tf.add_n([spread(), activation(3, 4), spread("z")]),
            f"AddV2({looked_up(4)}, AddN(y, z))",
            ROUNDING,
        ),
        Fires(
            "negate_after_sum",
            lambda: tf.reduce_sum(-floats("x", 3, 4), 1),
            "Neg(Sum(x, 1))",
            ROUNDING,
        ),
        Fires("select_one_zero", select_own_zeros, "SelectV2(Greater(y, 0.0), x, 0.0)"),
        Fires("reduce_to_shape", lambda: total([3, 4]), "Sum(x, [0])"),
    ]
    declines: ClassVar = [
        Declines("scale_before_broadcast", "a vector", lambda: spread() * noise(0, 4)),
        Declines(
            "broadcast_implicitly", "the result would shrink", lambda: floats("x", 3, 1) * spread()
        ),
        Declines("add_compact_terms", "feeds", lambda: tf.add_n([spread(), floats("x", 3, 4)])),
        Declines("add_compact_terms", "no full term", lambda: tf.add_n([spread(), spread("z")])),
        Declines(
            "negate_after_sum", "a second reader", lambda: and_inner(-floats("x", 3), tf.reduce_sum)
        ),
        Declines("select_one_zero", "zeros of another shape", lambda: select_zeros("z")),
        Declines("reduce_to_shape", "another shape", lambda: total([4, 3])),
    ]
