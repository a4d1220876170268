"""Ops that put what lies under a sliding window into the channels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphwright.ir import Array, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register
from graphwright.ops.windows import WindowDimension


@register("ExtractImagePatches", "ExtractVolumePatches")
class ExtractPatches(Op):
    moves_data = True
    ksizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str

    @property
    def _rank(self) -> int:
        return 4 if self.name == "ExtractImagePatches" else 5

    @property
    def _rates(self) -> tuple[int, ...]:
        return self.attr("rates") or (1,) * self._rank

    def check_attributes(self) -> None:
        for sizes in self.ksizes, self.strides, self._rates:
            if len(sizes) != self._rank or min(sizes) < 1 or max(sizes[0], sizes[-1]) > 1:
                raise ShapeError("the window moves along spatial axes only")

    def _dimensions(self) -> list[WindowDimension]:
        pads, pairs = (
            None if self.padding == "SAME" else (0, 0),
            zip(self.strides, self._rates, strict=True),
        )
        return [WindowDimension(stride, rate, pads) for stride, rate in pairs][1:-1]

    def _counts(self, image: Shape) -> Any:
        return tuple(map(WindowDimension.positions, self._dimensions(), image[1:], self.ksizes[1:]))

    def infer(self, x: TensorType) -> Inferred:
        image = x.dims(self._rank)
        depth = shapes.product((*self.ksizes, image[-1]))
        return x.with_shape((image[0], *self._counts(image), depth))

    def run(self, x: Array) -> Any:
        if x.ndim != self._rank:
            raise ShapeError(f"the input must have {self._rank} axes")
        dimensions, window, counts = self._dimensions(), self.ksizes[1:-1], self._counts(x.shape)
        shape = x.shape[0], *counts, math.prod(window) * x.shape[-1]
        pads = map(WindowDimension.pads, dimensions, x.shape[1:], window)
        y = namespace(x).pad(x, [(0, 0), *pads, (0, 0)])
        for axis, (dim, count, size) in enumerate(zip(dimensions, counts, window, strict=True)):
            places = np.arange(count)[:, None] * dim.stride + np.arange(size) * dim.dilation
            y = y.take(places, 2 * axis + 1)
        last = y.ndim - 1
        return y.transpose(0, *range(1, last, 2), *range(2, last, 2), last).reshape(shape)
