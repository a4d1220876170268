"""A MobileNet with seeded weights, as freezing a TensorFlow 1 model leaves it.

Every weight is read through an Identity, and every batch norm is spelled out in arithmetic.
It is built from graphwright's own protos, so it needs no TensorFlow.
"""

import numpy as np

from graphwright.protos.graph_pb2 import AttrValue, GraphDef
from graphwright.protos.tensor_pb2 import DT_FLOAT, DT_INT32, TensorShapeProto

INPUT, OUTPUT = "image", "probabilities"
BLOCKS = [
    (16, 1),
    (32, 2),
    (32, 1),
    (64, 2),
    (64, 1),
    (128, 2),
    *[(128, 1)] * 5,
    (256, 2),
    (256, 1),
]
"""The channels and the stride of each separable convolution."""


def _shape(sizes):
    return TensorShapeProto(dim=[{"size": size} for size in sizes])


class Builder:
    def __init__(self):
        self.graph = GraphDef(versions={"producer": 27})
        self.random = np.random.default_rng(0)

    def node(self, name, op, *inputs, **attrs):
        typed = {} if "dtype" in attrs else {"T": AttrValue(type=DT_FLOAT)}
        self.graph.node.add(name=name, op=op, input=inputs, attr=typed | attrs)
        return name

    def constant(self, name, array):
        dtype = DT_FLOAT if array.dtype == np.float32 else DT_INT32
        tensor = {"dtype": dtype, "tensor_shape": _shape(array.shape)}
        value = AttrValue(tensor=tensor | {"tensor_content": array.tobytes()})
        return self.node(name, "Const", dtype=AttrValue(type=dtype), value=value)

    def weight(self, name, shape, mean=0.0, spread=0.1):
        values = self.random.normal(mean, spread, shape).astype(np.float32)
        return self.node(f"{name}/read", "Identity", self.constant(name, values))

    def batch_norm(self, name, x, channels):
        def step(label, op, *inputs):
            return self.node(f"{name}/{label}", op, *inputs)

        gamma, variance = (self.weight(f"{name}/{w}", channels, 1.0) for w in ("gamma", "variance"))
        beta, mean = (self.weight(f"{name}/{w}", channels) for w in ("beta", "mean"))
        epsilon = self.constant(f"{name}/epsilon", np.array(1e-3, np.float32))
        scale = step(
            "mul", "Mul", step("rsqrt", "Rsqrt", step("add", "Add", variance, epsilon)), gamma
        )
        shift = step("sub", "Sub", beta, step("mul_2", "Mul", mean, scale))
        return step("add_1", "Add", step("mul_1", "Mul", x, scale), shift)

    def layer(self, name, op, x, kernel, channels, stride):
        weights = self.weight(f"{name}/kernel", kernel, spread=np.prod(kernel[:3]) ** -0.5)
        strides = AttrValue(list={"i": [1, stride, stride, 1]})
        x = self.node(f"{name}/conv", op, x, weights, strides=strides, padding=AttrValue(s=b"SAME"))
        return self.node(f"{name}/relu", "Relu6", self.batch_norm(f"{name}/norm", x, channels))


def build(blocks=BLOCKS, classes=100):
    b = Builder()
    shape = AttrValue(shape=_shape([-1, 128, 128, 3]))
    x = b.node(INPUT, "Placeholder", dtype=AttrValue(type=DT_FLOAT), shape=shape)
    x, width = b.layer("stem", "Conv2D", x, (3, 3, 3, 8), 8, 2), 8
    for index, (channels, stride) in enumerate(blocks):
        x = b.layer(f"dw_{index}", "DepthwiseConv2dNative", x, (3, 3, width, 1), width, stride)
        x = b.layer(f"pw_{index}", "Conv2D", x, (1, 1, width, channels), channels, 1)
        width = channels
    x = b.node("pool", "Mean", x, b.constant("pool/axes", np.array([1, 2], np.int32)))
    x = b.node("logits/matmul", "MatMul", x, b.weight("logits/kernel", (width, classes)))
    x = b.node("logits", "BiasAdd", x, b.weight("logits/bias", classes))
    b.node(OUTPUT, "Softmax", x)
    return b.graph
