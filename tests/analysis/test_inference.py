"""Shapes that are known get folded; shapes that only seem known must not be."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, noise, switch_merge, v1

raw = tf.raw_ops


def test_sizes_are_followed_through_shape_arithmetic_with_an_open_batch():
    def build():
        x = feed("x", noise(0, 3, 5, 8), shape=[None, 5, 8])
        return tf.tensordot(x, feed("w", noise(1, 8, 2)), 1)

    assert check(build).outputs == ["Reshape(MatMul(Reshape(x, [-1, 8]), w), [-1, 5, 2])"]


@pytest.mark.parametrize("grows", [False, True])
def test_a_while_loop_gives_a_shape_only_if_every_iteration_keeps_it(grows):
    def build():
        rounds = feed("rounds", 2, np.int32)
        _, rows = tf.while_loop(
            lambda i, _: i < rounds,
            lambda i, x: (i + 1, tf.concat([x, x], 0) if grows else x * 2),
            (0, feed("x", noise(0, 1, 3))),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, 3])),
        )
        return raw.Shape(input=rows)

    assert check(build).ops["Shape"] == grows


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_cond_gives_a_shape_only_if_both_branches_agree(repeats):
    def build():
        x, flag = feed("x", noise(0, 2)), feed("flag", True, bool)
        chosen = tf.cond(flag, lambda: tf.tile(x, [repeats]), lambda: -x)
        with switch_merge():
            merged = v1.cond(flag, lambda: tf.tile(x, [repeats]), lambda: -x)
        return raw.Shape(input=chosen), raw.Shape(input=merged)

    assert check(build).ops["Shape"] == (0 if repeats == 1 else 2)


@pytest.mark.parametrize("through", ["assignment", "function", "reference", "nothing"])
def test_a_variable_has_its_declared_shape_only_if_nothing_resizes_it(through):
    def build():
        longer = feed("longer", [1.0, 2.0, 3.0], shape=[None])
        if through == "reference":
            variable = raw.VariableV2(shape=[2], dtype=tf.float32)
            with tf.control_dependencies([v1.assign(variable, longer, validate_shape=False)]):
                return raw.Shape(input=tf.identity(variable))
        handle = raw.VarHandleOp(dtype=tf.float32, shape=[2], shared_name="v")

        def assign(handle, value):
            raw.AssignVariableOp(resource=handle, value=value)
            return value

        if through == "function":
            done = tf.function(assign, autograph=False)(handle, longer)
        else:
            value = longer if through == "assignment" else [1.0, 2.0]
            done = raw.AssignVariableOp(resource=handle, value=value)
        with tf.control_dependencies([done]):
            return raw.Shape(input=raw.ReadVariableOp(resource=handle, dtype=tf.float32))

    assert check(build).ops["Shape"] == (through != "nothing")


def test_a_function_body_is_optimized_for_the_shapes_of_all_its_calls():
    def build():
        @tf.function(
            input_signature=[tf.TensorSpec([None, None])],
            experimental_attributes={"_noinline": True},
            autograph=False,
        )
        def sizes(x):
            return tf.tile(x, [tf.shape(x)[0], tf.shape(x)[1] * 2])

        return sizes(feed("a", noise(0, 2, 3))), sizes(feed("b", noise(1, 4, 3)))

    after = check(build)
    assert (after.function_ops["StridedSlice"], after.function_ops["Mul"]) == (1, 0)
