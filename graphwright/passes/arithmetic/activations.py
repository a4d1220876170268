"""Swish and GELU in the forms that TensorFlow's CPU kernels run fastest.

`1 + tanh(x)` and `1 + erf(x)` are right to about 1e-7 but not to seven digits, so these forms lose
the negative tail. They are used only where the next layer's bias would round that tail away.
"""

from __future__ import annotations

import math

import numpy as np

from graphwright.ir import Node, Tensor, Value
from graphwright.ops.fused import Fused
from graphwright.passes import gelu
from graphwright.passes.arithmetic import layers
from graphwright.rewrite import ROUNDING, Builder, Feature, Replacement, algebra, constant

_NOT_MAGNIFYING = ("Mean", "AvgPool", "Pad", "Reshape", "Identity")
_MAX_DEPTH = 3
_TYPICAL_BIAS, _LEAST_BIAS = 2.0**-6, 2.0**-20
"""Of most channels and of all, relative to the norm of their weights."""


def is_tail_hidden(value: Value, depth: int = 0) -> bool:
    """Whether only layers read the value, whose biases dwarf an error of 1e-7 in it."""
    if value.node.role or depth > _MAX_DEPTH:
        return False
    return all(
        is_tail_hidden(user.outputs[0], depth + 1)
        if user.op.name in _NOT_MAGNIFYING or _is_gating(user)
        else _has_large_bias(user)
        for user in value.users
    )


def _is_gating(node: Node) -> bool:
    return node.op.name == "Mul" and any(x.node.op.name == "Sigmoid" for x in node.inputs)


def _has_large_bias(layer: Node) -> bool:
    op = layer.op
    if op.name.removeprefix("_Fused") not in layers.FORWARD or op.signature is None:
        return False
    if op.attr("transpose_b") or not (weights := constant(layer.inputs[1])) or not weights.size:
        return False
    bias = _bias_of(layer)
    if bias is None or not bias.size or weights.size % bias.size:
        return False
    columns = weights.array.reshape(-1, bias.size)
    norms = np.sqrt(np.einsum("ij,ij->j", columns, columns, dtype=np.float32, casting="same_kind"))
    sizes = np.abs(bias.array.ravel())
    return bool(
        np.mean(sizes >= _TYPICAL_BIAS * norms) > 0.5 and (sizes >= _LEAST_BIAS * norms).all()
    )


def _bias_of(layer: Node) -> Tensor | None:
    if isinstance(layer.op, Fused):
        return constant(layer.inputs[2]) if layer.op.attr("fused_ops")[:1] == ("BiasAdd",) else None
    result = layer.outputs[0]
    reader = next(iter(result.users)) if result.has_one_use else None
    return constant(reader.inputs[1]) if reader and reader.op.name == "BiasAdd" else None


def _is_wanted(b: Builder, x: Value, readers: int) -> bool:
    """With `--onednn` the usual forms are fused instead, as they are by a GPU or a converter."""
    if b.context.target.has(Feature.ONEDNN) or x.dtype is not layers.FLOATS[0]:
        return False
    if x.node.op.name != "BiasAdd" or x.node.role or sum(x.users.values()) != readers:
        return False
    product, bias = x.node.inputs
    is_layer = product.node.op.name in layers.LAYERS and product.has_one_use
    return (
        is_layer
        and constant(bias) is not None
        and layers.trained_weights(b, product.node) is not None
    )


@algebra("Mul(x, once(Sigmoid(x)))", ROUNDING, needs=Feature.CPU_KERNELS)
def swish_by_tanh(b: Builder, x: Value) -> Replacement:
    """Tanh takes half the time of Sigmoid."""
    if not _is_wanted(b, x, 2) or not is_tail_hidden(b.root.outputs[0]):
        return None
    half = b.Mul(x, b.const(0.5))
    return b.Mul(b.AddV2(b.Tanh(half), b.const(1)), half)


@algebra("Mul(_, _)", ROUNDING, needs=Feature.CPU_KERNELS)
def cheaper_gelu(b: Builder) -> Replacement:
    """Erfc takes four times as long as Erf, and each multiplication by a number is a pass.

    The numbers that are left end up in the weights around it.
    """
    if (found := gelu.match(b.root)) is None:
        return None
    x, factor, slope, cubic, readers, _ = found
    if (
        (slope, cubic) == (1, 0)
        or not _is_wanted(b, x, readers)
        or not is_tail_hidden(b.root.outputs[0])
    ):
        return None
    scale = math.cbrt(slope * cubic) if cubic else slope
    u = b.Mul(x, b.const(scale))
    inner = b.Tanh(b.Mul(b.AddV2(b.Square(u), b.const(slope / scale)), u)) if cubic else b.Erf(u)
    return b.Mul(b.Mul(b.AddV2(inner, b.const(1)), u), b.const(factor / scale))
