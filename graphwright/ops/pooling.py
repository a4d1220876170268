"""The maximum or the mean of each window, and their gradients."""

from __future__ import annotations

import functools
import math
from typing import ClassVar

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, ShapeError, TensorType, Unsupported
from graphwright.ops.numeric import (
    LONG_UNSIGNED,
    REAL,
    is_float,
    require_finite,
    require_total_order,
)
from graphwright.ops.registry import register
from graphwright.ops.windows import Sliding, stated_shape


@register("MaxPool3D", "AvgPool3D")
class Pool(Sliding):
    ksize: tuple[int, ...]

    def window(self) -> tuple[int, ...] | None:
        """None for the rare pooling across channels, and for vectorized formats."""
        if self.data_format == "NCHW_VECT_C":
            return None
        if len(self.ksize) != self.rank or min(self.ksize) < 1:
            raise ShapeError(f"ksize must have {self.rank} positive elements")
        across = self.ksize[0] > 1 or self.ksize[self.channel_axis] > 1
        return None if across else self.ksize[self.spatial]

    def infer(self, x: TensorType) -> Inferred:
        if (window := self.window()) is None:
            return None
        image = x.dims(self.rank)
        positions = self.positions(image, window)
        return x.with_shape(self.image_shape(image[0], positions, image[self.channel_axis]))

    def pool(self, x: Array, combine: np.ufunc, filler: float) -> Array:
        if (window := self.window()) is None or self.padding == "EXPLICIT":
            raise Unsupported("pooling across channels, or with explicit padding")
        image = self.padded(x, window, filler)
        return functools.reduce(combine, (image[under] for _, under in self.taps(x.shape, window)))


@register()
class MaxPool(Pool):
    accepts: ClassVar = REAL - LONG_UNSIGNED
    exact_for: ClassVar = REAL

    def compute(self, x: Array) -> Computed:
        self.require_plain(x)
        require_total_order(x)
        if not is_float(x):
            return self.pool(x, np.maximum, np.iinfo(x.dtype).min)
        # TensorFlow starts from the lowest finite number, which wins against -inf.
        result = self.pool(x.astype(np.float64), np.maximum, -math.inf)
        require_finite(result)
        return self.rounded(result)


@register()
class AvgPool(Pool):
    """Padding does not count towards the mean."""

    def compute(self, x: Array) -> Computed:
        self.require_plain(x)
        self.require_short_sum(math.prod(self.ksize))
        total = self.pool(self.working(x), np.add, 0)
        require_finite(self.rounded(total))
        return self.rounded(total / self.pool(np.ones((1, *x.shape[1:3], 1)), np.add, 0))


@register()
class MaxPoolGrad(Op):
    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        return x.with_shape(x.dims(4))


@register()
class AvgPoolGrad(Op):
    def infer(self, sizes: TensorType, gradient: TensorType) -> Inferred:
        return gradient.with_shape(stated_shape(sizes, 4))
