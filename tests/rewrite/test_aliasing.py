"""An op that overwrites a buffer can tell a copy from the original, so copies have to stay."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, noise, switch_merge, v1

raw = tf.raw_ops


def function(body, inlined):
    return tf.function(body, autograph=False, experimental_attributes={"_noinline": not inlined})


def bump(rows):
    return raw.InplaceAdd(x=rows, i=[0], v=[[1.0, 1.0]])


def reference_variable():
    variable = raw.VariableV2(shape=[2], dtype=tf.float32)
    v1.assign(variable, [1.0, 2.0], name="init")
    return variable


@pytest.mark.parametrize("inlined", [False, True])
def test_a_function_result_that_the_caller_overwrites_is_not_folded(inlined):
    def build():
        zeros = function(lambda x: raw.ZerosLike(x=x), inlined)
        return -bump(zeros(feed("x", noise(0, 2, 2))))

    check(build)


@pytest.mark.parametrize("inlined", [False, True])
def test_a_buffer_that_a_function_makes_and_overwrites_is_not_folded(inlined):
    def build():
        return -function(lambda x: bump(raw.ZerosLike(x=x)), inlined)(feed("x", noise(0, 2, 2)))

    check(build)


def test_a_buffer_that_the_next_iteration_overwrites_is_not_folded():
    def build():
        rounds, x = feed("rounds", 3, np.int32), feed("x", noise(0, 2, 2))

        def step(i, rows, total):
            return i + 1, raw.ZerosLike(x=total), total + bump(rows)

        return tf.while_loop(lambda i, *_: i < rounds, step, (0, -x, x))[2]

    check(build)


@pytest.mark.parametrize("inlined", [False, True])
def test_a_function_still_copies_a_reference_variable(inlined):
    def build():
        variable = reference_variable()
        copy = function(lambda x: x * 1.0, inlined)(tf.identity(variable))
        with tf.control_dependencies([v1.assign_add(variable, tf.exp(copy))]):
            return -copy

    check(build, init=["init"])


def test_a_loop_still_copies_a_reference_variable_that_comes_round_the_back_edge():
    def build():
        variable, rounds = reference_variable(), feed("rounds", 2, np.int32)
        alias, x = tf.identity(variable), feed("x", noise(0, 2))
        with switch_merge():
            *_, copy = v1.while_loop(
                lambda i, *_: i < rounds,
                lambda i, carried, _: (i + 1, tf.identity(alias), tf.negative(-carried)),
                (0, x, x),
            )
        with tf.control_dependencies([v1.assign_add(variable, tf.exp(copy))]):
            return -copy

    check(build, init=["init"])
