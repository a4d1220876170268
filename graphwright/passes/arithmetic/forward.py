"""Moves scales and shifts into the weights of a later layer, or of one further back."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Node, Tensor, Value
from graphwright.passes.arithmetic import affine, layers
from graphwright.passes.arithmetic.affine import Step
from graphwright.rewrite import ROUNDING, Builder, Feature, Replacement, algebra, constant

_LAYER = f"({' | '.join(layers.FORWARD)})"
_MOVES = ("Reshape", "Transpose", "Squeeze", "ExpandDims")
_LARGEST_SHIFT = 32
"""In units of the normalized input. The product and the new bias cancel by about this much."""


def _is_moderate(scale: Array) -> bool:
    return bool(np.abs(scale).min() > 1e-6 and np.abs(scale).max() < 1e6)


def _steps_before(b: Builder, x: Value) -> list[Step]:
    """The chain that ends at x. Of one on an exact value, only the scales after the last shift."""
    if x.index or not x.has_one_use or not b.may_look_through(x.node):
        return []
    with np.errstate(all="ignore"):
        last = affine.step_of(x.node)
        steps = [] if last is None else affine.chain(b.root, last)
    shifts = [i for i, step in enumerate(steps) if step.shift is not None]
    is_exact = shifts and not b.context.origins.is_activation(steps[0].operand)
    return steps[shifts[-1] + 1 :] if is_exact else steps


def _without_added_zero(b: Builder, x: Value) -> Value:
    """x + 0 only clears the sign of a zero, which no sum of products shows."""
    if x.node.op.name in ("Add", "AddV2") and x.has_one_use and b.may_look_through(x.node):
        operand, other = x.node.inputs
        zero = constant(other)
        if (
            zero is not None
            and zero.is_all(0)
            and zero.size == 1
            and len(zero.shape) <= (operand.type.rank or 0)
        ):
            return operand
    return x


def _along_inputs(layer: Node, vector: Array) -> Array:
    """Shaped to multiply the weights."""
    return vector if layer.op.attr("transpose_b") else vector[:, None]


def _fits(layer: Node, steps: list[Step], weights: Tensor, size: int) -> bool:
    axis = next((step.axis for step in steps if step.axis), None)
    inputs = weights.shape[-1 if layer.op.attr("transpose_b") else -2]
    is_on_channels = axis == layers.channel_axis(layer) and not layer.op.attr("transpose_a")
    return axis is None or (is_on_channels and size == inputs)


@algebra(f"{_LAYER}({affine.STEP}(*_), const(_))", ROUNDING)
def fold_into_next_layer(b: Builder) -> Replacement:
    """layer(x * scale + shift). Padding would not get the shift, so it allows only a scale."""
    layer = b.root
    steps = _steps_before(b, _without_added_zero(b, layer.inputs[0]))
    if all(s.scale is None for s in steps) or not (weights := layers.trained_weights(b, layer)):
        return None
    combined = affine.combine(steps)
    if combined is None or not _fits(layer, steps, weights, max(map(len, combined))):
        return None
    scale, shift = combined
    scaled = layers.times(weights, _along_inputs(layer, scale)) if _is_moderate(scale) else None
    if scaled is None:
        return None
    if not shift.any():
        return b.apply(layer.op, steps[0].operand, b.const(scaled))
    is_unpadded = layer.op.attr("padding") in (None, "VALID") or layers.is_pointwise(layer)
    if (
        not is_unpadded
        or np.abs(shift).max() > _LARGEST_SHIFT
        or not np.isfinite(bias := _bias(layer, weights, shift)).all()
    ):
        return None
    layout = "NHWC" if layers.channel_axis(layer) == -1 else "NCHW"
    return b.BiasAdd(
        b.apply(layer.op, steps[0].operand, b.const(scaled)), b.const(bias), data_format=layout
    )


def _bias(layer: Node, weights: Tensor, shift: Array) -> Array:
    """What the layer gives for an input that is `shift` everywhere."""
    matrix = weights.array.T if layer.op.attr("transpose_b") else weights.array
    with np.errstate(all="ignore"):
        matrix = matrix.sum(tuple(range(matrix.ndim - 2))) if matrix.ndim > 2 else matrix
        shift = np.broadcast_to(shift, len(matrix)).astype(matrix.dtype)
        if layer.op.name == "DepthwiseConv2dNative":
            return np.ravel(shift[:, None] * matrix)
        bias: Array = np.einsum("i,ij->j", shift, matrix)  # BLAS's order depends on its threads.
        return bias


@algebra(f"{_LAYER}(once(Relu(x)), const(_))", ROUNDING, needs=Feature.TENSORFLOW_SEMANTICS)
def scale_across_relu(b: Builder, x: Value) -> Replacement:
    """relu(x * s + t) = relu(x + t / s) * s where s > 0, and the next layer takes that s."""
    layer = b.root
    if x.node.op.name == "BiasAdd" and x.node.inputs[0].node.op.name in layers.LAYERS:
        return None  # By far the most common case, with nothing to gain.
    steps = _steps_before(b, x)
    if all(s.scale is None for s in steps) or not (weights := layers.trained_weights(b, layer)):
        return None
    combined = affine.combine(steps)
    if combined is None or not _fits(layer, steps, weights, max(map(len, combined))):
        return None
    scale, shift = combined
    if scale.min() <= 0 or not _is_moderate(scale):
        return None
    if (scaled := layers.times(weights, _along_inputs(layer, scale))) is None:
        return None
    x = steps[0].operand
    if shift.any():
        layout = "NHWC" if layers.channel_axis(layer) == -1 else "NCHW"
        x = b.BiasAdd(x, b.const(shift / scale), data_format=layout)
    return b.apply(layer.op, b.Relu(x), b.const(scaled))


def _is_layer_result(b: Builder, value: Value) -> bool:
    """Whether `fold_scale_and_shift` would take a scale that is applied to this."""
    for names in ("BiasAdd", "Add", "AddV2"), ("Reshape",):
        if value.node.op.name in names and value.has_one_use and constant(value.node.inputs[1]):
            value = value.node.inputs[0]
    layer = value.node
    is_layer = layer.op.name in layers.LAYERS and value.has_one_use and b.may_look_through(layer)
    return is_layer and layers.trained_weights(b, layer) is not None


def _scaled_at_source(b: Builder, value: Value, scale: Tensor, depth: int = 0) -> Value | None:
    """The value times a number, which is applied where a layer can take it."""
    node = value.node
    if depth and _is_layer_result(b, value):
        return b.Mul(value, b.const(scale))
    if depth > 6 or (depth and not value.has_one_use) or not b.may_look_through(node):
        return None
    count = 1 if node.op.name in _MOVES else 2 if node.op.name.startswith("BatchMatMul") else 0
    for i, operand in enumerate(node.inputs[:count]):
        if scaled := _scaled_at_source(b, operand, scale, depth + 1):
            return b.apply(node.op, *node.inputs[:i], scaled, *node.inputs[i + 1 :])
    return None


@algebra(
    f"Mul(x := once(({' | '.join(_MOVES)} | BatchMatMul | BatchMatMulV2)(*_)), const(scale))",
    ROUNDING,
)
def scale_into_projection(b: Builder, x: Value, scale: Tensor) -> Replacement:
    """As attention scales its queries, or their products with the keys."""
    if scale.shape or scale.dtype not in layers.FLOATS or not _is_moderate(scale.array):
        return None
    return _scaled_at_source(b, x, scale)
