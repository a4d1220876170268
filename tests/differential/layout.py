"""Motifs that move elements about, reduce them, or compute with shapes."""

import tensorflow as tf

from tests.differential.sketch import KINKED, SIGNED, WIDE_FLOATS, WIDE_INTS, Term, motif, ranked

_COMMON = (*SIGNED, tf.bool)


def _shape(g, tensor, dtype=tf.int32):
    """The raw ops, because Python replaces a known shape by a constant."""
    if g.chance(0.2):
        others = [t.tensor for t in g.scope.terms if t.dtype == tensor.dtype]
        return tf.raw_ops.ShapeN(input=[tensor, g.pick(tensor, *others)], out_type=dtype)[0]
    return tf.raw_ops.Shape(input=tensor, out_type=dtype)


def _sizes(g, x):
    shape = _shape(g, x.tensor)
    return [
        d if type(d) is int and g.chance(0.5) else g.pick(shape.__getitem__, _gather(shape))(axis)
        for axis, d in enumerate(x.dims)
    ]


def _gather(shape):
    return lambda axis: tf.gather(shape, axis)


def _vector(items):
    return tf.stack(items) if items else tf.constant([], tf.int32)


def _resized(x, axis, change):
    dims = list(x.dims)
    if type(dims[axis]) is str:
        return None
    dims[axis] = change(dims[axis])
    return tuple(dims) if dims[axis] <= 8 else None


def _inserted(dims, axis, size):
    axis %= len(dims) + 1
    return (*dims[:axis], size, *dims[axis:])


@motif(when=ranked, weight=2)
def transposes(g, x):
    for _ in range(g.pick(1, 2, 2)):
        order = g.permutation(x.rank)
        tensor = tf.math.conj(x.tensor) if x.dtype.is_complex and g.chance(0.5) else x.tensor
        x = Term(tf.transpose(g.inner(tensor), order), tuple(x.dims[axis] for axis in order))
    return x.holding(tf.math.conj(x.tensor)) if x.dtype.is_complex and g.chance(0.5) else x


@motif(weight=3)
def reshapes(g, x):
    flat = g.pick(
        lambda: tf.reshape(x.tensor, g.pick([-1], [1, -1], [-1, 1])),
        lambda: tf.expand_dims(x.tensor, g.axis(x.rank + 1)),
        lambda: tf.squeeze(x.tensor),
        lambda: x.tensor,
    )()
    if g.chance(0.3):
        return tf.reshape(g.inner(flat), _shape(g, g.twin(x), g.pick(*WIDE_INTS)))
    sizes, order = _sizes(g, x), g.permutation(x.rank) if g.chance(0.5) else range(x.rank)
    target = [sizes[axis] for axis in order]
    if target and g.chance(0.15):
        target[g.axis(x.rank)] = -1
    return Term(tf.reshape(g.inner(flat), _vector(target)), tuple(x.dims[axis] for axis in order))


@motif()
def expand_and_squeeze(g, x):
    axis = g.axis(x.rank + 1)
    expand = g.pick(tf.expand_dims, lambda y, axis: tf.raw_ops.Pack(values=[y], axis=axis))
    dims = list(_inserted(x.dims, axis, 1))
    squeezed = g.pick(*(i for i, d in enumerate(dims) if d == 1))
    del dims[squeezed]
    return Term(tf.squeeze(g.inner(expand(x.tensor, axis)), [squeezed]), tuple(dims))


@motif(_COMMON, when=ranked, weight=2)
def idle_move(g, x):
    y, zeros = x.tensor, [0] * x.rank
    return g.pick(
        lambda: tf.tile(y, [1] * x.rank),
        lambda: tf.pad(y, [[0, 0]] * x.rank),
        lambda: tf.slice(y, zeros, g.pick([-1] * x.rank, _shape(g, y))),
        lambda: tf.reverse(y, [g.axis(x.rank)]),
        lambda: tf.split(y, g.pick(1, _shape(g, y)[:1]), 0, num=1)[0],
        lambda: tf.broadcast_to(g.operand(x), _shape(g, y)),
        lambda: y[g.pick(slice(None), slice(0, 99), slice(None, None, -1), (..., slice(0, None)))],
    )()


@motif(_COMMON, when=ranked, weight=2)
def slicing(g, x):
    def bound():
        return g.pick(None, None, 0, 1, -1, 2, -9, 9)

    index = [slice(bound(), bound(), g.pick(None, 1, 1, 2, -1)) for _ in range(g.pick(1, x.rank))]
    if g.chance(0.3):
        index.insert(g.axis(len(index)), g.pick(..., None))
    y = x.tensor[tuple(index)]
    return Term(g.pick(y, y, _shape(g, y)), None)


@motif(_COMMON, when=ranked)
def growth(g, x):
    axis = g.axis(x.rank)
    counts, paddings = [1] * x.rank, [[0, 0]] * x.rank
    counts[axis], paddings[axis] = 2, [0, 1]
    if g.chance(0.5):
        return Term(tf.tile(x.tensor, counts), _resized(x, axis, lambda d: 2 * d))
    return Term(tf.pad(x.tensor, paddings), _resized(x, axis, lambda d: d + 1))


@motif(WIDE_FLOATS, KINKED, when=lambda g, x: x.rank == 3 and str not in map(type, x.dims[1:]))
def upsampling(g, x):
    _, width, depth = x.dims
    spread = tf.tile(tf.reshape(x.tensor, [-1, width, 1, depth]), [1, 1, 2, 1])
    return Term(tf.reshape(g.inner(spread), [-1, 2 * width, depth]), None)


@motif(_COMMON, weight=2)
def stacking(g, x):
    axis, count = g.axis(x.rank + 1), g.pick(2, 3)
    parts = [x.tensor] * count if g.chance(0.4) else [x.tensor, *(g.twin(x) for _ in range(2))]
    stack = g.inner(tf.stack(parts, axis))
    if g.chance(0.3):
        return Term(stack, _inserted(x.dims, axis, len(parts)))
    if g.chance(0.2):
        return g.pick(*tf.unstack(stack, len(parts), axis))
    return stack[(*[slice(None)] * (axis % (x.rank + 1)), g.axis(len(parts)))]


@motif(_COMMON, KINKED, when=ranked, weight=2)
def concatenation(g, x):
    axis = g.axis(x.rank)
    activate = g.pick(tf.identity, tf.nn.relu, tf.tanh) if x.dtype.is_floating else tf.identity
    parts = [activate(y) for y in (x.tensor, g.twin(x), g.twin(x))]
    if str not in map(type, x.dims) and g.chance(0.4):
        parts[1:] = [g.constant(x.dtype, x.dims) for _ in range(2)]
    if g.chance(0.5):
        parts[:2] = [g.inner(tf.concat(parts[:2], g.pick(axis, axis % x.rank)))]
    joined = tf.concat(parts, axis)
    if g.chance(0.5):
        return Term(joined, _resized(x, axis, lambda d: 3 * d))
    first, second, third = map(activate, tf.split(joined, 3, axis))
    return g.pick(first, third) if x.dtype == tf.bool else first + second - third


def _reduced(g, x, op, tensor):
    axes = g.permutation(x.rank)[: g.pick(0, 1, 1, 1, 2)]
    keep = g.chance(0.5)
    dims = tuple(1 if i in axes else d for i, d in enumerate(x.dims) if keep or i not in axes)
    axes = tf.constant([axis - g.pick(0, x.rank) for axis in axes], tf.int32)
    return Term(op(tensor, axes, keepdims=keep), dims)


@motif(SIGNED, weight=2)
def total(g, x):
    return _reduced(g, x, tf.reduce_sum, x.tensor)


@motif(SIGNED, KINKED, when=lambda g, x: g.exact or {"n", "m", 0}.isdisjoint(x.dims), weight=2)
def other_reduction(g, x):
    """Over no elements these give NaN or an infinity."""
    y = g.inner(tf.tanh(x.tensor)) if x.dtype.is_floating and g.chance(0.4) else x.tensor
    mean = (tf.reduce_mean,) if x.dtype.is_floating else ()
    return _reduced(g, x, g.pick(tf.reduce_max, tf.reduce_min, tf.reduce_prod, *mean), y)


@motif((tf.bool,), weight=3)
def logical_reduction(g, x):
    return _reduced(g, x, g.pick(tf.reduce_all, tf.reduce_any), x.tensor)


@motif(weight=3)
def measurement(g, x):
    y = x.tensor
    wider = tf.raw_ops.Size(input=tf.stack([y, g.twin(x)]))
    sizes = [*map(tf.convert_to_tensor, _sizes(g, x)), tf.raw_ops.Rank(input=y), wider]
    sizes += [tf.reduce_prod(_shape(g, y)[g.pick(0, 1) :], 0), tf.reduce_prod(_shape(g, y), 0)]
    a, b = g.pick(*sizes), g.pick(*sizes)
    result = g.pick(
        lambda: g.pick(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum)(a, b),
        lambda: g.pick(tf.equal, tf.greater, tf.less_equal)(a, g.pick(b, 0, 1)),
        lambda: g.pick(tf.math.floordiv, tf.math.floormod)(a * g.pick(1, 2, -3), g.pick(2, b + 1)),
        lambda: wider // tf.raw_ops.Size(input=y) if g.chance(0.3) else a,
        lambda: tf.cast(tf.cast(a * 100, g.pick(tf.int64, tf.int8, tf.bool)), tf.int32),
        lambda: tf.raw_ops.Size(input=tf.range(g.pick(0, 1), a + 1, g.pick(1, 2))),
    )()
    return Term(result, ())


@motif(_COMMON)
def fill_from_shape(g, x):
    shape = _shape(g, x.tensor)
    cut = g.pick(0, 1, -1)
    filled = tf.fill(tf.concat([shape[cut:], shape[:cut]], 0), g.constant(x.dtype, ()))
    return Term(filled, (*x.dims[cut:], *x.dims[:cut]))
