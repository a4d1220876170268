"""Convolutions and their gradients. Filters are [spatial..., input channels, output channels]."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Unsupported, dtypes, shapes
from graphwright.ir.shapes import ShapeError, TensorType
from graphwright.ir.sizes import Types, count_of, elements
from graphwright.ir.traits import ALLOW, SUM, Outputs, Ports
from graphwright.ops.families import Contraction, Layer
from graphwright.ops.indices import require_small, vector
from graphwright.ops.numeric import FLOAT, require_finite
from graphwright.ops.registry import derive, make, register
from graphwright.ops.strict import decline
from graphwright.ops.windows import Sliding, WindowDimension, stated_shape


def _by_group(rows: Array, groups: int) -> Array:
    """From [rows, taps, channels] to [groups, rows, taps * channels of a group]."""
    count, taps, channels = rows.shape
    split = rows.reshape(count, taps, groups, channels // groups).transpose(2, 0, 1, 3)
    return split.reshape(groups, count, taps * channels // groups)


def _as_rows(x: Array, lead: int) -> Array:
    """As [rows, taps, channels], where the first `lead` axes count the rows."""
    return x.reshape(math.prod(x.shape[:lead]), math.prod(x.shape[lead:-1]), x.shape[-1])


class Convolution(Sliding, Contraction):
    """A convolution or one of its gradients. Each group of input channels has its own outputs."""

    precision = ALLOW
    may_alias_operand = False
    is_depthwise: ClassVar[bool] = False

    def grouped(self, filters: Sequence[int], channels: int) -> tuple[int, ...]:
        """Give the filter's shape as [window..., inputs of a group, groups, outputs of a group]."""
        if len(filters) != self.rank:
            raise ShapeError(f"the filter must have rank {self.rank}")
        *window, depth, width = filters
        if self.is_depthwise:
            return (*window, 1, _same_depth(depth, channels), width)
        if not depth or not channels or channels % depth or width % (channels // depth):
            raise ShapeError("the channels do not divide into groups")
        return (*window, depth, channels // depth, width // (channels // depth))

    def _multiply_adds(self, image: TensorType, filters: TensorType) -> int:
        """Each element of the forward op's result takes the filter's other axes."""
        return elements(image) * count_of((filters.shape or ())[: -2 if self.is_depthwise else -1])

    def convolve(self, x: Array, filters: Array) -> Array:
        """Convolve an image with a filter."""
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
        y = y.reshape(*patches.shape[: x.ndim - 1], groups * width)
        return self.rounded(self.in_own_format(y))

    def convolve_back(self, sizes: Array, filters: Array, gradient: Array) -> Array:
        """Compute the gradient of an image of these sizes."""
        stated = sizes.ravel().tolist()
        filters, gradient = self.working(filters), self.channels_last(self.working(gradient))
        if len(stated) == self.rank - 2:
            image = (len(gradient), *stated, filters.shape[-2])
        else:
            image = self.sizes_channels_last(stated)
        *window, depth, groups, width = self.grouped(filters.shape, image[-1])
        _same_depth(gradient.shape[-1], groups * width)
        rows = _by_group(_as_rows(gradient, gradient.ndim - 1), groups)
        taps = filters.reshape(math.prod(window), depth, groups, width).transpose(0, 2, 3, 1)

        def share(tap: int) -> Any:
            if depth == width == 1:
                return gradient * taps[tap].ravel()
            return (rows @ taps[tap]).swapaxes(0, 1).reshape(*gradient.shape[:-1], image[-1])

        return self.rounded(self.in_own_format(self.spread(image, window, gradient, share)))


def _same_depth(size: int, expected: int) -> int:
    if size != expected:
        raise ShapeError(f"there are {size} channels, where {expected} are needed")
    return size


class ForwardConvolution(Convolution, Layer):
    """A convolution of an image with a filter."""

    ports = Ports(exact=False)

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        return self._multiply_adds(output, inputs[1])

    def infer(self, x: TensorType, filters: TensorType) -> Inferred:
        image, kernel = x.dims(self.rank), filters.dims(self.rank)
        return x.with_shape(self.image_shape(image[0], self.positions(image, kernel), kernel[-1]))


@register()
class Conv2D(ForwardConvolution):
    accepts = FLOAT | {dtypes.INT32}

    def compute(self, x: Array, filters: Array) -> Computed:
        return self.convolve(x, filters)


@register()
class Conv3D(ForwardConvolution):
    def compute(self, x: Array, filters: Array) -> Computed:
        if x.shape[-1:] != filters.shape[-2:-1] or any(s.dilation > 1 for s in self.dimensions()):
            decline("the CPU kernel has neither groups nor dilation")
        return self.convolve(x, filters)


@register()
class Conv(ForwardConvolution):
    """Conv2D or Conv3D, as the length of `strides` says, with its own names for the layouts."""

    has_onednn_kernel = False

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def stated_rank(self) -> int:
        return self.rank

    @property
    def channel_axis(self) -> int:
        return 1 if self.is_channels_first else self.rank - 1

    def format_name(self, rank: int, channels_first: bool) -> str:
        return "CHANNELS_FIRST" if channels_first else "CHANNELS_LAST"

    def check_attributes(self) -> None:
        if self.rank not in (4, 5) or self.attr("batch_dims") != 1 or self.attr("groups") != 1:
            raise Unsupported("is not over one batch axis, one group and two or three spatial axes")
        if self.rank == 5 and self.padding == "EXPLICIT":
            raise Unsupported("pads three axes explicitly")
        super().check_attributes()

    @functools.cached_property
    def fixed_rank_form(self) -> Op:
        """The Conv2D or Conv3D that computes the same, and also takes channels in groups."""
        dropped = ("batch_dims", "groups")
        attrs = {k: v for k, v in self.attrs.items() if v != () and k not in dropped}
        attrs["data_format"] = super().format_name(self.rank, self.is_channels_first)
        return make(f"Conv{self.rank - 2}D", attrs)

    def compute(self, x: Array, filters: Array) -> Computed:
        _same_depth(self.channels_last(x).shape[-1], filters.shape[-2])
        return self.fixed_rank_form.compute(x, filters)


@register()
class DepthwiseConv2dNative(ForwardConvolution):
    """TensorFlow's own kernels ignore `dilations`; those of oneDNN and XLA honour them."""

    is_depthwise = True

    def infer(self, x: TensorType, filters: TensorType) -> Inferred:
        image, kernel, dimensions = x.dims(4), filters.dims(4), self.dimensions()
        window = kernel if all(s.dilation == 1 for s in dimensions) else (None, None)
        channels = shapes.product((shapes.merge(image[self.channel_axis], kernel[2]), kernel[3]))
        positions = tuple(map(WindowDimension.positions, dimensions, image[self.spatial], window))
        return x.with_shape(self.image_shape(image[0], positions, channels))

    def compute(self, x: Array, filters: Array) -> Computed:
        rows, columns = self.dimensions()
        if rows.stride != columns.stride or rows.dilation > 1 or columns.dilation > 1:
            decline("only some kernels take unequal strides, or honour dilations")
        return self.convolve(x, filters)


class InputGradient(Convolution):
    """The gradient of a convolution's image. Forward graphs use it too, to enlarge images."""

    ports = Ports((2,), (0,), exact=False)

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        return self._multiply_adds(inputs[2], inputs[1])

    def infer(self, sizes: TensorType, filters: TensorType, gradient: TensorType) -> Inferred:
        return filters.with_shape(stated_shape(sizes, self.rank))

    def run(self, sizes: Array, filters: Array, gradient: Array) -> Computed:
        return self.convolve_back(sizes, filters, gradient)


derive(InputGradient, "DepthwiseConv2dNativeBackpropInput", is_depthwise=True)


@register("Conv3DBackpropInputV2")
class TransposedConvolution(InputGradient):
    """An input gradient whose filter has the output channels on its last axis but one."""


@register()
class Conv2DBackpropInput(TransposedConvolution):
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
        if any(dim.dilation > 1 for dim in self.dimensions()):
            decline("only some kernels take dilations")
        require_finite(filters, gradient)
        self.require_short_sum(filters.size // max(filters.shape[-2], 1))
        return self.convolve_back(sizes, filters, gradient)


@register("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
class FilterGradient(Convolution):
    """The gradient of a convolution's filter."""

    is_backward = True
    ports = Ports((0, 2), outputs=Outputs.SAME, exact=False)

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        return self._multiply_adds(inputs[2], output)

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


derive(FilterGradient, "DepthwiseConv2dNativeBackpropFilter", is_depthwise=True)


class _ByOperand(Contraction):
    """A gradient that takes the forward op's operand where the others take its shape."""

    precision, conditioning, may_alias_operand = ALLOW, SUM, False


derive(_ByOperand, "Conv2DBackpropInputV2 Conv3DBackpropInput")
derive(_ByOperand, "Conv2DBackpropFilterV2 Conv3DBackpropFilter", is_backward=True)
