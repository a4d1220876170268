from typing import ClassVar

import numpy as np
import tensorflow as tf

from graphwright.rewrite import ROUNDING, UNSAFE
from tests.support.graphs import check
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    activation,
    and_inner,
    batch,
    edges,
    floats,
    given,
    ints,
    looked_up,
)


def nested(x, y, z):
    return tf.add_n([tf.add_n([x, y]), z])


def three(make):
    return [make(name) for name in "xyz"]


def vector(name):
    return floats(name, 3)


def integer(name):
    return given(name, 3, np.int32)


def distributed(a, x, y):
    return a * x + y * a


class TestSums(RuleTests):
    fires: ClassVar = [
        Fires(
            "flatten_sums",
            lambda: nested(activation(2, 3), floats("y", 2, 3), floats("z", 2, 3)),
            f"AddN({looked_up(3)}, y, z)",
            ROUNDING,
        ),
        Fires("flatten_sums", lambda: nested(*three(ints)), "AddN(x, y, z)"),
        Fires("repeated_addend", lambda: tf.add_n([edges()] * 3), "Mul(x, 3.0)", ROUNDING),
        Fires("repeated_addend", lambda: tf.add_n([ints()] * 4), "Mul(x, 4)"),
        Fires("additions_to_sum", lambda: ints() + ints("y") + ints("z"), "AddN(x, y, z)"),
        Fires(
            "additions_to_sum",
            lambda: vector("x") + (vector("y") + vector("z")),
            "AddN(x, y, z)",
            UNSAFE,
        ),
        Fires("common_factor", lambda: distributed(*three(ints)), "Mul(x, AddV2(y, z))"),
        Fires("common_factor", lambda: distributed(*three(vector)), "Mul(x, AddV2(y, z))", UNSAFE),
        Fires("scalars_first", lambda: integer("y") * ints() * integer("z"), "Mul(x, Mul(y, z))"),
        Fires(
            "scalars_first",
            lambda: vector("x") + floats("y") + floats("z"),
            "AddV2(x, AddV2(y, z))",
            UNSAFE,
        ),
    ]
    declines: ClassVar = [
        Declines("flatten_sums", "feeds may cancel exactly", lambda: nested(*three(vector))),
        Declines(
            "flatten_sums",
            "an epsilon",
            lambda: nested(activation(1, 2), floats("y", 1, 2), [[1e-10] * 2]),
        ),
        Declines(
            "flatten_sums",
            "a second reader",
            lambda: and_inner(tf.add_n(three(ints)), lambda x: tf.add_n([x, ints("w")])),
        ),
        Declines("repeated_addend", "one differs", lambda: tf.add_n([*[edges()] * 3, edges("y")])),
        Declines("repeated_addend", "half", lambda: tf.add_n([edges(dtype=np.float16)] * 3)),
        Declines("additions_to_sum", "broadcasts", lambda: ints() + ints("y") + integer("z")),
        Declines(
            "additions_to_sum",
            "a batch of 1",
            lambda: batch("x", 1) + batch("y", 3) + batch("z", 3),
            UNSAFE,
        ),
        Declines(
            "additions_to_sum", "a rare type", lambda: sum(three(lambda name: ints(name, np.uint8)))
        ),
        Declines(
            "common_factor", "none in common", lambda: ints() * ints("y") + ints("z") * ints("w")
        ),
        Declines("common_factor", "infinity minus infinity", lambda: distributed(*three(edges))),
        Declines("scalars_first", "different ops", lambda: (ints() + integer("y")) * integer("z")),
        Declines(
            "scalars_first", "all scalars", lambda: integer("x") * integer("y") * integer("z")
        ),
    ]


def test_a_chain_of_additions_is_flattened_in_one_step():
    after = check(lambda: sum((ints(f"x{i}") for i in range(100)), ints("y")))
    assert (after.ops["AddN"], after.ops["AddV2"], after.rules["additions_to_sum"]) == (1, 0, 1)
