"""Small networks for the tests of the device passes."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

import graphwright
from tests.support.graphs import STRICT, Optimized, feed, noise, run, v1


class Built(NamedTuple):
    """A graph whose outputs are out0, out1, ..."""

    graph_def: v1.GraphDef
    fetches: list
    feeds: dict
    init: list

    def optimized(self, config=None, source=None, **options):
        result = graphwright.optimize(
            source or self.graph_def,
            STRICT | (config or {}),
            fetches=[*self.fetches, *self.init],
            **{"trust_shapes": True, **options},
        )
        return Optimized(result)

    def run(self, optimized=None):
        return run((optimized or self).graph_def, self.fetches, self.feeds, self.init)


def built(build, *arguments, **options):
    with tf.Graph().as_default() as graph:
        outputs = tf.nest.flatten(build(*arguments, **options))
        names = [tf.identity(x, name=f"out{i}").name for i, x in enumerate(outputs)]
        init = [v1.global_variables_initializer().name] if v1.global_variables() else []
    return Built(graph.as_graph_def(), names, dict(graph.get_collection("test_feeds")), init)


def relative_error(got, want):
    pairs = zip(got, want, strict=True)
    return max(float(np.abs(np.float64(a) - b).max() / np.abs(b).max()) for a, b in pairs)


def assert_near(got, want, tolerance=1e-4):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    assert relative_error(got, want) <= tolerance


class Images:
    """Builds the same layers with the channels first or last, on two or three spatial axes."""

    def __init__(self, first, spatial=2, weight=tf.constant):
        self.first, self.spatial, self.weight, self.seeds = first, spatial, weight, iter(range(999))
        letters = "DHW"[-spatial:]
        self.format = f"NC{letters}" if first else f"N{letters}C"
        self.channels = 1 if first else spatial + 1
        self.space = [axis for axis in range(1, spatial + 2) if axis != self.channels]

    def per_axis(self, other, spatial, channel=None):
        middle, channel = [spatial] * self.spatial, other if channel is None else channel
        return [other, channel, *middle] if self.first else [other, *middle, channel]

    def input(self, name="x", size=6, depth=3):
        value = noise(ord(name[0]), 2, *[size] * self.spatial, depth)
        value = np.moveaxis(value, -1, self.channels)
        return feed(name, value, shape=(None, *value.shape[1:]))

    def weights(self, *shape):
        return self.weight(noise(next(self.seeds), *shape) / 2)

    def conv(self, x, width=4, stride=1):
        filters = self.weights(*[3] * self.spatial, x.shape[self.channels], width)
        op = tf.raw_ops.Conv2D if self.spatial == 2 else tf.raw_ops.Conv3D
        strides = self.per_axis(1, stride)
        y = op(input=x, filter=filters, strides=strides, padding="SAME", data_format=self.format)
        return tf.nn.bias_add(y, self.weights(width), data_format=self.format)

    def norm(self, x, training=False):
        gain, offset, mean = (self.weights(x.shape[self.channels]) for _ in range(3))
        return tf.raw_ops.FusedBatchNormV3(
            x=x,
            scale=gain,
            offset=offset,
            mean=mean,
            variance=tf.ones_like(mean),
            data_format=self.format,
            is_training=training,
        )[0]

    def pool(self, x, kind="Max"):
        op = getattr(tf.raw_ops, f"{kind}Pool{'3D' * (self.spatial == 3)}")
        window = self.per_axis(1, 2)
        operand = {"value" if (kind, self.spatial) == ("Avg", 2) else "input": x}
        return op(**operand, ksize=window, strides=window, padding="SAME", data_format=self.format)

    def residual_network(self, training=False):
        x = self.pool(tf.nn.relu(self.norm(self.conv(self.input()), training)))
        for _ in range(2):
            y = self.norm(self.conv(tf.nn.relu(self.conv(x))), training)
            x = tf.nn.relu(x + tf.raw_ops.SelectV2(condition=y > -0.5, t=y * 1.25, e=0.0))
        features = tf.reduce_mean(self.pool(x, "Avg"), self.space)
        return features @ self.weights(4, 5)
