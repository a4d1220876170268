"""Forms that TensorFlow's CPU kernels run faster, although they may take more nodes."""

from __future__ import annotations

import math

from graphwright.ir import Value
from graphwright.ops.traits import costs
from graphwright.passes import gelu
from graphwright.passes.arithmetic import layers
from graphwright.rewrite import EXACT, ROUNDING, Builder, Replacement, algebra, constant, rule

_SUMMING = (*layers.LAYERS, "Mean", "Sum", "AvgPool", "BatchMatMulV2")
_PASSING = ("Mul", "Pad", "Reshape", "Identity")
_MANY_CLASSES = 128
_MAX_PARTS = 64


def _is_wanted(b: Builder, x: Value, readers: int) -> bool:
    """With `--onednn` the usual forms are fused instead, as they are by a GPU or a converter."""
    options = b.context.workspace.options
    if options.target != "cpu" or options.onednn or x.dtype is not layers.FLOATS[0]:
        return False
    if x.node.op.name != "BiasAdd" or x.node.role or sum(x.users.values()) != readers:
        return False
    product, bias = x.node.inputs
    is_layer = product.node.op.name in layers.LAYERS and product.has_one_use
    return (
        is_layer and constant(bias) is not None and layers.own_weights(b, product.node) is not None
    )


def _is_only_summed(value: Value, depth: int = 0) -> bool:
    """1 + tanh(x) is exact to 1e-7 but not to seven digits, which only a sum does not show."""
    if value.node.role or depth > 3:
        return False
    return all(
        user.op.name in _SUMMING
        or (user.op.name in _PASSING and _is_only_summed(user.outputs[0], depth + 1))
        for user in value.users
    )


@algebra("Mul(x, once(Sigmoid(x)))", ROUNDING)
def swish_by_tanh(b: Builder, x: Value) -> Replacement:
    """Tanh takes half the time of Sigmoid."""
    if not _is_wanted(b, x, 2) or not _is_only_summed(b.root.outputs[0]):
        return None
    half = b.Mul(x, b.const(0.5))
    return b.Mul(b.AddV2(b.Tanh(half), b.const(1)), half)


@algebra("Mul(_, _)", ROUNDING)
def cheaper_gelu(b: Builder) -> Replacement:
    """Erfc takes four times as long as Erf, and each multiplication by a number is a pass.

    The numbers that are left end up in the weights around it.
    """
    if b.context.workspace.options.target != "cpu" or (found := gelu.match(b.root)) is None:
        return None
    x, factor, slope, cubic, readers = found
    if (
        (slope, cubic) == (1, 0)
        or not _is_wanted(b, x, readers)
        or not _is_only_summed(b.root.outputs[0])
    ):
        return None
    scale = math.cbrt(slope * cubic) if cubic else slope
    u = b.Mul(x, b.const(scale))
    inner = b.Tanh(b.Mul(b.AddV2(b.Square(u), b.const(slope / scale)), u)) if cubic else b.Erf(u)
    return b.Mul(b.Mul(b.AddV2(inner, b.const(1)), u), b.const(factor / scale))


@algebra("SparseSoftmaxCrossEntropyWithLogits(logits, labels)", ROUNDING)
def cross_entropy_by_softmax(b: Builder, logits: Value, labels: Value) -> Replacement:
    """Its kernel takes one element at a time. A bad label fails in the lookups instead."""
    if b.context.workspace.options.target != "cpu" or logits.dtype is not layers.FLOATS[0]:
        return None
    count = (logits.type.shape or (None,))[-1]
    if logits.type.rank != 2 or not isinstance(count, int) or not _MANY_CLASSES <= count < 2**20:
        return None
    logs = b.LogSoftmax(logits)
    checked = b.GatherV2(b.indices(range(count)), labels, b.indices(0))
    chosen = b.OneHot(checked, b.indices(count), b.const(1), b.const(0))
    return [b.Neg(b.GatherV2(logs, labels, b.indices(1), batch_dims=1)), b.Sub(b.Exp(logs), chosen)]


@rule("ConcatV2(inner := ConcatV2(*parts, first), *others, axis)", EXACT)
def concat_from_parts(
    b: Builder, inner: Value, parts: list[Value], first: Value, others: list[Value], axis: Value
) -> Replacement:
    """As in a dense block: the inner result's other reader may then overwrite it in place."""
    readers = [user for user in inner.users if user is not b.root]
    is_alike = first.type.ints is not None and first.type.ints == axis.type.ints
    if (
        b.context.workspace.options.target != "cpu"
        or not is_alike
        or inner.node.role
        or len(parts) > _MAX_PARTS
    ):
        return None
    is_helped = (
        len(readers) == 1 and costs.may_overwrite_operand(readers[0].op) and inner not in others
    )
    return b.ConcatV2([*parts, *others], axis) if is_helped else None
