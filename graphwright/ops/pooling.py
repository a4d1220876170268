"""The maximum or the mean of each window, and their gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, ShapeError, TensorType, Unsupported
from graphwright.ir.sizes import Types, count_of, elements
from graphwright.ir.traits import CLEAR, INFER, SMOOTH, THRESHOLD, Ports
from graphwright.ops import numeric
from graphwright.ops.families import Formatted
from graphwright.ops.indices import vector
from graphwright.ops.numeric import LONG_UNSIGNED, REAL, is_float, widened
from graphwright.ops.registry import derive, register
from graphwright.ops.strict import decline
from graphwright.ops.windows import Sliding, stated_shape

_TIE = 1e-5


class Pooling(Formatted):
    """An op that takes the maximum or the mean of each window, or a gradient of that."""

    ports = Ports(exact=False)


class Pool(Pooling, Sliding):
    """A pooling op whose window is in its attributes."""

    ksize: tuple[int, ...]

    def check_attributes(self) -> None:
        if self.window() is not None:
            super().check_attributes()
        elif len(self.strides) != len(self.ksize) or min(self.strides) < 1:
            raise ShapeError(f"strides must have {len(self.ksize)} positive elements")

    def window(self) -> tuple[int, ...] | None:
        """Give the spatial window; None for pooling across channels, and for vectorized formats."""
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

    def flops(self, inputs: Types, outputs: Types) -> int:
        if self.is_backward:
            return super().flops(inputs, outputs)
        return elements(outputs[0]) * count_of(self.ksize)

    def spatial_window(self) -> tuple[int, ...]:
        """Give the spatial window, or decline if there is none."""
        if (window := self.window()) is None:
            raise Unsupported("pooling across channels is not computed")
        if self.padding == "EXPLICIT":
            decline("kernels differ in how they pad explicitly")
        return window

    def pool(self, x: Array, combine: np.ufunc, filler: float) -> Array:
        """Reduce each window of an image that has its channels last."""
        first, *others = self.taps(x, self.spatial_window(), filler)
        total = first.copy()
        for tap in others:
            combine(total, tap, out=total)
        return total

    def population(self, image: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Count the elements that each window covers. Padding does not count towards a mean."""
        return self.pool(np.ones((1, *image[1:-1], 1), dtype), np.add, 0)


@register("MaxPool", "MaxPool3D")
class MaxPool(Pool):
    accepts = REAL - LONG_UNSIGNED
    exact_for = REAL
    precision, conditioning = CLEAR, SMOOTH

    def compute(self, x: Array) -> Computed:
        self.require_plain(x)
        numeric.require_total_order(x)
        filler = -math.inf if is_float(x) else np.iinfo(x.dtype).min
        result = self.pool(self.channels_last(widened(x)), np.maximum, filler)
        # TensorFlow starts from the lowest finite number, which wins against -inf.
        numeric.require_finite(result)
        return self.rounded(self.in_own_format(result))


@register("AvgPool", "AvgPool3D")
class AvgPool(Pool):
    precision, is_average = INFER, True

    def compute(self, x: Array) -> Computed:
        self.require_plain(x)
        self.require_short_sum(math.prod(self.ksize))
        x = self.channels_last(self.working(x))
        total = self.pool(x, np.add, 0)
        numeric.require_finite(self.rounded(total))
        return self.rounded(self.in_own_format(total / self.population(x.shape, x.dtype)))


@register("MaxPoolGrad", "MaxPool3DGrad")
class MaxPoolGrad(Pool):
    """The first of a window's largest elements gets its gradient. In 3D, each of them does."""

    is_backward = True
    precision = CLEAR
    conditioning, critical_operands = THRESHOLD, (0, 1)
    ports = Ports((0, 1, 2), exact=False)
    has_onednn_kernel = False  # Only beside its forward op, which rewrites may part from it.

    @staticmethod
    def ties(tap: Any, largest: Any) -> Any:
        """Find where TensorFlow's 3D kernel takes an element for its window's largest."""
        return abs(tap - largest) < _TIE

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        return TensorType(self.output_dtypes[0], x.dims(self.rank))

    def run(self, x: Array, y: Array, dy: Array) -> Computed:
        x, dy = self.channels_last(widened(x)), self.channels_last(widened(dy))
        window = self.spatial_window()
        taps = np.array(list(self.taps(x, window, -math.inf)))
        if self.name == "MaxPool3DGrad":
            wins = self.ties(taps, self.channels_last(widened(y)))
        else:
            wins = np.equal.outer(np.arange(len(taps)), taps.argmax(0))
        dx = self.spread(x.shape, window, dy, lambda tap: np.where(wins[tap], dy, 0))
        return self.rounded(self.in_own_format(dx))


@register("AvgPoolGrad", "AvgPool3DGrad")
class AvgPoolGrad(Pool):
    is_backward = True
    precision = INFER
    ports = Ports((1,), (0,), exact=False)

    def infer(self, sizes: TensorType, *others: TensorType) -> Inferred:
        return others[0].with_shape(stated_shape(sizes, self.rank))

    def run(self, sizes: Array, dy: Array) -> Computed:
        image, dy = self.sizes_channels_last(vector(sizes)), self.channels_last(widened(dy))
        share = dy / self.population(image, dy.dtype)
        dx = self.spread(image, self.spatial_window(), dy, lambda _: share)
        return self.rounded(self.in_own_format(dx))


@register("MaxPoolGradGrad", "MaxPool3DGradGrad")
class _MaxGradient(Pooling):
    is_backward, has_onednn_kernel = True, False
    ports = MaxPoolGrad.ports


# In the second versions the window and the strides are operands.
_V2 = Ports((0, 1, 2), (3, 4), exact=False)
derive(_MaxGradient, "MaxPoolGradGradV2", ports=_V2)
derive(_MaxGradient, "MaxPoolGradV2", ports=_V2, precision=CLEAR, critical_operands=(0, 1))


@register()
class MaxPoolV2(Pooling):
    precision, conditioning, has_onednn_kernel = CLEAR, SMOOTH, False
    ports = Ports((0,), (1, 2), exact=False)
