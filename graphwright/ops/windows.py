"""The geometry that convolutions and pooling share: a window sliding over a padded image."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphwright.ir import Array, Dim, Shape, ShapeError, TensorType, Unsupported, shapes
from graphwright.ops.indices import as_shape
from graphwright.ops.numeric import Numeric

_MAX_PADDED_ELEMENTS = 2**26
_MAX_WINDOW_ELEMENTS = 2**12


def stated_shape(sizes: TensorType, rank: int) -> Shape:
    """The shape that a vector of sizes describes, where the kernel demands this rank."""
    return sizes.with_shape(as_shape(sizes)).dims(rank)


class Slide(NamedTuple):
    """How the window moves along one axis."""

    stride: int
    dilation: int
    padding: tuple[int, int] | None
    """None for SAME, which pads so that every stride starts a window."""

    def extent(self, window: int) -> int:
        return (window - 1) * self.dilation + 1

    def positions(self, size: Dim, window: Dim) -> Dim:
        """The number of positions."""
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

    def pads(self, size: int, window: int) -> tuple[int, int]:
        if self.padding is not None:
            return self.padding
        missing = max((size - 1) // self.stride * self.stride + self.extent(window) - size, 0)
        return missing // 2, missing - missing // 2


class Sliding(Numeric):
    """`data_format` has a letter for each axis, of which N is the batch and C the channels."""

    data_format: str
    strides: tuple[int, ...]
    padding: str

    @property
    def rank(self) -> int:
        return 5 if "3D" in self.name else 4

    @property
    def channel_axis(self) -> int:
        if self.data_format not in (("NHWC", "NCHW") if self.rank == 4 else ("NDHWC", "NCDHW")):
            raise ShapeError(f"cannot read the format {self.data_format!r}")
        return self.data_format.index("C")

    @property
    def spatial(self) -> slice:
        return slice(2, None) if self.channel_axis == 1 else slice(1, -1)

    def image_shape(self, batch: Dim, spatial: Sequence[Dim], channels: Dim) -> Shape:
        if self.channel_axis == 1:
            return (batch, channels, *spatial)
        return (batch, *spatial, channels)

    def slides(self) -> list[Slide]:
        """One for each spatial axis."""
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
        return [
            Slide(self.strides[i], dilations[i], None if same else (pads[2 * i], pads[2 * i + 1]))
            for i in range(rank)[self.spatial]
        ]

    def positions(self, image: Shape, window: Shape) -> Shape:
        return tuple(map(Slide.positions, self.slides(), image[self.spatial], window))

    def require_plain(self, *operands: Array) -> None:
        """Only channels-last images are computed, as in TensorFlow's own CPU kernels."""
        self.require_kernel(*operands)
        if any(x.ndim != self.rank for x in operands):
            raise ShapeError(f"the operands must have rank {self.rank}")
        if self.channel_axis == 1 or not all(x.size for x in operands):
            raise Unsupported("channels come first, or an operand is empty")

    def padded(self, x: Array, window: tuple[int, ...], filler: float = 0) -> Array:
        pads = [(0, 0), *map(Slide.pads, self.slides(), x.shape[1:-1], window), (0, 0)]
        shape = [before + size + after for size, (before, after) in zip(x.shape, pads, strict=True)]
        if np.prod(shape, dtype=np.float64) > _MAX_PADDED_ELEMENTS:
            raise Unsupported("the padded image is too large")
        return np.pad(x, pads, constant_values=filler)

    def taps(
        self, image: tuple[int, ...], window: tuple[int, ...]
    ) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Each offset in the window, with the part of the padded image that passes under it."""
        slides, counts = self.slides(), shapes.all_ints(self.positions(image, window)) or ()
        if not all(counts) or np.prod(window, dtype=np.float64) > _MAX_WINDOW_ELEMENTS:
            raise Unsupported("the window is too large")
        for offset in itertools.product(*map(range, window)):
            parts = (
                slice(k * s.dilation, k * s.dilation + (count - 1) * s.stride + 1, s.stride)
                for k, s, count in zip(offset, slides, counts, strict=True)
            )
            yield offset, (slice(None), *parts)
