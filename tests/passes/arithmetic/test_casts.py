import itertools
from typing import ClassVar

import numpy as np
import tensorflow as tf

from graphwright.ir import dtypes
from graphwright.passes.arithmetic.casts import is_lossless
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    and_inner,
    edges,
    floats,
    given,
    ints,
    raw,
)


def through(x, dtype):
    return tf.cast(tf.cast(x, dtype), x.dtype)


def bitcasts(x, *types):
    for dtype in types:
        x = tf.bitcast(x, dtype)
    return x


def pixels():
    return given("x", [[0, 1, 255]], np.uint8)


def segment_sum(indices):
    return raw.SparseSegmentSum(
        data=floats("x", 4, 2), indices=tf.cast(indices, tf.int64), segment_ids=[0, 1]
    )


def embedded(dtype=np.int64, axis=0, reorder=lambda positions: positions):
    distinct, positions = tf.unique(given("ids", [3, 1, 3], dtype))
    rows = raw.GatherV2(params=floats("x", 4, 4), indices=distinct, axis=axis)
    return raw.SparseSegmentMean(data=rows, indices=reorder(positions), segment_ids=[0, 0, 1])


class TestCasts(RuleTests):
    fires: ClassVar = [
        Fires("cast_to_same_type", lambda: raw.Cast(x=edges(), DstT=tf.float32), "x"),
        Fires("cast_there_and_back", lambda: through(edges(), tf.float64), "x"),
        Fires("cast_there_and_back", lambda: through(ints(dtype=np.uint8), tf.float16), "x"),
        Fires("merge_bitcasts", lambda: bitcasts(edges(), tf.uint32, tf.int32), "Bitcast(x)"),
        Fires("merge_bitcasts", lambda: bitcasts(edges(), tf.int32, tf.float32), "x"),
        Fires(
            "move_before_widening",
            lambda: tf.transpose(tf.cast(pixels(), tf.float32)),
            "Cast(Transpose(x, [1, 0]))",
        ),
        Fires(
            "move_before_widening",
            lambda: tf.reverse(tf.cast(edges(dtype=np.float16), tf.float32), [0]),
            "Cast(ReverseV2(x, [0]))",
        ),
        Fires(
            "segment_indices_of_any_width",
            lambda: segment_sum(given("i", [3, 1], np.int32)),
            "SparseSegmentSum(x, i, [0, 1])",
        ),
        Fires("reduce_embeddings_in_place", embedded, "SparseSegmentMean(x, ids, [0, 0, 1])"),
    ]
    declines: ClassVar = [
        Declines("cast_to_same_type", "another sign", lambda: tf.cast(ints(), tf.uint32)),
        Declines("cast_there_and_back", "narrower", lambda: through(edges(), tf.float16)),
        Declines(
            "cast_there_and_back", "as wide", lambda: through(edges(dtype=np.float16), tf.bfloat16)
        ),
        Declines(
            "cast_there_and_back",
            "too few digits",
            lambda: through(given("x", 2**24 + 1, np.int32), tf.float32),
        ),
        Declines("cast_there_and_back", "truncates", lambda: through(floats("x", 3), tf.int64)),
        Declines("cast_there_and_back", "a truth value", lambda: through(ints(), tf.bool)),
        Declines(
            "merge_bitcasts",
            "an axis comes and goes",
            lambda: bitcasts(floats("x", 2), tf.int64, tf.int16),
        ),
        Declines(
            "move_before_widening", "narrows", lambda: tf.reverse(tf.cast(edges(), tf.float16), [0])
        ),
        Declines(
            "move_before_widening",
            "a second reader",
            lambda: and_inner(tf.cast(pixels(), tf.float32), tf.transpose),
        ),
        Declines(
            "segment_indices_of_any_width",
            "no kernel",
            lambda: segment_sum(given("i", [3, 1], np.uint8)),
        ),
        Declines("reduce_embeddings_in_place", "columns", lambda: embedded(axis=1)),
        Declines("reduce_embeddings_in_place", "no kernel", lambda: embedded(np.int16)),
        Declines(
            "reduce_embeddings_in_place",
            "other positions",
            lambda: embedded(reorder=lambda p: 1 - p),
        ),
    ]


def test_every_cast_called_lossless_comes_back_in_tensorflow():
    def extremes(dtype):
        if dtype.is_float:
            return tf.cast([np.nan, np.inf, -0.0, 1 / 3, 65504.0, 1e-7, 3e38], dtype.code)
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            return tf.constant(np.array([limits.min, limits.max - 1, limits.max], dtype.numpy))
        return tf.constant([True, False])

    pairs = [p for p in itertools.product(dtypes.BY_NAME.values(), repeat=2) if is_lossless(*p)]
    assert len(pairs) > 40
    for source, target in pairs:
        x = extremes(source)
        assert through(x, target.code).numpy().tobytes() == x.numpy().tobytes(), (source, target)
