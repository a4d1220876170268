"""The rules' patterns between what makes a last bit matter.

Before a pattern come whole numbers, large offsets, flat rows and empty axes; after it, steps,
thresholds and the edges of domains. Every sum is exact in any order or has trained weights, so
TensorFlow's result is the only right one.
"""

import numpy as np
import tensorflow as tf

from tests.differential.sketch import v1

f32 = np.float32
_WIDTH, _ROWS = 4, 32
_FACTORS = (0.1, 0.01, 1 / 3, 1 / 25, 1 / 255, 0.7, 100, 3, -0.3, 0.5, np.pi / 180)
_ORIGINS = f32([48.8566, 2.3522, 0.3, 12.7])


def _fed(g, draw, dims=(_WIDTH,)):
    """Its rank and width are known whether or not shapes are trusted."""
    rows = g.placeholder(tf.float32, [None, *dims], lambda n: f32(draw((_ROWS * n["n"], *dims))))
    return tf.ensure_shape(rows, [None, *dims])


def _whole(g, low, high):
    return lambda shape: g.numbers.integers(low, high, shape)


def _exact_input(g):
    """Whole numbers, few enough that they often meet a threshold or cancel."""
    unit, offset = g.pick(1, 1, 100, 25), g.pick(0, 0, 0, 20_000)
    return _fed(g, lambda shape: _whole(g, 0, 12)(shape) * unit + offset), offset


def _per_channel(g, *choices):
    return g.pick(f32(g.pick(*choices)), f32([g.pick(*choices) for _ in range(_WIDTH)]))


def _scaled(g, y):
    factor = _per_channel(g, *_FACTORS)
    return g.pick(lambda: y * factor, lambda: y * factor, lambda: y / (1 / factor))()


def _shifted(g, y, *sizes):
    shift = f32([g.pick(*sizes) for _ in range(_WIDTH)])
    return g.pick(tf.add, tf.subtract, tf.nn.bias_add)(y, shift)


def _normalized(g, y, mean):
    gain, offset = (f32([g.pick(*each) for _ in range(_WIDTH)]) for each in (_FACTORS, (0, 1)))
    image, statistics = tf.reshape(y, [-1, 1, 1, _WIDTH]), (mean, np.ones(_WIDTH, f32) * 9)
    norm = v1.nn.fused_batch_norm(image, gain, offset, *statistics, is_training=False)[0]
    return tf.reshape(norm, [-1, _WIDTH])


def _chain(g, y):
    for _ in range(g.pick(1, 1, 2, 3)):
        y = g.pick(
            lambda y: _scaled(g, y),
            lambda y: _scaled(g, y),
            lambda y: _shifted(g, y, 0, 1, 7, 30),
            lambda y: _shifted(g, y, 1e-8, 1e-9),
            lambda y: _normalized(g, y, f32([0, 1, 7, 30])),
        )(g.inner(y))
    return y


def _layer(g, x, weights):
    def convolved():
        image = tf.reshape(x, [-1, 2, 2, _WIDTH])
        y = tf.nn.conv2d(image, weights[None, None], 1, "VALID")
        return tf.reshape(y, [-1, _WIDTH])

    def of_sequences():
        rows = tf.reshape(x, [-1, 2, _WIDTH])
        y = g.pick(tf.matmul, lambda a, b: tf.einsum("abi,io->abo", a, b))(rows, weights)
        return tf.reshape(y, [-1, _WIDTH])

    transposed = lambda: tf.matmul(x, weights.T.copy(), transpose_b=True)  # noqa: E731
    return g.pick(lambda: x @ weights, lambda: x @ weights, transposed, convolved, of_sequences)()


def written_layer(g):
    """A filter or a table of points that somebody wrote down."""
    (x, offset), weights = _exact_input(g), f32(_whole(g, -2, 4)((_WIDTH, _WIDTH)))
    y = _layer(g, x, weights)
    return _chain(g, y - offset * weights.sum(0) if offset and g.chance(0.7) else y)


def scaled_before_layer(g):
    """The scale gives whole numbers again."""
    x = _fed(g, lambda shape: _whole(g, 0, 50)(shape) * 100) * f32(0.01)
    x = g.pick(x, tf.nn.relu(x), x - f32([1, 2, 3, 4]))
    return _layer(g, x, f32(_whole(g, -2, 4)((_WIDTH, _WIDTH))))


def pooled_layer(g):
    offset, weights = (
        g.pick(0, 10**6),
        f32([[1, 0, 2, 0], [-1, 0, -2, 0], [0, 1, 0, 3], [0, -1, 0, -3]]),
    )
    image = _fed(g, lambda shape: _whole(g, 0, 9)(shape) + offset, (3, 3, _WIDTH))
    y = tf.nn.avg_pool2d(tf.nn.conv2d(image, weights[None, None], 1, "VALID"), 3, 3, "VALID")
    return tf.reshape(y, [-1, _WIDTH])


def near_an_origin(g):
    spread = g.pick(1e-3, 1e-4)
    x = _fed(g, lambda shape: _ORIGINS + _whole(g, 0, 3)(shape) * spread)
    return g.pick(
        lambda: _scaled(g, _scaled(g, x - _ORIGINS)),
        lambda: (x - _ORIGINS) / f32([7, 3, 11, 13]) * 100.0,
        lambda: _normalized(g, x, _ORIGINS) * f32(3),
    )()


def origin_before_layer(g):
    y = g.pick(tf.identity, tf.nn.relu)(near_an_origin(g))
    return g.pick(y @ np.diag(f32([6371e3, 4192e3, 1, 3])), y @ _trained(g))


def _trained(g, size=1.0):
    return f32(g.numbers.uniform(-1, 1, (_WIDTH, _WIDTH)) * size)


def trained_layer(g):
    x = _fed(g, lambda shape: g.numbers.uniform(-1, 1, shape))
    return _chain(g, _layer(g, g.pick(x, _scaled(g, x)), _trained(g)))


def extreme_scales(g):
    size, weight, scale = g.pick((1e20, 1e-15, 1e-25), (1e-25, 1e20, 1e20), (1e25, 1e-35, 1e-5))
    x = _fed(g, lambda shape: g.numbers.uniform(0.5, 1, shape) * size)
    weights = np.abs(_trained(g, weight))
    return g.pick(lambda: x @ weights * f32(scale), lambda: x * f32(scale) @ weights)()


def quiet_units(g):
    """All far into the negative tail of their activation."""
    x = _fed(g, lambda shape: g.numbers.uniform(-1, 1, shape))
    depth, activate = g.pick((-12, lambda h: h * tf.sigmoid(h)), (-4.5, tf.nn.gelu))
    hidden = tf.nn.bias_add(x @ _trained(g, 0.1), f32(depth + g.numbers.uniform(0, 0.1, _WIDTH)))
    y = activate(hidden) @ np.abs(_trained(g))
    return g.pick(y, tf.nn.bias_add(y, _trained(g, 1e-7)[0]))


def flat_rows(g):
    width, level = g.pick(96, 7), g.pick(7.3, 0.1, 1e4 / 3)
    x = _fed(g, lambda shape: np.full(shape, level), (width,))
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    gain, offset = (f32(g.numbers.uniform(0.5, 1.5, width)) for _ in range(2))
    return g.pick(
        lambda: (x - mean) * tf.math.rsqrt(variance + 1e-12),
        lambda: tf.nn.batch_normalization(x, mean, variance, offset, gain, 1e-12),
    )()[:, :_WIDTH]


def algebra(g):
    x = _fed(g, _whole(g, -3, 4))
    tenths = x * f32(0.1)
    return g.pick(
        lambda: tenths**3 * 1000,
        lambda: tf.raw_ops.AddN(inputs=[tenths] * 10),
        lambda: tf.reduce_sum(-tf.stack([x, tf.reverse(x, [1])]), 0),
        lambda: tf.concat([tf.exp(part) for part in tf.split(x, [1, 3], 1)], 1),
        lambda: tf.stack([tf.tanh(column * 3) for column in tf.unstack(x, axis=1)], 1),
    )()


def folded_constant(g):
    powers, x = f32(2.0 ** _whole(g, 1, 20)(_WIDTH)), _fed(g, _whole(g, 1, 9))
    frequencies = tf.pow(1e4, -tf.range(float(_WIDTH)) / g.pick(4, 32))
    return g.pick(
        lambda: x * (tf.math.log(powers) / tf.math.log(2.0)),
        lambda: x * tf.sqrt(powers * powers * 9),
        lambda: x * (1 - tf.exp(-1 / powers)) * powers,
        lambda: x * tf.cos(frequencies * 30_000),
        lambda: tf.sin(x * 4000 * frequencies),
        lambda: x * tf.tanh(1 / powers) * powers,
    )()


def wrapping_size(g):
    x, factor = _exact_input(g)[0], g.pick(1103515245, 3**19, 2**26, 5 * 2**24, 6)
    product = tf.shape(x)[0] * factor
    number = g.pick(
        lambda: product % g.pick(3, 5),
        lambda: product // factor,
        lambda: tf.maximum(product, 0) // 2**20,
        lambda: tf.cast(tf.cast(product, tf.int64) // factor, tf.int32),
    )()
    return tf.zeros_like(x) + tf.cast(number - g.pick(0, tf.shape(x)[0]), tf.float32)


def empty_axis(g):
    """An inner or a spatial size that one run makes zero."""

    def fed(*dims):
        declared = [None if size == "n" else size for size in dims]
        draw = lambda sizes: f32(_whole(g, 0, 5)([sizes.get(d, d) for d in dims]))  # noqa: E731
        return tf.ensure_shape(g.placeholder(tf.float32, declared, draw), declared)

    def convolved():
        padded = tf.pad(fed(2, "n", 1, 3), [[0, 0], g.pick([2, 2], [1, 2]), [0, 0], [0, 0]])
        return tf.nn.conv2d(padded, f32(_whole(g, -2, 4)((3, 1, 3, _WIDTH))), 1, "VALID")

    y = g.pick(lambda: fed(3, "n") @ fed("n", _WIDTH), convolved)()
    y = g.pick(tf.identity, tf.nn.relu)(tf.nn.bias_add(y, f32([1, -2, 3, 0.5])))
    return tf.reshape(y, [-1, _WIDTH])


def _carried(g, y):
    """The same elements, by a way that a rule's own guard would not see through."""
    attributes = {"_noinline": True}
    call = tf.function(tf.nn.relu, autograph=False, experimental_attributes=attributes)
    flag = lambda: g.placeholder(tf.bool, (), lambda _: np.bool_(g.chance(0.5)))  # noqa: E731

    def looped():
        body = lambda i, a, b: (i + 1, b, a)  # noqa: E731
        shapes = tf.TensorShape([]), *[tf.TensorShape(None)] * 2
        last = v1.while_loop(lambda i, *_: i < 3, body, (0, tf.zeros_like(y), y), shapes)[1]
        return tf.ensure_shape(last, y.shape)

    return g.pick(
        lambda: tf.clip_by_value(y, -255.0, 255.0),
        lambda: tf.transpose(tf.reverse(tf.transpose(y), [0])),
        lambda: tf.concat([y, -y], 0),
        lambda: tf.maximum(y, tf.reverse(y, [1])),
        lambda: tf.abs(y),
        lambda: call(y),
        lambda: v1.cond(flag(), lambda: y, lambda: -y),
        looped,
    )()


_STEPS = (
    tf.floor,
    tf.math.ceil,
    lambda y: tf.round(y + 0.5),
    lambda y: y % 1.0 < 0.5,
    lambda y: tf.cast(tf.clip_by_value(y, 0.0, 255.0), tf.uint8),
    lambda y: tf.equal(y, tf.round(y)),
    lambda y: tf.quantization.fake_quant_with_min_max_args(y, -0.5, 254.5),
    tf.sign,
    tf.sqrt,
    tf.math.log,
    tf.acos,
    lambda y: 1 / y,
    lambda y: tf.atan2(y, -1.0),
    lambda y: y**-0.5,
)
_THRESHOLDS = (
    lambda y: y > 7.0,
    lambda y: y[..., None] <= tf.range(-3.0, 30.0),
    lambda y: tf.argmax(y, 1),
    lambda y: tf.math.top_k(y, 2).indices,
    lambda y: tf.raw_ops.Bucketize(input=y, boundaries=list(range(-3, 30))),
    lambda y: tf.floor(tf.reduce_sum(y, 1)),
    lambda y: tf.math.log(tf.nn.relu(y) + 1e-12),
)
_EXACT = (
    *(written_layer, written_layer, scaled_before_layer, pooled_layer, near_an_origin, flat_rows),
    *(algebra, folded_constant, folded_constant, wrapping_size, empty_axis),
)
_TRAINED = (trained_layer, trained_layer, origin_before_layer, extreme_scales)


def hazard(g):
    """One pattern and what reads it. A trained layer is promised nothing at a threshold."""
    build = g.pick(*_EXACT, *_TRAINED, quiet_units)
    with tf.name_scope(build.__name__):
        y = build(g)
        if build is quiet_units or g.chance(0.25):
            return y
        for _ in range(g.pick(0, 0, 1, 2)):
            y = _carried(g, y)
        return g.pick(*_STEPS, *(_THRESHOLDS if build in _EXACT else ()))(y)
