"""What rules know of layers: products and convolutions whose second operand holds the weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphwright.ir import Array, Node, Op, Tensor, Value, dtypes
from graphwright.rewrite import Builder, Feature, constant

FLOATS = (dtypes.FLOAT32, dtypes.FLOAT64)
FORWARD = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul")
TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
LAYERS = (*FORWARD, *TRANSPOSED)
Margins = Sequence[tuple[int, int]]
"""Before and after each spatial axis."""
_SMALLEST_HIDING_BIAS = 1e-12
"""A denormal weight adds less than its last bit, for any input up to 1e18."""


def channel_axis(layer: Node) -> int:
    """Counted from the end."""
    layout = layer.op.attr("data_format") or "NHWC"
    return 1 - len(layout) if layout.startswith("NC") else -1


def spatial_axes(op: Op) -> list[int]:
    return [axis for axis, letter in enumerate(op.attr("data_format")) if letter not in "NC"]


def spatial(op: Op, name: str) -> list[int]:
    """The entries of `strides`, `dilations` or `ksize` for the spatial axes."""
    values = op.attr(name) or (1,) * 5
    return [values[axis] if axis < len(values) else 0 for axis in spatial_axes(op)]


def is_own(b: Builder, weights: Value) -> bool:
    """Each signature may have a copy of the one layer that reads them."""
    return (
        not weights.node.role and sum(weights.users.values()) <= b.context.workspace.max_weight_uses
    )


def own_weights(b: Builder, layer: Node) -> Tensor | None:
    """Weights that may be replaced. Shared or compactly stored ones would be copied out."""
    source = layer.inputs[1]
    weights = constant(source)
    if weights is None or weights.dtype not in FLOATS or not weights.size:
        return None
    if len(weights.shape) != len(layer.op.attr("data_format") or "NC"):
        return None
    grows = not is_own(b, source) or weights.stored_bytes < weights.size
    return (
        None if grows and weights.size > b.context.workspace.options.fold_limit // 64 else weights
    )


def trained_weights(b: Builder, layer: Node) -> Tensor | None:
    """Weights that may be rounded again. Hand-written ones can give exact sums, and must stay."""
    weights = own_weights(b, layer)
    return weights if weights and b.context.origins.is_trained_layer(layer) else None


def times(weights: Tensor, scale: Array, bias: Array | float = 0) -> Tensor | None:
    """The scaled weights, unless one overflows, or underflows where no bias hides that."""
    dtype = weights.array.dtype
    try:
        with np.errstate(all="raise"):
            return Tensor.of(weights.array * scale.astype(dtype))
    except FloatingPointError:
        pass
    # Weight decay leaves nearly denormal weights in the dead channels of real networks.
    with np.errstate(all="ignore"):
        scaled, smallest = (weights.array * scale).astype(dtype), np.finfo(dtype).tiny
    is_lost = (np.abs(scaled) < smallest) & (np.abs(weights.array) >= smallest) & (scale != 0)
    is_missed = is_lost & (np.abs(bias) < _SMALLEST_HIDING_BIAS)
    return Tensor.of(scaled) if np.isfinite(scaled).all() and not is_missed.any() else None


def with_weights(b: Builder, layer: Node, weights: Tensor) -> Value:
    return b.apply(layer.op, layer.inputs[0], b.const(weights), *layer.inputs[2:])


def is_pointwise(layer: Node) -> bool:
    """Whether it is a convolution that maps each position alone, and pads nothing."""
    if layer.op.name not in ("Conv2D", "Conv3D") or layer.op.attr("padding") == "EXPLICIT":
        return False
    window = layer.inputs[1].type.shape
    return window is not None and len(window) > 2 and set(window[:-2]) == {1}


def same_margins(size: object, extent: int, stride: int) -> tuple[int, int] | None:
    """What SAME pads an axis with, for a window that spans `extent`."""
    if stride != 1 and not isinstance(size, int):
        return None
    left_over = size % stride if isinstance(size, int) else 0
    total = max(extent - (left_over or stride), 0)
    return total // 2, total - total // 2


def margins_of(op: Op, x: Value, window: Sequence[int]) -> Margins | None:
    axes = spatial_axes(op)
    if op.attr("padding") == "EXPLICIT":
        stated = op.attr("explicit_paddings")
        is_valid = len(stated) == 2 * len(axes) + 4
        return [(stated[2 * axis], stated[2 * axis + 1]) for axis in axes] if is_valid else None
    if op.attr("padding") == "VALID":
        return [(0, 0)] * len(axes)
    return _same(op, x, window)


def _same(op: Op, x: Value, window: Sequence[int]) -> Margins | None:
    shape, found = x.type.shape, []
    steps = zip(
        spatial_axes(op), window, spatial(op, "strides"), spatial(op, "dilations"), strict=False
    )
    for axis, size, stride, dilation in steps:
        known = shape[axis] if shape and axis < len(shape) else None
        if stride < 1 or (pair := same_margins(known, (size - 1) * dilation + 1, stride)) is None:
            return None
        found.append(pair)
    return found


def padded(b: Builder, op: Op, x: Value, window: Sequence[int], margins: Margins) -> Op | None:
    """The convolution with these margins, if the target has a way to say so."""
    attrs = {key: value for key, value in op.attrs.items() if key != "explicit_paddings"}
    ops, margins = b.context.workspace.ops, list(margins)
    if not any(map(any, margins)):
        return ops.get(op.name, attrs | {"padding": "VALID"})
    if margins == _same(op, x, window):
        return ops.get(op.name, attrs | {"padding": "SAME"})
    # Converters do not all take EXPLICIT, nor does oneDNN for a depthwise convolution.
    if not b.context.target.has(Feature.EXPLICIT_PADDING) or op.name != "Conv2D":
        return None
    if not has_positions(op, x):
        return None
    listed = tuple(size for pair in for_each_axis(op, margins) for size in pair)
    return ops.get(op.name, attrs | {"padding": "EXPLICIT", "explicit_paddings": listed})


def has_positions(op: Op, x: Value) -> bool:
    """Whether no spatial size can be 0. Kernels that pad an empty image may end the process."""
    shape = x.type.shape or ()
    sizes = (shape[axis] if axis < len(shape) else None for axis in spatial_axes(op))
    return all(isinstance(size, int) and size > 0 for size in sizes)


def for_each_axis(op: Op, margins: Margins) -> list[tuple[int, int]]:
    given = dict(zip(spatial_axes(op), margins, strict=True))
    return [given.get(axis, (0, 0)) for axis in range(len(op.attr("data_format")))]


def convolve(
    b: Builder, op: Op, x: Value, weights: Value, window: Sequence[int], margins: Margins
) -> Value:
    """With a Pad before it, where the op cannot state the margins."""
    if direct := padded(b, op, x, window, margins):
        return b.apply(direct, x, weights)
    valid = padded(b, op, x, window, [(0, 0)] * len(margins))
    assert valid is not None
    return b.apply(valid, b.Pad(x, b.indices(for_each_axis(op, margins))), weights)
