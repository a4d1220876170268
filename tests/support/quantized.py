"""Quantizes small networks on seeded samples, and runs the results on their engines."""

from collections import Counter

import numpy as np
import onnx
import tensorflow as tf

import graphwright
from tests.support import engines
from tests.support.graphs import STRICT, run, v1

TARGETS = {"tensorflow": {"target": "cpu", "onednn": True}, "onnx": {"target": "onnx"}}


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want - want.mean(-1, keepdims=True))


class Layers:
    """Layers with seeded weights, which keep the scale of their input."""

    def __init__(self):
        self._draw = np.random.default_rng(1)

    def weights(self, *shape, scale=1):
        return np.float32(self._draw.normal(size=shape) * scale / np.prod(shape[:-1]) ** 0.5)

    def conv(self, x, width=16, size=3, stride=1, padding="SAME", **attrs):
        filters = self.weights(size, size, x.shape[-1], width)
        y = tf.nn.conv2d(x, filters, stride, padding, **attrs)
        return tf.nn.bias_add(y, self.weights(width, scale=0.3))

    def relu(self, x, *arguments, **attrs):
        return tf.nn.relu(self.conv(x, *arguments, **attrs))

    def depthwise(self, x, multiplier=1):
        filters = self.weights(3, 3, x.shape[-1], multiplier, scale=x.shape[-1] ** 0.5)
        y = tf.nn.depthwise_conv2d(x, filters, [1] * 4, "SAME")
        return tf.nn.bias_add(y, self.weights(y.shape[-1], scale=0.3))

    def dense(self, x, width=24):
        return x @ self.weights(x.shape[-1], width) + self.weights(width, scale=0.3)


def normal(seed, count, shape):
    return np.float32(np.random.default_rng(seed).normal(size=(count, *shape)))


class Network:
    """y = build(layers, x), with samples for calibration and others to judge on."""

    def __init__(self, build, shape=(8, 8, 4), draw=normal, declared=None):
        self.samples, self.unseen = draw(0, 24, shape), draw(1, 6, shape)
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(self.samples.dtype, declared or (None, *shape), "x")
            tf.identity(build(Layers(), x), "y")
        self.graph_def = graph.as_graph_def()

    def want(self, x=None):
        return run(self.graph_def, ["y:0"], {"x:0": self.unseen if x is None else x})[0]

    def optimized(self, config=None, **options):
        options = {
            "calibration": {"x": self.samples},
            "fetches": ["y"],
            "trust_shapes": True,
            **options,
        }
        return graphwright.optimize(self.graph_def, STRICT | (config or {}), **options)

    def quantized(self, engine, config=None, **options):
        result = self.optimized(config, **{"quantize": "int8", **TARGETS[engine], **options})
        return Quantized(result, engine)


class Quantized:
    def __init__(self, result, engine):
        self.result, self.accuracy, self.data = result, result.report.accuracy, result.serialize()
        self.fired = sum((Counter(entry.rules) for entry in result.report.passes), Counter())
        if engine == "onnx":
            self.model = onnx.load_from_string(self.data)
            onnx.checker.check_model(self.model, full_check=True)
            self.ops = Counter(engines.op_types(self.model.graph))
        else:
            self.model = v1.GraphDef.FromString(self.data)
            self.ops = Counter(node.op for node in self.model.node)

    def run(self, x):
        if isinstance(self.model, onnx.ModelProto):
            return engines.run(engines.session_of(self.model), {"x:0": x})[0]
        return run(self.model, ["y:0"], {"x:0": x})[0]

    def kernels(self, folder):
        """The operators that ONNX Runtime has once it has fused the model."""
        engines.session_of(self.model, optimized_model_filepath=str(path := folder / "fused.onnx"))
        return Counter(engines.op_types(onnx.load(path).graph))

    @property
    def conversions(self):
        """In TensorFlow: to 8 bits, and back."""
        casts = (n for n in self.model.node if n.op == "Cast")
        return self.ops["QuantizeV2"], len(list(casts))
