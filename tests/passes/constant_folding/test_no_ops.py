from typing import ClassVar

import numpy as np
import tensorflow as tf

from tests.support.graphs import check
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


def select(condition, x, y):
    return raw.SelectV2(condition=condition, t=x, e=y)


def reshape_like_itself(x):
    return raw.Reshape(tensor=x, shape=tf.shape(x))


def negative_zeros(*dims):
    return given("x", np.full(dims, -0.0))


class TestNoOps(RuleTests):
    fires: ClassVar = [
        Fires("same_shape", lambda: reshape_like_itself(batch("x", 2, 3)), "x"),
        Fires("same_shape", lambda: tf.reshape(batch("x", 0, 3), [-1, 3]), "x"),
        Fires("same_shape", lambda: tf.squeeze(floats("x", 2, 3)), "x"),
        Fires("same_shape", lambda: tf.broadcast_to(floats("x", 2, 3), [2, 3]), "x"),
        Fires("same_shape", lambda: tf.slice(batch("x", 1, 3), [0, 0], [-1, 3]), "x"),
        Fires("tile_once", lambda: tf.tile(floats("x", 2, 3, shape=None), [1, 1]), "x"),
        Fires("pad_by_nothing", lambda: tf.pad(edges(), [[0, 0]]), "x"),
        Fires("pad_by_nothing", lambda: tf.pad(edges(), [[0, 0]], "REFLECT"), "x"),
        Fires("pad_by_nothing", lambda: tf.pad(edges(), [[0, 0]], constant_values=2.0), "x"),
        Fires("whole_slice", lambda: batch("x", 2, 3)[:, 0:9], "x"),
        Fires("whole_slice", lambda: floats("x", 2, 1)[..., ::-1], "x"),
        Fires("transpose_in_place", lambda: tf.transpose(floats("x", 1, 3, 1), [2, 1, 0]), "x"),
        Fires("transpose_in_place", lambda: tf.transpose(floats("x", 2, shape=None), [0]), "x"),
        Fires("reverse_single_elements", lambda: tf.reverse(batch("x", 2, 1), [-1]), "x"),
        Fires("split_one_way", lambda: tf.split(edges(), 1), "x"),
        Fires("split_into_one_size", lambda: tf.split(edges(), [11]), "x"),
        Fires("sum_of_one", lambda: raw.AddN(inputs=[edges()]), "x"),
        Fires("pack_one", lambda: raw.Pack(values=[edges()], axis=-1), "ExpandDims(x, -1)"),
        Fires("pack_one", lambda: raw.Pack(values=[given("x", 1, np.uint16)]), "ExpandDims(x, 0)"),
        Fires(
            "reduce_single_elements",
            lambda: tf.reduce_sum(negative_zeros(2, 1), 1),
            "Reshape(x, [2])",
        ),
        Fires(
            "reduce_single_elements",
            lambda: tf.reduce_mean(batch("x", 0, 1, 3), 1),
            "Reshape(x, [-1, 3])",
        ),
        Fires(
            "reduce_single_elements",
            lambda: tf.reduce_max(given("x", [[np.nan, -np.inf]]), 0, keepdims=True),
            "x",
        ),
        Fires("reduce_single_elements", lambda: tf.reduce_prod(edges(shape=None), []), "x"),
        Fires(
            "reduce_single_elements",
            lambda: tf.reduce_any(given("x", [True], bool)),
            "Reshape(x, [])",
        ),
        Fires("select_by_constant", lambda: select(True, edges(), edges("y")), "x"),
        Fires(
            "select_by_constant",
            lambda: raw.Select(condition=[False] * 2, x=batch("x", 2, 3), y=batch("y", 2, 3)),
            "y",
        ),
    ]
    declines: ClassVar = [
        Declines("same_shape", "axes swapped", lambda: tf.reshape(floats("x", 2, 3), [3, 2])),
        Declines("same_shape", "both empty", lambda: tf.reshape(floats("x", 0, 3), [0, 2])),
        Declines("same_shape", "a batch of 1 goes", lambda: tf.squeeze(batch("x", 1, 3))),
        Declines("same_shape", "a batch of 1 grows", lambda: tf.broadcast_to(batch("x", 1), [4])),
        Declines("same_shape", "rows go", lambda: tf.slice(batch("x", 3), [1], [-1])),
        Declines("same_shape", "unknown rank", lambda: tf.reshape(floats("x", shape=None), [-1])),
        Declines("tile_once", "twice", lambda: tf.tile(floats("x", 2, 3), [1, 2])),
        Declines("tile_once", "not at all", lambda: tf.tile(edges(), [0])),
        Declines("pad_by_nothing", "one side", lambda: tf.pad(edges(), [[0, 1]])),
        Declines("whole_slice", "reversed", lambda: edges()[::-1]),
        Declines("whole_slice", "a larger batch", lambda: batch("x", 5)[:3]),
        Declines("whole_slice", "a new axis", lambda: edges()[None]),
        Declines("whole_slice", "an axis goes", lambda: floats("x", 1, 3)[0]),
        Declines("transpose_in_place", "square", lambda: tf.transpose(floats("x", 2, 2))),
        Declines("transpose_in_place", "a row", lambda: tf.transpose(floats("x", 1, 2))),
        Declines("transpose_in_place", "a batch", lambda: tf.transpose(batch("x", 2, 1))),
        Declines("reverse_single_elements", "a batch", lambda: tf.reverse(batch("x", 2, 1), [0])),
        Declines("split_one_way", "two ways", lambda: tf.split(floats("x", 4), 2)),
        Declines("split_into_one_size", "an empty part", lambda: tf.split(edges(), [-1, 0])),
        Declines("sum_of_one", "two", lambda: tf.add_n([edges(), edges("y")])),
        Declines("pack_one", "two", lambda: tf.stack([edges(), edges("y")])),
        Declines("reduce_single_elements", "empty", lambda: tf.reduce_sum(floats("x", 0, 2), 0)),
        Declines("reduce_single_elements", "a batch", lambda: tf.reduce_sum(batch("x", 1, 2), 0)),
        Declines(
            "reduce_single_elements",
            "two unknown sizes",
            lambda: tf.reduce_sum(floats("x", 2, 3, 1, shape=(None, None, 1)), 2),
        ),
        Declines(
            "reduce_single_elements",
            "-1 beside 0",
            lambda: tf.reduce_sum(batch("x", 2, 0, 1), 2),
        ),
        Declines(
            "reduce_single_elements",
            "a norm drops the sign",
            lambda: raw.EuclideanNorm(input=given("x", [-2.0]), axis=0),
        ),
        Declines(
            "select_by_constant",
            "mixed",
            lambda: select([True, False], floats("x", 2), floats("y", 2)),
        ),
        Declines(
            "select_by_constant",
            "the other operand broadcasts",
            lambda: select(True, batch("x", 1), batch("y", 3)),
        ),
        Declines(
            "select_by_constant",
            "the condition broadcasts",
            lambda: select([[True]], edges(), edges("y")),
        ),
    ]


def test_declared_shapes_are_not_trusted_unasked():
    def build():
        return tf.reshape(floats("x", 2, 3), [2, 3])

    assert check(build, trust_shapes=False).outputs == ["Reshape(x, [2, 3])"]
