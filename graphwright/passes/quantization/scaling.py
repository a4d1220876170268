"""Scales and shifts the channels of a value, where possible within the steps that make it."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Value
from graphwright.ops.composites import RowNorm
from graphwright.passes.quantization.layers import affine_step, is_free
from graphwright.rewrite import Builder, constant


def scaled(b: Builder, x: Value, gain: Array, offset: Array, is_spent: bool = False) -> Value:
    """Give x * gain + offset, for a positive gain. If x `is_spent`, it will have no other use."""
    has_gain, has_offset = bool((gain != 1).any()), bool(offset.any())
    if is_spent and (has_gain or has_offset) and (merged := _merged(b, x, gain, offset)):
        return merged
    x = b.Mul(x, b.const(gain)) if has_gain else x
    if not has_offset:
        return x
    is_bias = (x.type.rank or 0) > 1 and x.type.dims(x.type.rank or 0)[-1] == offset.size
    return (b.BiasAdd if is_bias else b.AddV2)(x, b.const(offset))


def _merged(b: Builder, x: Value, gain: Array, offset: Array) -> Value | None:
    node = x.node
    if not is_free(node) or node.controls or not node.inputs:
        return None
    inner = next((each for each in node.inputs if not constant(each)), node.inputs[0])
    is_spent = inner.has_one_use
    if step := affine_step(node, inner):
        is_spent &= bool((step[0] > 0).all())
        return scaled(b, inner, step[0] * gain, step[1] * gain + offset, is_spent)
    if isinstance(node.op, RowNorm) and all(tensors := list(map(constant, node.inputs[1:]))):
        vectors = [each.array for each in tensors if each]
        own, shift = [*[np.ones_like(gain)] * (not node.op.has_gain), *vectors, 0][:2]
        op = type(node.op).of(x.dtype, 3, **{**node.op.attrs, "has_gain": True, "N": 3})
        return b.apply(op, inner, b.const(own * gain), b.const(shift * gain + offset))
    if node.op.name == "Relu" and is_spent and not offset.any():
        return (merged := _merged(b, inner, gain, offset)) and b.Relu(merged)
    return None
