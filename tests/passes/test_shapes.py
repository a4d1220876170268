from typing import ClassVar

import numpy as np
import tensorflow as tf

import graphwright
from tests.support.graphs import STRICT, Optimized
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    batch,
    edges,
    floats,
    given,
    raw,
)


def unbroadcast(gradient, operand, other):
    """What the gradient of `operand + other` does."""
    shape = tf.shape(operand)
    axes, _ = raw.BroadcastGradientArgs(s0=shape, s1=tf.shape(other))
    return tf.reshape(tf.reduce_sum(gradient, axes), shape)


def row_gradient(rows):
    x = batch("x", rows, 3)
    return unbroadcast(x, floats("y", 1, 3), x)


def own_gradient(rows):
    x = batch("x", rows, 3)
    return unbroadcast(x, x, floats("y", 3))


def split_columns(x):
    return tf.reshape(x, [tf.shape(x)[0], 2, 3])


def swap_sizes(x):
    return tf.reshape(x, [tf.shape(x)[1], tf.shape(x)[0]])


def count(x, **options):
    return raw.Prod(input=tf.shape(x), **{"axis": [0], **options})


def per_row(x):
    return tf.size(x) // tf.shape(x)[0]


def axes(*values, shape="static"):
    return given("axes", values, np.int32, shape)


class TestShapes(RuleTests):
    fires: ClassVar = [
        *(
            Fires("fix_broadcast_gradient_axes", lambda n=n: row_gradient(n), "Sum(x, [0])")
            for n in (2, 1, 0)
        ),
        *(
            Fires("fix_broadcast_gradient_axes", lambda n=n: own_gradient(n), "x")
            for n in (2, 1, 0)
        ),
        Fires(
            "reduce_all_axes",
            lambda: tf.reduce_sum(batch("x", 2, 3), axes(-1, 0)),
            "Sum(x, [0, 1])",
        ),
        Fires(
            "reduce_to_one_element",
            lambda: tf.reshape(tf.reduce_max(batch("x", 1, 3), axes(1)), []),
            "Max(x, [0, 1])",
        ),
        Fires(
            "reshape_to_constant", lambda: split_columns(batch("x", 2, 6)), "Reshape(x, [-1, 2, 3])"
        ),
        Fires(
            "reshape_to_constant", lambda: split_columns(batch("x", 0, 6)), "Reshape(x, [-1, 2, 3])"
        ),
        Fires("product_of_shape_is_size", lambda: count(edges(shape=None)), "Size(x)"),
        Fires("product_of_shape_is_size", lambda: count(floats("x", shape=None)), "Size(x)"),
        Fires("cancel_sizes", lambda: per_row(batch("x", 2, 6)), "6"),
    ]
    declines: ClassVar = [
        Declines(
            "fix_broadcast_gradient_axes",
            "a batch of 1 may be broadcast",
            lambda: unbroadcast(batch("g", 4, 3), batch("x", 1, 3), batch("y", 4, 3)),
        ),
        Declines("reduce_all_axes", "one of two", lambda: tf.reduce_sum(batch("x", 2, 3), axes(1))),
        Declines(
            "reduce_all_axes", "unknown count", lambda: tf.reduce_sum(edges(), axes(shape=[None]))
        ),
        Declines(
            "reduce_all_axes",
            "unknown rank",
            lambda: tf.reduce_sum(floats("x", 2, 3, shape=None), axes(0)),
        ),
        Declines(
            "reduce_to_one_element",
            "more are left",
            lambda: tf.reshape(tf.reduce_max(batch("x", 2, 3), axes(1)), [-1, 1]),
        ),
        Declines(
            "reshape_to_constant",
            "two unknown sizes",
            lambda: swap_sizes(floats("x", 0, 3, shape=[None, None])),
        ),
        Declines("reshape_to_constant", "-1 beside 0", lambda: swap_sizes(batch("x", 2, 0))),
        Declines(
            "product_of_shape_is_size",
            "keeps its axis",
            lambda: count(batch("x", 2, 3), keep_dims=True),
        ),
        Declines(
            "product_of_shape_is_size",
            "no axis",
            lambda: count(batch("x", 2, 3), axis=tf.zeros([0], tf.int32)),
        ),
        Declines(
            "cancel_sizes",
            "two batches",
            lambda: tf.size(batch("x", 4, 6)) // tf.size(batch("y", 2)),
        ),
        Declines(
            "cancel_sizes", "a size is left", lambda: per_row(floats("x", 2, 3, shape=[None, None]))
        ),
    ]


def test_shapes_that_contradict_each_other_are_left_alone():
    with tf.Graph().as_default() as graph:
        x = batch("x", 2, 3)
        unbroadcast(x, x, floats("y", 4))
    result = graphwright.optimize(
        graph.as_graph_def(), STRICT, fetches=["Reshape"], trust_shapes=True
    )
    assert Optimized(result).ops["BroadcastGradientArgs"] == 1
