"""The geometry that convolutions and pooling share: a window sliding over a padded image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphwright.ir import Array, Dim, Shape, ShapeError, TensorType, Unsupported, shapes
from graphwright.ops.families import Formatted
from graphwright.ops.indices import as_shape
from graphwright.ops.numeric import Numeric
from graphwright.ops.strict import decline, strict_only

_MAX_PADDED_ELEMENTS = 2**26
_MAX_WINDOW_ELEMENTS = 2**12

Sizes = Sequence[int]


def stated_shape(sizes: TensorType, rank: int) -> Shape:
    """Read a vector of sizes as a shape, where the kernel demands this rank."""
    return sizes.with_shape(as_shape(sizes)).dims(rank)


class WindowDimension(NamedTuple):
    """How the window moves along one axis."""

    stride: int
    dilation: int
    padding: tuple[int, int] | None
    """None for SAME, which pads so that every stride starts a window."""

    def extent(self, window: int) -> int:
        """Give the span of a window of this size, with its dilation."""
        return (window - 1) * self.dilation + 1

    def positions(self, size: Dim, window: Dim) -> Dim:
        """Count the window's positions along an axis of this size."""
        if self.padding is None:
            slack = 0
        elif isinstance(window, int):
            slack = sum(self.padding) + 1 - self.extent(window)
        else:
            return None
        if not isinstance(size, int):
            return None if slack else shapes.quotient(size, self.stride)
        room = size + slack + self.stride - 1
        if room <= -self.stride:
            raise ShapeError("the window is larger than the image")
        return max(room, 0) // self.stride

    def known_pads(self, size: Dim, window: int) -> tuple[int, int] | None:
        """Like `pads`, but None if they depend on a size that is not known."""
        if isinstance(size, int):
            return self.pads(size, window)
        return self.pads(1, window) if self.padding or self.stride == 1 else None

    def pads(self, size: int, window: int) -> tuple[int, int]:
        """Compute the padding before and after an axis of this size."""
        if self.padding is not None:
            return self.padding
        missing = max((size - 1) // self.stride * self.stride + self.extent(window) - size, 0)
        return missing // 2, missing - missing // 2


class Sliding(Formatted, Numeric):
    """An op that slides a window over the spatial axes of a batch of images."""

    data_format: str
    strides: tuple[int, ...]
    padding: str

    @property
    def rank(self) -> int:
        """The number of axes of its images."""
        return 5 if "3D" in self.name else 4

    @property
    def channel_axis(self) -> int:
        """The axis that holds the channels, counted from the start."""
        if self.data_format not in (("NHWC", "NCHW") if self.rank == 4 else ("NDHWC", "NCDHW")):
            raise ShapeError(f"cannot read the format {self.data_format!r}")
        return self.data_format.index("C")

    @property
    def spatial(self) -> slice:
        """The slice that selects the spatial axes."""
        return slice(2, None) if self.channel_axis == 1 else slice(1, -1)

    @property
    def spatial_axes(self) -> range:
        """The axes along which the window moves."""
        return range(self.rank)[self.spatial]

    def image_shape(self, batch: Dim, spatial: Sequence[Dim], channels: Dim) -> Shape:
        """Put sizes in the order of its format."""
        if self.channel_axis == 1:
            return (batch, channels, *spatial)
        return (batch, *spatial, channels)

    def check_attributes(self) -> None:
        if self.data_format != "NCHW_VECT_C":
            self.dimensions()

    def dimensions(self) -> list[WindowDimension]:
        """Give the stride, dilation and padding of each spatial axis."""
        rank = self.rank
        dilations = self.attr("dilations") or (1,) * rank
        explicit = self.attr("explicit_paddings") or ()
        if len(explicit) != (2 * rank if self.padding == "EXPLICIT" else 0):
            raise ShapeError("explicit_paddings does not fit the padding")
        pads = explicit or (0,) * (2 * rank)
        if not len(self.strides) == len(dilations) == rank:
            raise ShapeError(f"strides and dilations must have {rank} elements")
        if min(*self.strides, *dilations) < 1 or min(pads) < 0:
            raise ShapeError("a stride, dilation or padding is too small")
        if self.padding not in ("SAME", "VALID", "EXPLICIT"):
            raise ShapeError(f"cannot read the padding {self.padding!r}")
        for axis in (0, self.channel_axis):
            if self.strides[axis] != 1 or dilations[axis] != 1 or any(pads[2 * axis :][:2]):
                raise ShapeError("the window moves along spatial axes only")
        same = self.padding == "SAME"
        pairs = [None if same else (pads[2 * i], pads[2 * i + 1]) for i in range(rank)]
        return [WindowDimension(self.strides[i], dilations[i], pairs[i]) for i in self.spatial_axes]

    def positions(self, image: Shape, window: Shape) -> Shape:
        """Count the window's positions along each spatial axis."""
        return tuple(map(WindowDimension.positions, self.dimensions(), image[self.spatial], window))

    def known_pads(self, image: Shape | None, window: Sizes) -> list[tuple[int, int]] | None:
        """Compute the padding of each spatial axis, unless it depends on an unknown size."""
        sizes = (image if image and len(image) == self.rank else (None,) * self.rank)[self.spatial]
        found = list(map(WindowDimension.known_pads, self.dimensions(), sizes, window))
        return None if None in found else [pair for pair in found if pair]

    def channels_last(self, x: Array) -> Array:
        """Transpose an image from its format to channels-last."""
        if x.ndim != self.rank:
            raise ShapeError(f"the operands must have rank {self.rank}")
        return x.transpose(0, *range(2, x.ndim), 1) if self.channel_axis == 1 else x

    def in_own_format(self, x: Array) -> Array:
        """Transpose an image from channels-last to its format."""
        return x.transpose(0, -1, *range(1, x.ndim - 1)) if self.channel_axis == 1 else x

    def sizes_channels_last(self, sizes: Sizes) -> tuple[int, ...]:
        """Reorder an image's sizes from its format to channels-last."""
        if len(sizes) != self.rank or min(sizes) < 0:
            raise ShapeError(f"expected {self.rank} sizes")
        return (sizes[0], *sizes[self.spatial], sizes[self.channel_axis])

    @strict_only
    def require_plain(self, *operands: Array) -> None:
        """Decline empty operands and channels-first, which TensorFlow's own CPU kernels refuse."""
        self.require_kernel(*operands)
        if self.channel_axis == 1 or not all(x.size for x in operands):
            raise Unsupported("channels come first, or an operand is empty")

    # From here on, images have their channels last.

    def pads(self, image: Sizes, window: Sizes) -> list[tuple[int, int]]:
        """Give the padding of each spatial axis."""
        return list(map(WindowDimension.pads, self.dimensions(), image[1:-1], window))

    def counts(self, image: Sizes, window: Sizes) -> tuple[int, ...]:
        """Count the window's positions, and decline a window that is too large."""
        positions = map(WindowDimension.positions, self.dimensions(), image[1:-1], window)
        found = shapes.all_ints(tuple(positions))
        if not found or not all(found) or math.prod(window) > _MAX_WINDOW_ELEMENTS:
            decline("the window is too large")
        return found or ()

    def _canvas(self, image: Sizes, window: Sizes) -> tuple[list[int], tuple[slice, ...]]:
        """The shape of the padded image, and where the image lies in it."""
        pairs = list(zip(image, [(0, 0), *self.pads(image, window), (0, 0)], strict=True))
        shape = [before + size + after for size, (before, after) in pairs]
        if math.prod(shape) > _MAX_PADDED_ELEMENTS:
            decline("the padded image is too large")
        return shape, tuple(slice(before, before + size) for size, (before, _) in pairs)

    def patches(self, x: Array, window: Sizes, filler: float = 0) -> Array:
        """View an image with the axes [batch, positions..., window..., channels]."""
        counts, (shape, inside) = self.counts(x.shape, window), self._canvas(x.shape, window)
        if tuple(shape) != x.shape:
            canvas = np.full(shape, filler, x.dtype) if filler else np.zeros(shape, x.dtype)
            canvas[inside] = x
            x = canvas
        dimensions = list(zip(self.dimensions(), x.strides[1:-1], strict=True))
        moves = [s.stride * step for s, step in dimensions]
        moves += [s.dilation * step for s, step in dimensions]
        sizes = (len(x), *counts, *window, x.shape[-1])
        steps = (x.strides[0], *moves, x.strides[-1])
        view: Array = np.lib.stride_tricks.as_strided(x, sizes, steps, writeable=False)
        return view

    def taps(self, x: Array, window: Sizes, filler: float = 0) -> Iterator[Array]:
        """Yield for each offset in the window the part of the padded image that passes under it."""
        patches = self.patches(x, window, filler)
        by_offset = np.moveaxis(patches, range(-x.ndim + 1, -1), range(x.ndim - 2))
        return (by_offset[offset] for offset in itertools.product(*map(range, window)))

    def spread(
        self, image: Sizes, window: Sizes, gradient: Array, share: Callable[[int], Array]
    ) -> Array:
        """Sum the share of each tap into an image of this shape: the transpose of `taps`."""
        dimensions, counts = self.dimensions(), self.counts(image, window)
        if gradient.shape[:-1] != (image[0], *counts):
            raise ShapeError("the gradient does not have the shape of the result")
        shape, inside = self._canvas(image, window)
        canvas = np.zeros(shape, gradient.dtype)
        for tap, offset in enumerate(itertools.product(*map(range, window))):
            under = (
                slice(k * s.dilation, k * s.dilation + count * s.stride, s.stride)
                for k, s, count in zip(offset, dimensions, counts, strict=True)
            )
            canvas[(slice(None), *under)] += share(tap)
        return canvas[inside]
