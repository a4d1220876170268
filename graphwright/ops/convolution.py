"""Convolutions and their gradients. Filters are [spatial..., input channels, output channels]."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from graphwright.ir import (
    Array,
    Computed,
    Inferred,
    ShapeError,
    TensorType,
    Unsupported,
    dtypes,
    shapes,
)
from graphwright.ops.numeric import FLOAT, require_finite
from graphwright.ops.registry import register
from graphwright.ops.windows import Slide, Sliding, stated_shape


class Convolution(Sliding):
    def convolve(self, x: Array, filters: Array, groups: int) -> Array:
        """Each group of input channels feeds its own share of the output channels."""
        # Kernels differ in whether they multiply the padding, and 0 * inf is NaN.
        require_finite(x, filters)
        self.require_short_sum(math.prod(filters.shape[:-1]))
        window, depth = filters.shape[:-2], filters.shape[-2]
        image = self.padded(self.working(x), window)
        grouped = self.working(filters).reshape(*window, depth, groups, -1)
        total = np.zeros((), image.dtype)
        for offset, under in self.taps(x.shape, window):
            part = image[under]
            rows = part.reshape(-1, groups, depth).swapaxes(0, 1)
            total = total + rows @ grouped[offset].swapaxes(0, 1)
        return self.rounded(total.swapaxes(0, 1).reshape(*part.shape[:-1], -1))


@register()
class Conv2D(Convolution):
    accepts: ClassVar = FLOAT | {dtypes.INT32}

    def infer(self, x: TensorType, filters: TensorType) -> Inferred:
        image, kernel = x.dims(self.rank), filters.dims(self.rank)
        return x.with_shape(self.image_shape(image[0], self.positions(image, kernel), kernel[-1]))

    def compute(self, x: Array, filters: Array) -> Computed:
        self.require_plain(x, filters)
        groups, rest = divmod(x.shape[-1], filters.shape[-2])
        if rest or filters.shape[-1] % groups:
            raise ShapeError("the channels do not divide into groups")
        return self.convolve(x, filters, groups)


@register()
class Conv3D(Conv2D):
    accepts: ClassVar = FLOAT

    def compute(self, x: Array, filters: Array) -> Computed:
        self.require_plain(x, filters)
        if x.shape[-1] != filters.shape[-2] or any(s.dilation > 1 for s in self.slides()):
            raise Unsupported("the CPU kernel has neither groups nor dilation")
        return self.convolve(x, filters, 1)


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
        self.require_plain(x, filters)
        rows, columns = self.slides()
        if rows.stride != columns.stride or x.shape[3] != filters.shape[2]:
            raise ShapeError("the strides or the channels differ")
        if rows.dilation > 1 or columns.dilation > 1:
            raise Unsupported("only some kernels honour dilations")
        return self.convolve(x, filters.reshape(*filters.shape[:2], 1, -1), x.shape[3])


@register()
class Conv2DBackpropInput(Sliding):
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
        shape, window, slides = tuple(sizes.ravel().tolist()), filters.shape[:2], self.slides()
        if sizes.shape != (4,) or shape[3] != filters.shape[2] or min(shape) < 1:
            raise Unsupported("the sizes are partial or empty, or the channels are grouped")
        if any(slide.dilation > 1 for slide in slides):
            raise Unsupported("only some kernels take dilations")
        if gradient.shape != (shape[0], *self.positions(shape, window), filters.shape[3]):
            raise ShapeError("the gradient does not have the shape of the convolution's result")
        require_finite(filters, gradient)
        self.require_short_sum(filters.size // shape[3])
        filters, gradient = self.working(filters), self.working(gradient)
        image = self.padded(np.broadcast_to(0.0, shape), window)
        for offset, under in self.taps(shape, window):
            image[under] += gradient @ filters[offset].T
        (top, _), (left, _) = map(Slide.pads, slides, shape[1:3], window)
        return self.rounded(image[:, top : top + shape[1], left : left + shape[2]])


@register()
class DepthwiseConv2dNativeBackpropInput(Sliding):
    def infer(self, sizes: TensorType, filters: TensorType, _: TensorType) -> Inferred:
        return filters.with_shape(stated_shape(sizes, 4))


@register("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter")
class FilterGradient(Sliding):
    def infer(self, x: TensorType, sizes: TensorType, _: TensorType) -> Inferred:
        return x.with_shape(stated_shape(sizes, 4))
