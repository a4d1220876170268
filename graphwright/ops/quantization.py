"""Rounding to the values that a quantized model can hold, while staying in float32.

A last-bit difference before rounding moves a result by a whole step, so these kernels do each
float32 operation that TensorFlow's do, in the same order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, ShapeError, TensorType, Unsupported
from graphwright.ops.numeric import require_finite, require_no_nan
from graphwright.ops.registry import register

_ONE_HALF = np.float32(0.5)


class FakeQuant(Op):
    num_bits: int
    narrow_range: bool

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        return x.with_shape(x.shape)

    def quantize(self, x: Array, low: Any, high: Any, *, by_division: bool) -> Array:
        if not 2 <= self.num_bits <= 16:
            raise ValueError("num_bits must be from 2 to 16")
        unset = (low == 0) & (high == 0)
        if not np.all((low < high) | unset):
            raise Unsupported("the range is empty")
        require_no_nan(x)
        first, last = np.float32(self.narrow_range), np.float32(2**self.num_bits - 1)
        width = np.where(unset, np.float32(1), high - low)
        step, steps_per_unit = width / (last - first), (last - first) / width
        require_finite(step, steps_per_unit)

        # The range is shifted so that zero is one of the levels.
        unrounded = np.clip(first - low / step, first, last)
        zero_level = np.floor(unrounded.astype(np.float64) + 0.5).astype(np.float32)
        low, high = (first - zero_level) * step, (last - zero_level) * step
        steps_to_zero = np.floor(-low * steps_per_unit + _ONE_HALF)

        above_low = np.maximum(np.minimum(x, high), low) - low
        steps = above_low / step if by_division else above_low * steps_per_unit
        return np.where(unset, np.float32(0), np.floor(steps - steps_to_zero + _ONE_HALF) * step)


@register()
class FakeQuantWithMinMaxArgs(FakeQuant):
    elementwise = True
    min: float
    max: float

    def compute(self, x: Array) -> Computed:
        if not self.min < self.max:
            raise ValueError("min must be less than max")
        return self.quantize(x, np.float32(self.min), np.float32(self.max), by_division=False)


@register()
class FakeQuantWithMinMaxVars(FakeQuant):
    def compute(self, x: Array, low: Array, high: Array) -> Computed:
        if low.ndim or high.ndim:
            raise ShapeError("the bounds must be scalars")
        return self.quantize(x, low, high, by_division=True)


@register()
class FakeQuantWithMinMaxVarsPerChannel(FakeQuant):
    def compute(self, x: Array, low: Array, high: Array) -> Computed:
        if not x.ndim or not low.shape == high.shape == x.shape[-1:]:
            raise ShapeError("the bounds must have one element for each channel")
        return self.quantize(x, low, high, by_division=False)
