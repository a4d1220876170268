"""Images with their channels first, as converters from ONNX and PyTorch leave them."""

import tensorflow as tf

from tests.differential.sketch import KINKED, Term, motif, v1

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _image(g, x):
    if x.rank == 4 and all(type(d) is int and d for d in x.dims[1:]):
        return x
    return g.input(x.dtype, (g.pick("n", 2), *(g.pick(1, 2, 3) for _ in range(3))))


def _turned(g, x, order):
    return Term(g.inner(tf.transpose(x.tensor, order)), tuple(x.dims[axis] for axis in order))


def _layer(g, x):
    """It keeps the shape, so that the layers and what lies between them can be stacked."""
    depth = x.dims[-1]
    return g.pick(
        lambda: tf.nn.conv2d(x.tensor, g.constant(x.dtype, (2, 1, depth, depth)), 1, "SAME"),
        lambda: tf.nn.avg_pool2d(x.tensor, (1, 2), 1, "SAME"),
        lambda: tf.nn.bias_add(x.tensor, g.constant(x.dtype, (depth,))),
    )()


def _between_layers(g, x):
    channels = x.dims[1:2]
    gain, offset = (g.constant(x.dtype, channels) for _ in range(2))
    smooth = (
        lambda: g.chain(x),
        lambda: g.chain(x),
        lambda: tf.nn.bias_add(x.tensor, gain, data_format="NCHW"),
        lambda: x.tensor * g.constant(x.dtype, (*channels, 1, 1)),
        lambda: x.tensor + g.operand(x),
        lambda: x.tensor - tf.reduce_mean(x.tensor, g.pick([2, 3], [1], -1), keepdims=True),
        lambda: tf.pad(x.tensor, [[0, 0], [0, 0], [1, 0], [0, 1]])[:, :, :-1, 1:],
        lambda: tf.concat([x.tensor, g.twin(x)], 1)[:, ::2],
    )

    def normalized():
        statistics = offset, tf.ones(channels)
        norm = v1.nn.fused_batch_norm
        return norm(x.tensor, gain, offset, *statistics, data_format="NCHW", is_training=False)[0]

    return g.pick(*smooth, *[normalized] * (g.scope.roughest >= KINKED))()


@motif((tf.float32,), when=lambda g, x: len(g.graph.get_operations()) < 200, weight=2)
def converted_network(g, x):
    x = _image(g, x)
    for _ in range(g.pick(1, 2, 3)):
        x = _turned(g, x, _TO_LAST)
        x = _turned(g, x.holding(g.tamed(_layer(g, x))), _TO_FIRST)
        with g.nested(x):
            x = x.holding(_between_layers(g, x))
    return x
