"""Convolutions, forward and transposed."""

from __future__ import annotations

from typing import Any

from graphwright.ir import Unsupported, dtypes, shapes
from graphwright.onnx import windows
from graphwright.onnx.arrays import Sizes, element, full, made_by, reshape, transpose, vector
from graphwright.onnx.table import Site, lowers
from graphwright.onnx.values import Traced, emit
from graphwright.onnx.windows import length, with_channels_first
from graphwright.ops import names_of
from graphwright.ops.convolution import Convolution, ForwardConvolution, InputGradient


def _filters(op: Convolution, filters: Traced, channels: Any) -> tuple[Traced, dict[str, Any]]:
    """Give a filter as [outputs, inputs of a group, window...], and the attributes that follow."""
    stored = made_by(filters, "DequantizeLinear")
    if stored and (levels := stored.operands[0]) and levels.dtype is dtypes.INT8:
        # Engines fuse a layer only if it reads the levels' operator directly.
        levels, attrs = _filters(op, levels, channels)
        return emit.DequantizeLinear(levels, *stored.operands[1:], axis=0), attrs
    *window, depth, width = (length(filters, axis) for axis in range(op.rank))
    strides, dilations, _ = zip(*op.dimensions(), strict=True)
    attrs = {"strides": strides, "dilations": dilations, "group": 1}
    if op.is_depthwise:
        attrs["group"] = depth if isinstance(depth, int) else channels
        if not isinstance(attrs["group"], int):
            raise Unsupported("the number of its channels is not known")
        filters = reshape(filters, [*window, 1, depth * width])
    elif isinstance(depth, int) and isinstance(channels, int) and depth:
        attrs["group"] = channels // depth
    if all(isinstance(k, int) for k in window):
        attrs["kernel_shape"] = window
    return transpose(filters, [op.rank - 1, op.rank - 2, *range(op.rank - 2)]), attrs


def _convolve(op: Convolution, x: Traced, filters: Traced, bias: Traced | None) -> Traced:
    filters, attrs = _filters(op, filters, x.shape[1])
    window, dimensions = [length(filters, axis) for axis in range(2, op.rank)], op.dimensions()
    pads = windows.pads_for(x, dimensions, window)
    if windows.is_static(pads) and (found := windows.without_zeros(x)):
        x, pads = found[0], windows.summed(found[1], pads)
    stated = windows.padding_attribute(pads, dimensions, window)
    return emit.Conv(x if stated else windows.padded(x, pads), filters, bias, **attrs, **stated)


def _convolve_back(
    op: Convolution, wanted: Sizes, filters: Traced, x: Traced, bias: Traced | None
) -> Traced:
    """Spread each position over a window, and cut off what the forward op would have padded."""
    places = range(2) if wanted.shape == (2,) else op.spatial_axes
    channels = filters.shape[-2] if wanted.shape == (2,) else element(wanted, op.channel_axis)
    filters, attrs = _filters(op, filters, channels)
    pads, extras, starts, stops = [], [], [], []
    for axis, (place, dimension) in enumerate(zip(places, op.dimensions(), strict=True), 2):
        count, window, stride = element(wanted, place), length(filters, axis), dimension.stride
        starts.append(windows.pads_along(dimension, count, window)[0])
        stops.append(starts[-1] + count)
        given, dim = x.shape[axis], wanted.type.items and wanted.type.items[place]
        if dim and shapes.unwrapped(dim) == shapes.unwrapped(shapes.product((given, stride))):
            given, count = 1, stride  # Any multiple of the stride has the same padding.
        if all(isinstance(each, int) for each in (given, count, window)):
            before = dimension.pads(count, window)[0]
            after = (given - 1) * stride + dimension.extent(window) - before - count  # type: ignore[operator]
            pads.append((before, max(after, 0)))
            extras.append(max(-after, 0))
    if len(pads) == len(places):
        attrs |= {"pads": windows.flat(pads), "output_padding": extras if any(extras) else None}
        return emit.ConvTranspose(x, filters, bias, **attrs)
    extras = [stride - 1 for stride in attrs["strides"]]
    whole = emit.ConvTranspose(x, filters, bias, output_padding=extras, **attrs)
    return emit.Slice(whole, vector(*starts), vector(*stops), list(range(2, op.rank)))


def _layer(at: Site, op: Convolution, *operands: Traced, bias: Traced | None = None) -> Traced:
    if (numbers := shapes.all_ints(at.type.shape)) and 0 in numbers:
        return full(vector(*numbers), 0, at.dtype)
    if isinstance(op, ForwardConvolution):
        x, filters = operands
        return with_channels_first(
            op.is_channels_first, x, lambda image: _convolve(op, image, filters, bias)
        )
    wanted, filters, x = vector(operands[0]), *operands[1:]
    return with_channels_first(
        op.is_channels_first, x, lambda image: _convolve_back(op, wanted, filters, image, bias)
    )


@lowers(*names_of(ForwardConvolution, InputGradient))
def _convolution(at: Site, *operands: Traced) -> Traced:
    return _layer(at, at.op, *operands)


@lowers("BiasedConvolution")
def _with_bias(at: Site, *operands: Traced) -> Traced:
    return _layer(at, at.op.layer, *operands[:-1], bias=operands[-1])
