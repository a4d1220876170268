"""A rule that stops reading a value must keep that value's deadness, frame and order."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, switch_merge, v1
from tests.support.structure import INIT, flag, variable

ones = np.ones((2, 2), np.int32)

# Each takes a guarded matrix and a free one, and names an op that the rules remove.
CASES = {
    "shape": (lambda g, free: tf.raw_ops.Shape(input=g) + free, "Shape"),
    "size alone": (lambda g, _: tf.fill([2, 2], tf.raw_ops.Size(input=g)), "Size"),
    "zeros like": (lambda g, free: tf.raw_ops.ZerosLike(x=g) + free, "ZerosLike"),
    "times zero": (lambda g, _: g * 0, "Mul"),
    "times one": (lambda g, _: g * 1, "Mul"),
    "reshape": (lambda g, free: tf.reshape(free, tf.raw_ops.Shape(input=g)), "Reshape"),
    "select": (lambda g, free: tf.raw_ops.SelectV2(condition=True, t=free, e=g), "SelectV2"),
    "involution": (lambda g, _: tf.negative(tf.negative(g)), "Neg"),
    "transposes": (lambda g, _: tf.transpose(tf.transpose(g)), "Transpose"),
    "stack": (lambda g, free: tf.stack([g, free])[1], "Pack"),
}
cases = pytest.mark.parametrize(("compute", "gone"), CASES.values(), ids=CASES)


def matrices():
    return feed("a", ones * 3, np.int32), feed("b", [[1, 2], [3, 4]], np.int32)


@cases
@pytest.mark.parametrize("taken", [True, False])
def test_in_a_branch(compute, gone, taken):
    def build():
        a, b = matrices()
        no, yes = tf.raw_ops.Switch(data=a, pred=flag(taken))
        late = tf.raw_ops.Merge(inputs=[compute(yes, b), tf.abs(tf.sign(no))])
        return late.output, late.value_index

    assert not check(build).ops[gone]


@cases
def test_in_a_frame(compute, gone):
    def build():
        a, b = matrices()

        def body(i, y):
            return i + 1, y - compute(a, b)

        with switch_merge():
            return v1.while_loop(lambda i, _: i < 3, body, [0, b])

    assert not check(build).ops[gone]


@cases
def test_after_an_effect(compute, gone):
    def build():
        v, (a, b) = variable(), matrices()
        with tf.control_dependencies([v.assign_add(1.0)]):
            guarded = tf.abs(a)
        computed = compute(guarded, b)
        with tf.control_dependencies([computed]):
            return computed, v.read_value()

    assert not check(build, init=INIT).ops[gone]
