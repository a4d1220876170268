"""Fake quantization, and the conversions to and from quantized types.

QuantizeLinear rounds ties to even and divides by the step, where TensorFlow rounds them up and may
multiply. So each value is put on its level by TensorFlow's own arithmetic first. That also keeps an
engine from merging the layer before it into an integer kernel, which would round otherwise.

A tensor of a quantized type is carried as the integers that store it.
"""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, DType, Unsupported, dtypes
from graphwright.ir.dtypes import FLOAT32, FLOAT64
from graphwright.onnx.arrays import cast, reshape, unsqueeze
from graphwright.onnx.table import Site, lowers
from graphwright.onnx.values import Traced, constant, emit, known
from graphwright.ops.quantization import FORWARD, Levels


def _storage(dtype: DType) -> tuple[DType, int, int]:
    """Give the integer type that carries a quantized one, and its least and greatest value."""
    assert dtype.storage is not None
    limits = np.iinfo(dtype.storage)
    return dtypes.from_numpy(dtype.storage), limits.min, limits.max


def _half_away(x: Traced) -> Traced:
    """Round as C does."""
    whole = emit.Floor(magnitude := emit.Abs(x))
    return (whole + cast(magnitude - whole >= 0.5, x.dtype)) * emit.Sign(x)


def _clamped(x: Traced, low: Traced, high: Traced) -> Traced:
    return emit.Max(emit.Min(x, high), low) if low.rank else emit.Clip(x, low, high)


def _carrier(bits: int) -> DType | None:
    """Unsigned, as ONNX Runtime's products of signed bytes saturate on some processors."""
    return dtypes.UINT8 if bits <= 8 else dtypes.UINT16 if bits <= 16 and emit.opset >= 21 else None


def _as_pair(y: Traced, step: Traced, zero: Traced, bits: int, axis: int) -> Traced:
    """State that a tensor lies on levels. A constant is stored as their numbers."""
    if (dtype := _carrier(bits)) is None or y.dtype is not FLOAT32:
        return y
    attrs = {"axis": axis % y.rank} if step.rank else {}
    if y.array is not None:
        numbers = constant(np.rint(y.array / known(step)) + known(zero), dtype)
    else:
        numbers = emit.QuantizeLinear(y, step, cast(zero, dtype), **attrs)
    return emit.DequantizeLinear(numbers, step, cast(zero, dtype), **attrs)


def _levels(at: Site, bounds: tuple[Traced, ...]) -> tuple[Levels, Traced]:
    """Give the levels as tensors, and the number of steps from the lowest to zero."""
    if all(x.array is not None for x in bounds):
        levels = Levels.of(at.op, *at.op.bounds(*map(known, bounds)))
        steps = np.floor(-levels.low * levels.steps_per_unit + np.float32(0.5))
        levels = levels._replace(high=np.where(levels.is_unset, levels.low, levels.high))
        return Levels(*map(constant, levels)), constant(steps)
    (low, high), first, last = bounds, int(at["narrow_range"]), 2 ** at["num_bits"] - 1
    is_unset = emit.Equal(low, 0) & emit.Equal(high, 0)
    width = emit.Where(is_unset, 1, high - low)
    step, steps_per_unit = width / (last - first), (last - first) / width
    zero = _half_away(emit.Clip(first - low / step, first, last))
    low, high = (first - zero) * step, emit.Where(is_unset, 0, (last - zero) * step)
    return Levels(low, high, step, steps_per_unit, is_unset), zero - first


@lowers(*FORWARD)
def _fake_quantize(at: Site, x: Traced, *bounds: Traced) -> Traced:
    levels, steps_to_zero = _levels(at, bounds)
    if all(each.array is not None for each in (x, *bounds)):
        y = constant(np.asarray(at.op.compute(*map(known, (x, *bounds))), np.float32))
    else:
        above = _clamped(x, levels.low, levels.high) - levels.low
        steps = above / levels.step if at.op.by_division else above * levels.steps_per_unit
        y = emit.Floor(steps - steps_to_zero + 0.5) * levels.step
    first = int(at["narrow_range"])
    is_known = steps_to_zero.array is not None
    zero = constant(known(steps_to_zero) + first, FLOAT32) if is_known else steps_to_zero + first
    return _as_pair(y, levels.step, zero, at["num_bits"], -1)


def _along(at: Site, x: Traced, bound: Traced) -> Traced:
    """Shape a bound, or a vector of them along the op's axis, to broadcast against `x`."""
    if at["axis"] in (None, -1):
        return reshape(bound, [])
    return unsqueeze(bound, *range(1, x.rank - at["axis"]))


def _scales(low: Traced, high: Traced, first: int, last: int) -> list[Traced]:
    """Give the scale that takes each bound to its end of the integers, if their signs agree."""
    greatest = np.finfo(str(low.dtype.numpy)).max
    return [emit.Where(x * end > 0, end / x, greatest) for x, end in ((low, first), (high, last))]


@lowers(*(f"QuantizeAndDequantize{version}" for version in ("V2", "V3", "V4")))
def _round_trip(at: Site, x: Traced, low: Traced, high: Traced, *bits: Array) -> Traced:
    count = int(bits[0]) if bits else at["num_bits"]
    if x.dtype not in (FLOAT32, FLOAT64):
        raise Unsupported(f"each of its steps rounds to {x.dtype}")
    zero = 2 ** (count - 1) if at["signed_input"] else 0
    first, last = (at["narrow_range"] - zero if zero else 0), 2**count - 1 - zero
    if not at["range_given"]:
        axes = [axis for axis in range(x.rank) if axis != at["axis"]]
        low, high = (
            f(x, axes=axes, keepdims=0) if axes else x for f in (emit.ReduceMin, emit.ReduceMax)
        )
    low, high = _along(at, x, low), _along(at, x, high)
    from_low, from_high = _scales(low, high, first, last)
    by_low = from_low < from_high
    step = emit.Where(by_low, low / first, high / last)
    if at["range_given"]:
        x = _clamped(
            x, emit.Where(by_low, low, step * first), emit.Where(by_low, step * last, high)
        )
    steps = x * emit.Min(from_low, from_high)
    y = (emit.Floor(steps + 0.5) if at["round_mode"] == "HALF_UP" else emit.Round(steps)) * step
    if not at["range_given"]:  # Without a sign, values may then lie below the first level.
        return y
    step = reshape(step, [-1]) if step.rank else step
    return _as_pair(y, step, emit.Expand(zero, emit.Shape(step)), count, at["axis"])


@lowers("QuantizeLinear")
def _quantize_linear(at: Site, x: Traced, scale: Traced) -> Traced:
    return emit.QuantizeLinear(x, scale, constant(at["zero"], at.dtype))


@lowers("DequantizeLinear")
def _dequantize_linear(at: Site, x: Traced, scale: Traced) -> Traced:
    is_bias = x.dtype is dtypes.INT32  # That has no zero point.
    zero = None if is_bias else constant(np.full(known(scale).shape, at["zero"]), x.dtype)
    return emit.DequantizeLinear(x, scale, zero, axis=x.rank - 1 if scale.rank else None)


@lowers("QuantizeV2")
def _quantize(at: Site, x: Traced, low: Traced, high: Traced) -> list[Traced]:
    dtype, first, last = _storage(at.dtype)
    if at["mode"] == "MIN_FIRST":
        raise Unsupported("in the mode MIN_FIRST, TensorFlow picks other levels with oneDNN on")
    if dtype.width > 2:
        raise Unsupported("a float does not hold each of its levels")
    low, high, shape = _along(at, x, low), _along(at, x, high), [-1] * (at["axis"] != -1)
    least_width = emit.Max(emit.Abs(low), emit.Abs(high), 1) * at["ensure_minimum_range"]
    low = emit.Min(low, 0)
    high = emit.Max(high, low + least_width, 0)
    if at["mode"] == "MIN_COMBINED":
        steps = (_clamped(x, low, high) - low) * ((last - first) / (high - low))
        y = _half_away(steps + first) if first else emit.Floor(steps + 0.5)
    else:
        first += at["narrow_range"]
        scale = emit.Min(*_scales(low, high, first, last))
        low, high = first / scale, last / scale
        rounded = emit.Round if at["round_mode"] == "HALF_TO_EVEN" else _half_away
        y = rounded(_clamped(x, low, high) * scale)
    return [cast(y, dtype), reshape(low, shape), reshape(high, shape)]


@lowers("Dequantize")
def _dequantize(at: Site, x: Traced, low: Traced, high: Traced) -> Traced:
    _, first, last = _storage(at["T"])
    y, low, high = emit.Cast(x, to=FLOAT32), _along(at, x, low), _along(at, x, high)
    step = (high - low) / (last - first)
    if at["mode"] == "SCALED":
        y *= emit.Max(low / (first + at["narrow_range"]), high / last) if first else high / last
    elif at["mode"] == "MIN_COMBINED":
        y = (y - first) * step + low
    else:
        start = emit.Where(emit.Equal(low, high), low, _half_away(low / step) * step)
        y = (start - step * first) + y * step
    return cast(y, at.dtype)
