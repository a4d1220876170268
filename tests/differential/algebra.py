"""Elementwise motifs: the patterns of the algebraic rules, and their near misses."""

import numpy as np
import tensorflow as tf

from tests.differential.sketch import (
    ALL,
    FLOATS,
    INTS,
    JUMPY,
    KINKED,
    NUMBERS,
    REALS,
    SIGNED,
    WIDE_FLOATS,
    WIDE_INTS,
    Term,
    motif,
    v1,
)

_COMPARISONS = (tf.less, tf.less_equal, tf.greater, tf.greater_equal, tf.equal, tf.not_equal)


def _add(g):
    return g.pick(tf.add, tf.add, lambda x, y: tf.raw_ops.Add(x=x, y=y))


@motif(NUMBERS, weight=2)
def binary(g, x):
    return g.either_way(g.pick(_add(g), tf.subtract, tf.multiply), x.tensor, g.operand(x))


@motif(SIGNED, KINKED)
def extremum(g, x):
    return g.either_way(g.pick(tf.maximum, tf.minimum), x.tensor, g.operand(x))


@motif(NUMBERS, weight=3)
def neutral_element(g, x):
    op = g.pick(_add(g), tf.subtract, tf.multiply)
    return g.either_way(op, x.tensor, g.literal(x, 0.0, -0.0, 1, 1, -1))


@motif(NUMBERS, when=lambda g, x: x.rank < 4)
def broadcasting_neutral_element(g, x):
    dims = (g.pick(1, 2), *(3 if d == 1 else d for d in x.dims))[g.pick(0, 1) :]
    shape = [1 if type(d) is str else d for d in dims]
    op, value = g.pick((tf.multiply, 1), (tf.multiply, 1), (tf.multiply, 0), (tf.add, 0))
    return Term(g.either_way(op, x.tensor, tf.constant(value, x.dtype, shape)), dims)


@motif(NUMBERS)
def filled_like(g, x):
    fill = g.pick(tf.raw_ops.ZerosLike, tf.raw_ops.OnesLike)(x=x.tensor)
    return g.either_way(g.pick(tf.add, tf.multiply, tf.subtract), g.operand(x), fill)


@motif(FLOATS)
def division(g, x):
    extreme = (0.0, -0.0, np.inf, 2.0**-14, 2.0**15) if g.exact else ()
    return x.tensor / g.literal(x, 1, 2, -4, 0.5, 3, *extreme)


@motif(WIDE_INTS)
def integer_division(g, x):
    op = g.pick(tf.raw_ops.Div, tf.raw_ops.FloorDiv, tf.raw_ops.FloorMod, tf.raw_ops.TruncateDiv)
    return op(x=x.tensor, y=g.literal(x, 1, 2, -2, 3))


@motif(NUMBERS, weight=2)
def two_constants(g, x):
    y = x.tensor
    first = g.pick(tf.add, tf.multiply)
    for op in (first, g.pick(first, first, tf.add, tf.subtract)):
        y = g.either_way(op, g.inner(y), g.constant(x.dtype, g.broadcastable(x.dims, True)))
    return y


@motif(SIGNED, weight=2)
def sums(g, x):
    def terms():
        return [x.tensor, *(g.pick(x.tensor, g.twin(x)) for _ in range(g.pick(0, 1, 2, 3)))]

    total = g.inner(tf.raw_ops.AddN(inputs=terms()))
    if g.chance(0.3):
        return total + g.operand(x) + g.operand(x)
    return tf.raw_ops.AddN(inputs=[total, *terms()[1:]])


@motif(NUMBERS)
def common_factor(g, x):
    factor = g.operand(x)
    left, right = (g.either_way(tf.multiply, factor, y) for y in (x.tensor, g.operand(x)))
    return g.inner(left) + right


@motif((*SIGNED, tf.int8, tf.complex64))
def negation(g, x):
    op = g.pick(tf.add, tf.subtract, lambda a, b: -a * -b)
    return g.either_way(op, g.operand(x), g.inner(-x.tensor))


@motif((*SIGNED, tf.complex64))
def squares(g, x):
    y = g.inner(x.tensor - g.operand(x))
    return g.pick(tf.square, lambda y: y * y)(y)


@motif(SIGNED, KINKED, weight=2)
def unary_pair(g, x):
    ops = [tf.negative, tf.abs, tf.nn.relu, tf.nn.relu6, tf.identity, tf.stop_gradient]
    ops += [lambda y: tf.raw_ops.Snapshot(input=y)]
    if g.exact and x.dtype.is_floating:
        ops += [tf.sign, tf.floor, tf.math.ceil, tf.round, tf.math.reciprocal]
    first = g.pick(*ops)
    return g.pick(first, first, g.pick(*ops))(g.inner(first(x.tensor)))


@motif(FLOATS)
def transcendental(g, x):
    steep = (tf.sqrt, tf.math.rsqrt, tf.math.log) if g.exact else ()
    return g.pick(tf.tanh, tf.sigmoid, tf.exp, tf.cos, tf.nn.softplus, *steep)(x.tensor)


@motif(WIDE_FLOATS, weight=2)
def real_identities(g, x):
    y = x.tensor if g.exact else tf.square(x.tensor) + 0.5
    return g.pick(
        lambda: tf.pow(y, g.literal(x, 0, 1, 2, 3, -1)),
        lambda: tf.pow(y, g.literal(x, 2, 0.5, -0.5)),
        lambda: g.operand(x) / g.inner(tf.sqrt(y)),
        lambda: tf.math.log(y + g.literal(x, 1)),
        lambda: g.inner(tf.exp(x.tensor)) - g.literal(x, 1),
        lambda: tf.math.log(tf.nn.softmax(y)) if x.rank else y,
    )()


@motif(REALS, JUMPY, weight=2)
def comparison(g, x):
    test = g.either_way(g.pick(*_COMPARISONS), x.tensor, g.operand(x))
    test = tf.logical_not(g.inner(test)) if g.chance(0.7) else test
    return test if g.chance(0.4) else tf.where(test, x.tensor, g.operand(x))


@motif((tf.bool,), weight=5)
def logic(g, x):
    if g.chance(0.3):
        return tf.logical_not(g.inner(tf.logical_not(x.tensor)))
    other = g.literal(x, True, False) if g.chance(0.6) else g.operand(x)
    return g.either_way(g.pick(tf.logical_and, tf.logical_or), x.tensor, other)


@motif(INTS)
def bitwise(g, x):
    y = g.inner(tf.bitwise.invert(x.tensor))
    return tf.bitwise.invert(y) if g.chance(0.5) else tf.bitwise.bitwise_xor(y, g.operand(x))


@motif()
def selection(g, x):
    mask = x.holding(tf.constant(True))
    if g.chance(0.3):
        return v1.where(g.pick(mask.tensor, g.twin(mask)), x.tensor, g.twin(x))
    condition = g.literal(mask, True, False) if g.chance(0.7) else g.operand(mask)
    return g.either_way(lambda a, b: tf.where(condition, a, b), x.tensor, g.operand(x))


def _cast(g, tensor):
    """Floats never become integers: out of range, the result depends on the processor."""
    choices = ALL if g.exact else (*WIDE_FLOATS, *WIDE_INTS)
    if tensor.dtype.is_floating or tensor.dtype.is_complex:
        choices = [dtype for dtype in choices if not dtype.is_integer]
    return tf.raw_ops.Cast(x=tensor, DstT=g.pick(*choices))


@motif((*REALS, tf.bool), JUMPY, weight=3)
def casts(g, x):
    y = g.inner(_cast(g, x.tensor))
    if x.rank and g.chance(0.3):
        return tf.reverse(y, [g.axis(x.rank)])
    if y.dtype.is_complex or g.chance(0.3):
        return y
    return tf.raw_ops.Cast(x=y, DstT=x.dtype)


@motif((tf.int32, tf.int64, tf.int8))
def bitcasts(g, x):
    same_width = {4: (tf.uint32, tf.float32), 8: (tf.uint64, tf.float64), 1: (tf.uint8,)}
    through = g.pick(x.dtype, tf.uint8, *same_width[x.dtype.size])
    return tf.bitcast(tf.bitcast(x.tensor, through), x.dtype)


@motif(weight=2)
def duplicates(g, x):
    """The same ops twice, or with one difference that merging must notice."""
    if x.dtype == tf.bool:
        return tf.logical_not(x.tensor) | tf.logical_not(x.tensor)
    op, other = g.pick(tf.add, tf.subtract, tf.multiply), g.operand(x)
    pairs = [(other, other), (g.literal(x, 0.0, -0.0), g.literal(x, 0.0, -0.0))]
    left, right = (g.inner(g.either_way(op, x.tensor, y)) for y in g.pick(*pairs))
    return g.pick(tf.add, tf.multiply)(left, right)


@motif(weight=2)
def constant_subgraph(g, x):
    dims = tuple(g.pick(0, 1, 2) if type(d) is str else d for d in x.dims)
    return g.step(Term(g.constant(x.dtype, dims), dims))
