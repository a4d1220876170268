"""Layers that multiply 8-bit integers: oneDNN's kernels in TensorFlow, and ONNX's forms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from graphwright.ir import (
    Argument,
    Array,
    Computed,
    DType,
    Inferred,
    Op,
    ShapeError,
    Signature,
    TensorType,
    Unsupported,
    dtypes,
)
from graphwright.ir.sizes import Types
from graphwright.ir.traits import SMOOTH, Ports
from graphwright.ops.composites import Composite
from graphwright.ops.convolution import ForwardConvolution
from graphwright.ops.families import Contraction
from graphwright.ops.fused import Apply
from graphwright.ops.pooling import Pool
from graphwright.ops.registry import derive, make, register

_WINDOW = ("strides", "padding", "explicit_paddings", "dilations", "data_format", "ksize")
_LEVELS = {dtypes.QUINT8: 255, dtypes.QINT8: 127}


def window_attrs(op: Op) -> dict[str, Any]:
    """Pick the attributes that say how a window moves."""
    return {name: value for name, value in op.attrs.items() if name in _WINDOW}


class _InIntegers(Op):
    """A window op on quantized tensors, whose further outputs are the ends of a range."""

    plain_name: ClassVar[str]
    exact = False

    @functools.cached_property
    def plain(self) -> Op:
        """The op on floats."""
        return make(self.plain_name, {**window_attrs(self), "T": dtypes.FLOAT64})

    def check_attributes(self) -> None:
        if self.plain.signature is None:
            raise ShapeError("its window is not valid")

    def _types(self, result: Inferred) -> Inferred:
        shape = result.shape if isinstance(result, TensorType) else None
        first, *ends = self.output_dtypes
        return [TensorType(first, shape), *map(TensorType, ends)]


@register("_FusedQuantizedConv2D")
class QuantizedConvolution(_InIntegers, Contraction):
    """A convolution and its bias, which may add a summand, rectify and round to 8 bits.

    The operands are the image, the filter, the bias and any summand; and then the ends of the
    ranges of the image, the filter, any summand, and an 8-bit result. Zero is always level 0.
    """

    plain_name = "Conv2D"
    fused_ops: tuple[str, ...]

    def check_attributes(self) -> None:
        super().check_attributes()
        steps, kinds = self.fused_ops, self.attr("Thost_inputs")
        count = 7 + 3 * ("Sum" in steps) + 2 * ("Requantize" in steps)
        is_known = steps[:1] == ("BiasAdd",) and self.attr("Tbias") is dtypes.FLOAT32
        is_on_host = len(kinds) == self.input_count == count and len(self.output_dtypes) == 3
        if not (is_known and is_on_host and kinds[0] is dtypes.QUINT8):
            raise Unsupported("is not a layer with a float bias on unsigned levels")
        if "Sum" in steps and not kinds[3] is self.output_dtypes[0] is dtypes.QUINT8:
            raise Unsupported("has a summand that is not unsigned")

    @property
    def overwritten_operand(self) -> int | None:
        """The summand's position. The kernel ends the process unless that buffer is its own."""
        return 3 if "Sum" in self.fused_ops else None

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        assert isinstance(self.plain, ForwardConvolution)
        return self.plain.multiply_adds(inputs, output)

    def infer(self, x: TensorType, filters: TensorType, *_: TensorType) -> Inferred:
        return self._types(self.plain.infer(x, filters))

    def run(self, x: Array, filters: Array, bias: Array, *others: Array) -> Computed:
        summands, ends = np.split(np.arange(len(others)), [int("Sum" in self.fused_ops)])
        reach = [np.maximum(abs(others[i]), abs(others[i + 1])) for i in ends[::2]]
        scales = reach[0] / 255 * reach[1] / 127
        sums = self.plain.run(x.astype(np.float64), filters.astype(np.float64))
        y = np.asarray(sums, np.float32) * scales + bias
        for position in summands:
            y += others[position] * (reach[2] / 255)
        y = np.maximum(y, 0) if "Relu" in self.fused_ops else y
        dtype = self.output_dtypes[0]
        if dtype in _LEVELS:
            return [_saturated(y / (reach[-1] / _LEVELS[dtype]), dtype), *others[-2:]]
        return [_saturated(y / scales.max(), dtype), scales * -(2.0**31), scales * 2.0**31]


derive(QuantizedConvolution, "_FusedQuantizedDepthwiseConv2D", plain_name="DepthwiseConv2dNative")


@register("QuantizedMaxPool")
class QuantizedPool(_InIntegers):
    """A pool whose result has the range of its operand."""

    plain_name = "MaxPool"

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        assert isinstance(self.plain, Pool)
        return self._types(self.plain.infer(x))

    def run(self, x: Array, low: Array, high: Array) -> Computed:
        pooled = np.asarray(self.plain.run(x.astype(np.float64)))
        return [_saturated(pooled, self.output_dtypes[0]), low, high]


derive(QuantizedPool, "QuantizedAvgPool", plain_name="AvgPool")


def _saturated(x: Array, dtype: DType) -> Array:
    limits = np.iinfo(str(dtype.storage))
    return np.rint(x, dtype=np.float64).clip(limits.min, limits.max).astype(dtype.storage)


class _Linear(Op):
    """An op of the IR alone: ONNX's operator of its name, with a constant scale and zero point."""

    conditioning = SMOOTH
    """The calibration has allowed for a last bit that moves a value to the next level."""
    result: ClassVar[DType]
    zero: int

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def of(cls, operand: DType, zero: int) -> Self:
        """The op on a tensor of this type. Its second operand is the scale."""
        operands = Argument("x", operand), Argument("scale", dtypes.FLOAT32)
        results = (Argument("y", cls.result),)
        signature = Signature(cls.__name__, operands, results, {}, {}, {}, {}, is_stateful=False)
        return cls(cls.__name__, {"zero": zero}, signature)

    @property
    def ports(self) -> Ports:
        return Ports()

    def infer(self, x: TensorType, _: TensorType) -> Inferred:
        return TensorType(self.result, x.shape)


class QuantizeLinear(_Linear):
    """Rounds to the nearest of 256 levels."""

    result = dtypes.UINT8


class DequantizeLinear(_Linear):
    """Gives the numbers that levels stand for. Weights have a scale for each output channel."""

    result = dtypes.FLOAT32


class BiasedProduct(Composite):
    """A product of matrices and its bias, which engines fuse with its conversions."""

    def infer(self, x: TensorType, weights: TensorType, _: TensorType) -> Inferred:
        return self.plain("MatMul").infer(x, weights)

    def unfused(self, apply: Apply, operands: Sequence[Any]) -> list[Any]:
        product = apply(self.plain("MatMul"), *operands[:2])
        return [apply(self.plain("BiasAdd"), product, operands[2])]
