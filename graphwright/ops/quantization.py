"""Conversions to and from quantized types, and fake quantization, which stays in float32.

A last-bit difference before rounding moves a result by a whole step, so these kernels do each
float32 operation that TensorFlow's do, in the same order. They serve JAX's arrays too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphwright.ir import (
    Array,
    Computed,
    Inferred,
    Op,
    ShapeError,
    TensorType,
    Unsupported,
    dtypes,
)
from graphwright.ir.traits import STEP, THRESHOLD, Ports
from graphwright.ops.families import Contraction
from graphwright.ops.numeric import namespace, require_finite, require_no_nan
from graphwright.ops.registry import derive, register, register_matching

FORWARD = tuple(f"FakeQuantWithMinMax{kind}" for kind in ("Args", "Vars", "VarsPerChannel"))

Barrier = Callable[[Any], Any]
"""Gives its operand, which a compiler may then not merge with the arithmetic that follows."""

_ONE_HALF = np.float32(0.5)


class Levels(NamedTuple):
    """Evenly spaced values, shifted so that zero is one of them."""

    low: Any
    high: Any
    step: Any
    steps_per_unit: Any
    is_unset: Any
    """Both bounds are zero, as they are before training."""

    @classmethod
    def of(cls, op: FakeQuantRange, low: Any, high: Any, barrier: Barrier = np.asarray) -> Levels:
        """Compute the op's levels between these bounds."""
        xp, is_unset = namespace(low, high), (low == 0) & (high == 0)
        first, last = np.float32(op.narrow_range), np.float32(2**op.num_bits - 1)
        width = xp.where(is_unset, np.float32(1), high - low)
        count = barrier(xp.full_like(width, last - first))
        step, steps_per_unit = barrier(width / count), barrier(count / width)
        unrounded = xp.clip(first - low / step, first, last)
        zero_level = xp.floor(unrounded) + (unrounded - xp.floor(unrounded) >= _ONE_HALF)
        low, high = (barrier((end - zero_level) * step) for end in (first, last))
        return cls(low, high, step, steps_per_unit, is_unset)

    def nearest(self, x: Any, by_division: bool, barrier: Barrier = np.asarray) -> Any:
        """Round each element to the nearest level."""
        xp = namespace(x, self.low)
        steps_to_zero = xp.floor(barrier(-self.low * self.steps_per_unit) + _ONE_HALF)
        above_low = xp.maximum(xp.minimum(x, self.high), self.low) - self.low
        if by_division:
            steps = above_low / barrier(xp.broadcast_to(self.step, x.shape))
        else:
            steps = barrier(above_low * self.steps_per_unit)
        level = xp.floor(barrier(steps - steps_to_zero) + _ONE_HALF)
        return xp.where(self.is_unset, np.float32(0), level * self.step)

    def outside(self, x: Any) -> tuple[Any, Any]:
        """Find the elements below the range, and those above. An unset range holds all."""
        return (x < self.low) & ~self.is_unset, (x > self.high) & ~self.is_unset


class FakeQuantRange(Op):
    """An op whose range is in its attributes, or in its last two operands."""

    num_bits: int
    narrow_range: bool

    def bounds(self, *given: Array) -> tuple[Any, ...]:
        """Give the low and the high end of the range."""
        if not 2 <= self.num_bits <= 16:
            raise ValueError("num_bits must be from 2 to 16")
        if not given and not self.attr("min") < self.attr("max"):
            raise ValueError("min must be less than max")
        return given or (np.float32(self.attr("min")), np.float32(self.attr("max")))

    def levels(self, x: Array, *given: Array) -> Levels:
        """Compute the levels, or raise if the bounds do not fit `x`."""
        low, high = self.bounds(*given)
        if "PerChannel" not in self.name:
            if low.ndim or high.ndim:
                raise ShapeError("the bounds must be scalars")
        elif not x.ndim or not low.shape == high.shape == x.shape[-1:]:
            raise ShapeError("the bounds must have one element for each channel")
        levels = Levels.of(self, low, high)
        if not np.all((low < high) | levels.is_unset):
            raise Unsupported("the range is empty")
        require_finite(levels.step, levels.steps_per_unit)
        return levels


class Quantization(Op):
    """An op that maps each element of its first operand to or from a set of levels."""

    conditioning = STEP

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        dtype, *ranges = self.output_dtypes
        return [TensorType(dtype, x.shape), *map(TensorType, ranges)]


@register_matching("QuantizeAndDequantize")
class QuantizationEmulation(Quantization):
    """An op that rounds floats to the levels that a quantized model can hold."""


@register("UniformQuantize")
class Quantize(Quantization):
    """An op that converts floats to a quantized type."""


@register()
class QuantizeV2(Quantize):
    def run(self, x: Array, low: Array, high: Array) -> Computed:
        is_plain = self.attr("mode") == "MIN_COMBINED" and self.attr("axis") == -1
        if not is_plain or self.output_dtypes[0] is not dtypes.QUINT8:
            raise Unsupported("only MIN_COMBINED to quint8 with one range is computed")
        least_width = np.abs([low, high]).max(initial=1) * np.float32(
            self.attr("ensure_minimum_range")
        )
        low = np.minimum(low, 0)
        high = np.maximum(np.maximum(high, low + least_width), 0)
        steps = (np.fmax(np.minimum(x, high), low) - low) * np.float32(255 / float(high - low))
        return [(steps + _ONE_HALF).astype(np.uint8), low, high]


@register("Dequantize", "UniformDequantize")
class Dequantize(Quantization):
    """An op that converts a quantized type to floats."""

    conditioning = THRESHOLD

    def restored(self, levels: Array, low: Array, high: Array) -> Array | None:
        """Compute Dequantize's float32 result from its operand's integers; None if in doubt."""
        mode, axis = self.attr("mode"), self.attr("axis")
        if self.output_dtypes[0] is not dtypes.FLOAT32 or levels.itemsize > 2 or axis < -1:
            return None
        is_by_channel = 0 <= axis < levels.ndim and mode != "MIN_FIRST"
        if not low.shape == high.shape == (levels.shape[axis : axis + 1] if is_by_channel else ()):
            return None
        if is_by_channel:
            low, high = (x.reshape(-1, *[1] * (levels.ndim - axis - 1)) for x in (low, high))
        elif axis != -1:
            return None
        with np.errstate(all="ignore"):
            result = np.asarray(self._restored(levels, low, high), np.float32)
        return result if np.isfinite(result).all() else None

    def _restored(self, levels: Array, low: Array, high: Array) -> Any:
        info, x = np.iinfo(levels.dtype), levels.astype(np.float32)
        first, last = np.float32(info.min), np.float32(info.max)
        if self.attr("mode") == "SCALED":
            least = first + np.float32(self.attr("narrow_range"))
            return x * (np.maximum(low / least, high / last) if first else high / last)
        step = (high - low) / (last - first)
        if self.attr("mode") == "MIN_COMBINED":
            return (x - first) * step + low
        steps = low / step
        whole = np.trunc(steps)
        nearest = whole + np.copysign(np.abs(steps - whole) >= _ONE_HALF, steps, dtype=np.float32)
        return ((low if low == high else nearest * step) - first * step) + x * step


@register("Requantize", "RequantizePerChannel", "QuantizeDownAndShrinkRange", "UniformRequantize")
class Requantize(Quantization):
    """An op that converts from one quantized type or range to another."""

    conditioning = THRESHOLD


derive(Quantization, "UniformQuantizedClipByValue", conditioning=THRESHOLD)


@register_matching("UniformQuantized(Dot|Convolution)(Hybrid)?")
class QuantizedContraction(Contraction):
    """A matrix product or a convolution with quantized weights."""


@register("FakeQuantWithMinMaxVarsPerChannel")
class FakeQuant(QuantizationEmulation, FakeQuantRange):
    """Rounds floats to evenly spaced levels between two bounds."""

    @property
    def by_division(self) -> bool:
        """Whether its kernel divides by the step. The others multiply by its reciprocal."""
        return self.name == "FakeQuantWithMinMaxVars"

    def compute(self, x: Array, *bounds: Array) -> Any:
        require_no_nan(x)
        return self.levels(x, *bounds).nearest(x, self.by_division)


derive(FakeQuant, "FakeQuantWithMinMaxArgs", elementwise=True)
derive(FakeQuant, "FakeQuantWithMinMaxVars", ports=Ports(exact=False))


@register(*(f"{name}Gradient" for name in FORWARD))
class FakeQuantGradient(FakeQuantRange):
    """The gradient of a fake quantization, for its operand and its bounds."""

    is_backward = True

    def shared_out(self, dy: Any, x: Any, levels: Levels) -> list[Any]:
        """Give each element's gradient to itself, or to the bound that it lies beyond."""
        (below, above), axes = levels.outside(x), tuple(range(x.ndim - levels.low.ndim))
        results = [dy * ~(below | above), (dy * below).sum(axes), (dy * above).sum(axes)]
        return results[: len(self.output_dtypes)]

    def run(self, dy: Array, x: Array, *bounds: Array) -> Computed:
        return self.shared_out(dy, x, self.levels(x, *bounds))
