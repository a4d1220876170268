"""Moves scales and shifts into the weights of a later layer, or of one further back."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Node, Tensor, Value
from graphwright.ops.bias import BiasAdd
from graphwright.ops.binary import Add
from graphwright.ops.linalg import BatchMatMul
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.ops.shaping import Rearrangement, Reshape
from graphwright.passes.arithmetic import affine, layers
from graphwright.passes.arithmetic.affine import AffineStep
from graphwright.passes.constant_folding.neutral import keeps_shape
from graphwright.rewrite import ROUNDING, Builder, Feature, Replacement, algebra, constant, one_of

_LARGEST_SHIFT = 32
"""In units of the normalized input. The product and the new bias cancel by about this much."""


def _is_moderate(scale: Array) -> bool:
    return bool(np.abs(scale).min() > 1e-6 and np.abs(scale).max() < 1e6)


def _steps_before(b: Builder, x: Value) -> list[AffineStep]:
    """The chain that ends at x. Of one on an exact value, only the scales after the last shift."""
    if x.index or not b.may_absorb(x):
        return []
    with np.errstate(all="ignore"):
        last = affine.step_of(x.node)
        steps = [] if last is None else affine.chain(b, last)
    shifts = [i for i, step in enumerate(steps) if step.shift is not None]
    is_exact = shifts and not b.context.origins.is_activation(steps[0].operand)
    return steps[shifts[-1] + 1 :] if is_exact else steps


def _without_added_zero(b: Builder, x: Value) -> Value:
    """Look through x + 0, which only clears the sign of a zero. No sum of products shows that."""
    if isinstance(x.node.op, Add) and b.may_absorb(x):
        operand, zero = x.node.inputs[0], constant(x.node.inputs[1])
        if zero and zero.size == 1 and zero.is_all(0) and keeps_shape(operand, zero):
            return operand
    return x


def _along_inputs(layer: Node, vector: Array) -> Array:
    """Shaped to multiply the weights."""
    return vector if layer.op.attr("transpose_b") else vector[:, None]


def _input_scaling(b: Builder, x: Value) -> tuple[Value, Array, Array] | None:
    """The operand, scale and shift of the chain that ends at x, if the root can take it."""
    layer, steps = b.root, _steps_before(b, x)
    if all(step.scale is None for step in steps):
        return b.decline("no constant scale comes before it that only this layer reads")
    if not (weights := layers.trained_weights(b, layer)):
        return None
    if (combined := affine.combine(steps)) is None or not _is_moderate(combined[0]):
        return b.decline("the scale or the shift before it is so extreme that digits would be lost")
    axis = next((step.axis for step in steps if step.axis), None)
    inputs = weights.shape[-1 if layer.op.attr("transpose_b") else -2]
    is_on_channels = axis == layers.channel_axis(layer) and not layer.op.attr("transpose_a")
    fits = axis is None or (is_on_channels and max(map(len, combined)) == inputs)
    if not fits:
        return b.decline("the scale before it does not go along its input channels")
    return steps[0].operand, *combined


@algebra(f"{layers.FORWARD}({affine.STEP}, const(weights))", ROUNDING)
def fold_into_next_layer(b: Builder, weights: Tensor) -> Replacement:
    """A scale before a trained layer goes into its weights; a shift too, unless the layer pads."""
    layer = b.root
    if (found := _input_scaling(b, _without_added_zero(b, layer.inputs[0]))) is None:
        return None
    x, scale, shift = found
    is_unpadded = layer.op.attr("padding") in (None, "VALID") or layers.is_pointwise(layer)
    if shift.any() and not (is_unpadded and np.abs(shift).max() <= _LARGEST_SHIFT):
        return b.decline("the shift before it is large, or would also reach the layer's padding")
    if (scaled := layers.times(b, weights, _along_inputs(layer, scale))) is None:
        return None
    result = b.apply(layer.op, x, b.const(scaled))
    if not shift.any():
        return result
    if not np.isfinite(bias := _bias(layer, weights, shift)).all():
        return None
    return b.BiasAdd(result, b.const(bias), data_format=layers.bias_format(layer))


def _bias(layer: Node, weights: Tensor, shift: Array) -> Array:
    """What the layer gives for an input that is `shift` everywhere."""
    matrix = weights.array.T if layer.op.attr("transpose_b") else weights.array
    with np.errstate(all="ignore"):
        matrix = matrix.sum(tuple(range(matrix.ndim - 2))) if matrix.ndim > 2 else matrix
        shift = np.broadcast_to(shift, len(matrix)).astype(matrix.dtype)
        if layers.is_depthwise(layer):
            return np.ravel(shift[:, None] * matrix)
        bias: Array = np.einsum("i,ij->j", shift, matrix)  # BLAS's order depends on its threads.
        return bias


@algebra(
    f"{layers.FORWARD}(once(Relu(x)), const(weights))", ROUNDING, needs=Feature.TENSORFLOW_SEMANTICS
)
def scale_across_relu(b: Builder, x: Value, weights: Tensor) -> Replacement:
    """relu(x * s + t) becomes relu(x + t / s) where s > 0, and the next layer takes that s."""
    layer = b.root
    if x.node.op.name == "BiasAdd" and layers.is_layer(x.node.inputs[0].node):
        return b.decline("no scale comes before the Relu")  # By far the most common case.
    if (found := _input_scaling(b, x)) is None or found[1].min() <= 0:
        return None
    x, scale, shift = found
    if (scaled := layers.times(b, weights, _along_inputs(layer, scale))) is None:
        return None
    if shift.any():
        x = b.BiasAdd(x, b.const(shift / scale), data_format=layers.bias_format(layer))
    return b.apply(layer.op, b.Relu(x), b.const(scaled))


def _is_layer_result(b: Builder, value: Value) -> bool:
    """Whether `fold_scale_and_shift` would take a scale that is applied to this."""
    for family in Add | BiasAdd, Reshape:
        node = value.node
        if isinstance(node.op, family) and value.has_one_use and constant(node.inputs[1]):
            value = node.inputs[0]
    layer = value.node
    is_own = layers.is_layer(layer) and b.may_absorb(value)
    return is_own and layers.trained_weights(b, layer) is not None


def _scaled_at_source(b: Builder, value: Value, scale: Tensor, depth: int = 0) -> Value | None:
    """The value times a number, which is applied where a layer can take it."""
    node = value.node
    if depth and _is_layer_result(b, value):
        return b.Mul(value, b.const(scale))
    if depth > 6 or (depth and not value.has_one_use) or not b.may_look_through(node):
        return None
    op = node.op
    count = 1 if isinstance(op, Rearrangement) else 2 if isinstance(op, BatchMatMul) else 0
    for i, x in enumerate(node.inputs[:count]):
        if x.dtype is value.dtype and (scaled := _scaled_at_source(b, x, scale, depth + 1)):
            return b.apply(op, *node.inputs[:i], scaled, *node.inputs[i + 1 :])
    return None


@algebra(f"Mul(x := once({one_of(Rearrangement, BatchMatMul)}(*_)), const(scale))", ROUNDING)
def scale_into_projection(b: Builder, x: Value, scale: Tensor) -> Replacement:
    """A scalar factor, such as attention's, goes back into the weights of its projection."""
    if scale.shape or scale.dtype not in FULL_FLOAT or not _is_moderate(scale.array):
        return None
    return _scaled_at_source(b, x, scale) or b.decline("no layer before it can take the factor")
