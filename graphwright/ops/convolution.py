"""Convolutions and their gradients. Filters are [spatial..., input channels, output channels]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from graphwright.ir import (
    Array,
    Computed,
    Inferred,
    ShapeError,
    TensorType,
    dtypes,
    shapes,
)
from graphwright.ops.caution import decline
from graphwright.ops.indices import require_small, vector
from graphwright.ops.numeric import FLOAT, require_finite
from graphwright.ops.registry import register
from graphwright.ops.windows import Slide, Sliding, stated_shape


def _by_group(rows: Array, groups: int) -> Array:
    """From [rows, taps, channels] to [groups, rows, taps * channels of a group]."""
    count, taps, channels = rows.shape
    split = rows.reshape(count, taps, groups, channels // groups).transpose(2, 0, 1, 3)
    return split.reshape(groups, count, taps * channels // groups)


def _as_rows(x: Array, lead: int) -> Array:
    """As [rows, taps, channels], where the first `lead` axes count the rows."""
    return x.reshape(math.prod(x.shape[:lead]), math.prod(x.shape[lead:-1]), x.shape[-1])


class Convolution(Sliding):
    """Each group of input channels feeds its own share of the output channels."""

    def grouped(self, filters: Sequence[int], channels: int) -> tuple[int, ...]:
        """The filter's shape as [window..., input channels of a group, groups, their outputs]."""
        if len(filters) != self.rank:
            raise ShapeError(f"the filter must have rank {self.rank}")
        *window, depth, width = filters
        if self.name.startswith("Depthwise"):
            return (*window, 1, _same_depth(depth, channels), width)
        if not depth or not channels or channels % depth or width % (channels // depth):
            raise ShapeError("the channels do not divide into groups")
        return (*window, depth, channels // depth, width // (channels // depth))

    def convolve(self, x: Array, filters: Array) -> Array:
        self.require_plain(x, filters)
        # Kernels differ in whether they multiply the padding, and 0 * inf is NaN.
        require_finite(x, filters)
        x = self.channels_last(self.working(x))
        *window, depth, groups, width = self.grouped(filters.shape, x.shape[-1])
        self.require_short_sum(math.prod(window) * depth)
        patches, filters = self.patches(x, window), self.working(filters)
        require_small(patches.shape)
        if depth == width == 1 and self.rank == 4:
            y = np.einsum("nhwijc,ijc->nhwc", patches, filters.reshape(*window, groups))
        else:
            weights = filters.reshape(math.prod(window) * depth, groups, width).swapaxes(0, 1)
            y = (_by_group(_as_rows(patches, x.ndim - 1), groups) @ weights).swapaxes(0, 1)
        return self.rounded(
            self.in_own_format(y.reshape(*patches.shape[: x.ndim - 1], groups * width))
        )

    def convolve_back(self, sizes: Array, filters: Array, gradient: Array) -> Array:
        stated = sizes.ravel().tolist()
        filters, gradient = self.working(filters), self.channels_last(self.working(gradient))
        is_partial = len(stated) == self.rank - 2
        image = (
            (len(gradient), *stated, filters.shape[-2])
            if is_partial
            else self.sizes_channels_last(stated)
        )
        *window, depth, groups, width = self.grouped(filters.shape, image[-1])
        _same_depth(gradient.shape[-1], groups * width)
        rows = _by_group(_as_rows(gradient, gradient.ndim - 1), groups)
        taps = filters.reshape(math.prod(window), depth, groups, width).transpose(0, 2, 3, 1)

        def share(tap: int) -> Array:
            part: Array = (
                gradient * taps[tap].ravel()
                if depth == width == 1
                else (rows @ taps[tap]).swapaxes(0, 1)
            )
            return part.reshape(*gradient.shape[:-1], image[-1])

        return self.rounded(self.in_own_format(self.spread(image, window, gradient, share)))


def _same_depth(size: int, expected: int) -> int:
    if size != expected:
        raise ShapeError(f"there are {size} channels, where {expected} are needed")
    return size


@register()
class Conv2D(Convolution):
    accepts: ClassVar = FLOAT | {dtypes.INT32}

    def infer(self, x: TensorType, filters: TensorType) -> Inferred:
        image, kernel = x.dims(self.rank), filters.dims(self.rank)
        return x.with_shape(self.image_shape(image[0], self.positions(image, kernel), kernel[-1]))

    def compute(self, x: Array, filters: Array) -> Computed:
        return self.convolve(x, filters)


@register()
class Conv3D(Conv2D):
    accepts: ClassVar = FLOAT

    def compute(self, x: Array, filters: Array) -> Computed:
        if x.shape[-1:] != filters.shape[-2:-1] or any(s.dilation > 1 for s in self.slides()):
            decline("the CPU kernel has neither groups nor dilation")
        return self.convolve(x, filters)


@register()
class DepthwiseConv2dNative(Convolution):
    """TensorFlow's own kernels ignore `dilations`; those of oneDNN and XLA honour them."""

    def infer(self, x: TensorType, filters: TensorType) -> Inferred:
        image, kernel, slides = x.dims(4), filters.dims(4), self.slides()
        window = kernel if all(s.dilation == 1 for s in slides) else (None, None)
        channels = shapes.product((shapes.merge(image[self.channel_axis], kernel[2]), kernel[3]))
        positions = tuple(map(Slide.positions, slides, image[self.spatial], window))
        return x.with_shape(self.image_shape(image[0], positions, channels))

    def compute(self, x: Array, filters: Array) -> Computed:
        rows, columns = self.slides()
        if rows.stride != columns.stride or rows.dilation > 1 or columns.dilation > 1:
            decline("only some kernels take unequal strides, or honour dilations")
        return self.convolve(x, filters)


@register()
class Conv2DBackpropInput(Convolution):
    """The transposed convolution."""

    def infer(self, sizes: TensorType, filters: TensorType, gradient: TensorType) -> Inferred:
        batch = gradient.dims(4)[0]
        if sizes.shape == (2,):
            # Height and width alone. With groups, kernels disagree about the channels.
            return filters.with_shape(self.image_shape(batch, stated_shape(sizes, 2), None))
        stated = stated_shape(sizes, 4)
        return filters.with_shape((batch if stated[0] is None else stated[0], *stated[1:]))

    def compute(self, sizes: Array, filters: Array, gradient: Array) -> Computed:
        self.require_plain(filters, gradient)
        shape = sizes.ravel().tolist()
        if sizes.shape != (4,) or shape[3:] != [*filters.shape[2:3]] or min(shape) < 1:
            decline("the sizes are partial or empty, or the channels are grouped")
        if any(slide.dilation > 1 for slide in self.slides()):
            decline("only some kernels take dilations")
        require_finite(filters, gradient)
        self.require_short_sum(filters.size // max(filters.shape[-2], 1))
        return self.convolve_back(sizes, filters, gradient)


@register("DepthwiseConv2dNativeBackpropInput", "Conv3DBackpropInputV2")
class InputGradient(Convolution):
    def infer(self, sizes: TensorType, filters: TensorType, _: TensorType) -> Inferred:
        return filters.with_shape(stated_shape(sizes, self.rank))

    def run(self, sizes: Array, filters: Array, gradient: Array) -> Computed:
        return self.convolve_back(sizes, filters, gradient)


@register("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter", "Conv3DBackpropFilterV2")
class FilterGradient(Convolution):
    def infer(self, x: TensorType, sizes: TensorType, _: TensorType) -> Inferred:
        return x.with_shape(stated_shape(sizes, self.rank))

    def run(self, x: Array, sizes: Array, gradient: Array) -> Computed:
        x, gradient = (self.channels_last(self.working(each)) for each in (x, gradient))
        *window, depth, groups, width = self.grouped(vector(sizes), x.shape[-1])
        patches, lead = self.patches(x, window), x.ndim - 1
        if gradient.shape != (*patches.shape[:lead], groups * width):
            raise ShapeError("the gradient does not have the shape of the result")
        if depth == width == 1 and self.rank == 4:
            total = np.einsum("nhwijc,nhwc->ijc", patches, gradient)
        else:
            left, right = (_by_group(_as_rows(each, lead), groups) for each in (patches, gradient))
            total = (left.swapaxes(1, 2) @ right).swapaxes(0, 1)
        return self.rounded(total.reshape(vector(sizes)))
