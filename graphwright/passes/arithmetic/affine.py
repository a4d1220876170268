"""Merges a chain of per-channel scales and shifts, such as a batch norm, into the layer before it.

The whole chain is taken at once, from its last node, so each filter is multiplied only once.

`(x - mean) * scale` keeps every digit of an exact x, and `x * scale + shift` does not. So shifts
are merged only for a trained layer's results, which have a rounding error of that size already.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from graphwright.ir import Array, Node, Tensor, Value
from graphwright.ops.convolution import TransposedConvolution
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.passes.arithmetic import layers
from graphwright.passes.constant_folding.quantized import dequantized
from graphwright.rewrite import (
    ROUNDING,
    Builder,
    Feature,
    Replacement,
    algebra,
    constant,
    may_look_through,
)
from graphwright.rewrite.patterns import Pattern

STEP = "(Mul | RealDiv | Add | Sub | BiasAdd | FusedBatchNorm)(_, const(_), *_)"
"""The pattern of a node that may be a scale, a shift or both."""
_STEP_OPS = Pattern(STEP).roots or ()
_NO_LAYER = "no product or convolution comes directly before it"
_LARGEST = 1e30
_LARGEST_SHIFT = 2**8
"""Scaled like the result. The product and the merged shift cancel by about this much."""
_LARGEST_MEAN, _SAMPLE_SIZE = 2**10, 2**14
"""Relative to the largest of the first weights. Pixels up to 255 stay below it."""
_EPSILON_SHARE = 2.0**-12
_MAX_CHANNELS = 2**20
_FOLDED_AT_LOAD_BYTES = 10 * 2**20
"""The default of a session's `max_folded_constant_in_bytes`."""


class AffineStep(NamedTuple):
    """operand * scale + shift. Each is a number, or a vector along `axis`, counted from the end."""

    operand: Value
    scale: Array | None
    shift: Array | None
    axis: int | None


def step_of(node: Node) -> AffineStep | None:
    """The scale and shift that the node applies, if that is all that it does."""
    name = node.op.name
    if name not in _STEP_OPS:
        return None
    if node.op.elementwise:
        return _binary_step(node)
    x, *parameters = node.inputs
    rank = x.type.rank or node.outputs[0].type.rank
    tensors = [t for t in map(constant, parameters) if t and 0 < t.size < _MAX_CHANNELS]
    vectors = [tensor.array.astype(np.float64) for tensor in tensors]
    if rank is None or len(vectors) < len(parameters):
        return None
    if any(v.ndim != 1 or v.shape != vectors[0].shape for v in vectors):
        return None
    axis = 1 - rank if node.op.is_channels_first else -1
    if name == "BiasAdd":
        return AffineStep(x, None, vectors[0], axis)
    if node.op.attr("is_training") or node.role or any(v.users for v in node.outputs[1:]):
        return None
    gain, offset, mean, variance = vectors
    scale = gain / np.sqrt(variance + node.op.attr("epsilon"))
    return AffineStep(x, scale, offset - mean * scale, axis)


def _binary_step(node: Node) -> AffineStep | None:
    name = node.op.name
    x, other = node.inputs
    c = constant(other)
    if c is None and node.op.commutative:
        x, c = other, constant(x)
    rank = x.type.rank
    if c is None or len(c.shape) > (rank or 0) or not 0 < c.size < _MAX_CHANNELS:
        return None
    axes = [axis - len(c.shape) for axis, size in enumerate(c.shape) if size != 1]
    if len(axes) > 1 or (axes and x.type.shape and x.type.shape[axes[0]] != c.size):
        return None
    vector, axis = c.array.reshape(-1).astype(np.float64), axes[0] if axes else None
    if name == "Mul":
        return AffineStep(x, vector, None, axis)
    if name == "RealDiv":
        # Only a normalization, (x - mean) / deviation, may have its reciprocal rounded.
        return AffineStep(x, 1 / vector, None, axis) if axis and x.node.op.name == "Sub" else None
    # Adding a number is the user's own arithmetic, unless there is just one channel.
    if axis is None and not (c.shape and x.type.shape and x.type.shape[-1] == 1):
        return None
    return AffineStep(x, None, -vector if name == "Sub" else vector, axis or -1)


def chain(b: Builder, first: AffineStep) -> list[AffineStep]:
    """The steps that end with this one, in order; nothing else reads their inner results."""
    steps, axis = [first], first.axis
    while b.may_absorb(value := steps[-1].operand):
        step = None if value.index else step_of(value.node)
        if step is None or (axis and step.axis and step.axis != axis):
            break
        steps.append(step)
        axis = axis or step.axis
    return steps[::-1]


def _is_continued(root: Node, step: AffineStep) -> bool:
    reader = root.outputs[0].sole_user
    if not (reader and may_look_through(reader, reader) and may_look_through(root, reader)):
        return False
    if (later := step_of(reader)) is None or later.operand is not root.outputs[0]:
        return False
    return None in (step.axis, later.axis) or step.axis == later.axis


@algebra(STEP, ROUNDING)
def fold_scale_and_shift(b: Builder) -> Replacement:
    """Scales and shifts by channel, such as a batch norm, go into the layer before them."""
    root = b.root
    if b.type.dtype not in FULL_FLOAT:
        return None
    with np.errstate(all="ignore"):
        last = step_of(root)
        if last is None:
            return b.decline(
                "it is no constant scale or shift by channel, of an operand of known rank"
            )
        if _is_continued(root, last):
            return b.decline("it is a step of a longer chain, which is judged at its last node")
        steps = chain(b, last)
        source = steps[0].operand
        if len(steps) == 1 and last.scale is None:
            return b.decline("a lone shift has no scale to merge with")
        if len(steps) == 1 and not layers.is_layer(source.node):
            return b.decline(_NO_LAYER)
    if (combined := combine(steps)) is None or _has_large_mean(steps):
        return b.decline("merging shifts of such different sizes would lose digits")
    axis = next((step.axis for step in steps if step.axis), None)
    return _into_layer(b, steps, *combined, axis) or _as_two_ops(b, steps, *combined, axis)


def combine(steps: list[AffineStep]) -> tuple[Array, Array] | None:
    """The one scale and shift that do the same as the steps, unless that would lose digits."""
    vectors = (v for step in steps for v in (step.scale, step.shift) if v is not None)
    if len({vector.size for vector in vectors} - {1}) > 1:
        return None
    scale, shift, reach = np.ones(1), np.zeros(1), np.zeros(1)
    with np.errstate(all="ignore"):
        for step in steps:
            if step.scale is not None:
                scale, shift, reach = (each * step.scale for each in (scale, shift, reach))
            if step.shift is not None:
                if _is_epsilon(step.shift, shift):
                    return None
                shift = shift + step.shift
                reach = np.maximum(np.abs(reach), np.abs(shift))
    is_moderate = np.abs(scale).max() < _LARGEST and np.abs(reach).max() <= _LARGEST_SHIFT
    return (scale, shift) if is_moderate else None


def _is_epsilon(shift: Array, earlier: Array) -> bool:
    """Whether it only counts where the earlier shift has cancelled, and would vanish in that."""
    is_absorbed = np.abs(shift) < np.abs(earlier) * _EPSILON_SHARE
    return bool(is_absorbed.any() and shift.any() and (is_absorbed | (earlier * shift == 0)).all())


def _into_layer(
    b: Builder, steps: list[AffineStep], scale: Array, shift: Array, axis: int | None
) -> Value | None:
    result, layer = steps[0].operand, steps[0].operand.node
    if not layers.is_layer(layer) or not may_look_through(layer, b.root):
        return b.decline(_NO_LAYER)
    shape = result.type.shape
    channels = shape[layers.channel_axis(layer)] if shape else None
    if axis not in (None, layers.channel_axis(layer)) or not isinstance(channels, int):
        return b.decline("it is not known to go along the channels of the layer before it")
    if {scale.size, shift.size} - {1, channels}:
        return None
    if not b.context.origins.is_trained_layer(layer):
        return b.decline(layers.NOT_TRAINED)
    scale, shift = (v if len(v) == channels else v.repeat(channels) for v in (scale, shift))
    if any(step.scale is not None for step in steps):
        if (weights := _scaled_weights(b, layer, scale, shift)) is None:
            return None
        result = b.apply(layer.op, layer.inputs[0], weights, *layer.inputs[2:])
    if not any(step.shift is not None for step in steps):
        return result
    return b.BiasAdd(result, b.const(shift), data_format=layers.bias_format(layer))


def _has_large_mean(steps: list[AffineStep]) -> bool:
    """Whether a shift before the scales tells of a layer with large inputs that lie close."""
    layer = steps[0].operand.node
    source = layer.inputs[1] if layers.is_layer(layer) else None
    weights = (constant(source) or dequantized(source)) if source else None
    if weights is None or weights.stored is None or steps[0].scale is not None:
        return False
    leading = itertools.takewhile(lambda step: step.scale is None, steps)
    mean = max(np.abs(step.shift).max() for step in leading if step.shift is not None)
    return bool(0 < _LARGEST_MEAN * np.abs(weights.stored[:_SAMPLE_SIZE]).max(initial=0) < mean)


def _scaled_weights(b: Builder, layer: Node, scale: Array, shift: Array) -> Value | None:
    own = layers.own_weights(b, layer)
    weights = own or _quantized_weights(b, layer)
    if weights is None:
        return None
    if not layer.outputs[0].has_one_use:
        return b.decline("the layer before it has another reader, or is an output")
    if layers.is_depthwise(layer):
        scale, shift = scale.reshape(weights.shape[2:]), shift.reshape(weights.shape[2:])
    elif layer.op.attr("transpose_b") or isinstance(layer.op, TransposedConvolution):
        if weights.shape[-2] != len(scale):  # The channels are in groups.
            return None
        scale, shift = scale[:, None], shift[:, None]
    if (scaled := layers.times(b, weights, scale, shift)) is None:
        return None
    return b.const(scaled) if own else b.Mul(layer.inputs[1], b.const(scale))


def _quantized_weights(b: Builder, layer: Node) -> Tensor | None:
    """Weights that stay quantized in the file, and that TensorFlow scales as it loads them."""
    source = layer.inputs[1]
    size = source.type.size
    is_folded = isinstance(size, int) and 0 < 4 * size <= _FOLDED_AT_LOAD_BYTES
    fits = is_folded and source.type.rank == layer.outputs[0].type.rank
    return (
        dequantized(source) if fits and b.context.target.has(Feature.TENSORFLOW_SEMANTICS) else None
    )


def _as_two_ops(
    b: Builder, steps: list[AffineStep], scale: Array, shift: Array, axis: int | None
) -> Value | None:
    """If the layer cannot take it, a normalization still needs only one Mul and one Add."""
    scales = any(step.scale is not None for step in steps)
    shifts = any(step.shift is not None for step in steps)
    if axis is None or not (scales and shifts) or len(steps) < 3:
        return None
    source = steps[0].operand
    if np.abs(scale).min() < 1 / _LARGEST or not b.context.origins.is_trained_layer(source.node):
        return None
    shape = (-1,) + (1,) * (-axis - 1)
    scaled = b.Mul(source, b.const(scale.reshape(shape)))
    return b.AddV2(scaled, b.const(shift.reshape(shape)))
