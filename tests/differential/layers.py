"""Convolutions, matrix products and embeddings, with the scales and shifts that follow them."""

import numpy as np
import tensorflow as tf

from tests.differential.sketch import KINKED, WIDE_FLOATS, Term, motif, v1


def source(g, x, rank):
    """x, if a layer can take it, or else a new input."""
    if x.rank == rank and all(type(d) is int and d for d in x.dims[1:]):
        return x
    return g.input(x.dtype, (g.pick("n", 2), *(g.pick(1, 2, 3, 4) for _ in range(rank - 1))))


def positive(g, x, shape):
    return tf.constant(g.numbers.uniform(0.6, 1.4, shape), x.dtype)


def _scale_or_shift(g, x):
    y, channels = g.inner(x.tensor), x.dims[-1:]
    shape = g.pick(channels, channels, (), g.broadcastable(x.dims, static=True))
    if x.rank == 4 and x.dtype == tf.float32 and g.scope.roughest >= KINKED and g.chance(0.3):
        gain, offset, mean = (g.constant(x.dtype, channels) for _ in range(3))
        variance = positive(g, x, channels)
        return v1.nn.fused_batch_norm(y, gain, offset, mean, variance, is_training=False)[0]
    return g.pick(
        lambda: tf.nn.bias_add(y, g.constant(x.dtype, channels)),
        lambda: y / positive(g, x, shape),
        lambda: g.either_way(tf.multiply, y, g.constant(x.dtype, shape)),
        lambda: g.either_way(g.pick(tf.add, tf.subtract), y, g.constant(x.dtype, shape)),
    )()


def normalized(g, x):
    for _ in range(g.pick(0, 1, 2, 3, 4)):
        x = x.holding(_scale_or_shift(g, x))
    return x


def weights_for(g, x, shape):
    weights = g.constant(x.dtype, shape)
    return g.inner(weights) if g.chance(0.85) else g.input(x.dtype, shape).tensor


@motif(WIDE_FLOATS, weight=2)
def convolution(g, x):
    x = source(g, x, 4)
    y = g.inner(x.tensor * g.constant(x.dtype, ())) if g.chance(0.3) else x.tensor
    depth, width = x.dims[-1], g.pick(1, 2, 3)
    weights = weights_for(g, x, (g.pick(1, 2, 3), g.pick(1, 2, 3), depth, width))
    if depth <= 3 and g.chance(0.4):
        y, width = v1.nn.depthwise_conv2d_native(y, weights, [1] * 4, "SAME"), depth * width
    else:
        y = tf.nn.conv2d(y, weights, 1, "SAME")
    return normalized(g, Term(y, (*x.dims[:-1], width)))


@motif(WIDE_FLOATS, weight=2)
def dense(g, x):
    x = source(g, x, 2)
    width, flip_a, flip_b = g.pick(1, 2, 4, 6), g.chance(0.3), g.chance(0.4)
    weights = weights_for(g, x, (width, x.dims[1]) if flip_b else (x.dims[1], width))
    y = tf.transpose(x.tensor, [1, 0]) if flip_a else x.tensor
    y = tf.raw_ops.MatMul(a=y, b=weights, transpose_a=flip_a, transpose_b=flip_b)
    return normalized(g, Term(y, (x.dims[0], width)))


@motif((*WIDE_FLOATS, tf.int32, tf.complex64), when=lambda g, x: x.rank >= 2)
def gram_matrix(g, x):
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    flipped = g.inner(tf.transpose(g.twin(x), order))
    if g.chance(0.5):
        y = tf.raw_ops.BatchMatMulV2(x=x.tensor, y=flipped)
        return Term(y, (*x.dims[:-1], x.dims[-2]))
    y = tf.raw_ops.BatchMatMulV2(x=flipped, y=g.twin(x), adj_x=True, adj_y=True)
    return Term(y, (*x.dims[:-1], x.dims[-2]))


@motif(WIDE_FLOATS, when=lambda g, x: x.rank >= 2 and type(x.dims[-1]) is int and x.dims[-1])
def normalization(g, x):
    return normalized(g, x)


@motif(WIDE_FLOATS, KINKED, weight=0.5)
def embedding(g, x):
    table = g.constant(x.dtype, (5, 2))
    ids = g.placeholder(tf.int32, [4], lambda _: g.numbers.integers(0, 5, 4, np.int32))
    if g.chance(0.5):
        distinct, ids = tf.unique(ids)
        table = g.inner(tf.gather(table, distinct))
    else:
        ids = tf.cast(ids, tf.int64)
    reduce = g.pick(tf.sparse.segment_sum, tf.sparse.segment_mean)
    return Term(reduce(table, ids, [0, 0, 1, 2]), (3, 2))
