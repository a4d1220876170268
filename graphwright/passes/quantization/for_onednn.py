"""Spells integer layers with oneDNN's kernels in TensorFlow.

Their levels have no zero point, so one goes into the biases. A product is a convolution of one
row of pixels: without VNNI, `_QuantizedMatMul` has only a kernel that is 500 times slower.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphwright.ir import Array, DType, Node, Tensor, Value, dtypes
from graphwright.ops.convolution import Convolution
from graphwright.ops.integer_layers import window_attrs
from graphwright.passes.quantization.layers import Layer
from graphwright.passes.quantization.ranges import TOP
from graphwright.passes.quantization.spelling import Levels, Scale
from graphwright.passes.quantization.weights import Rounded
from graphwright.rewrite import Builder

_F32, _LEVELS = dtypes.FLOAT32, dtypes.QUINT8
_WIDEST_SCALES = 128
_UNPADDED = {"padding": "VALID", "explicit_paddings": ()}


class OneDnnSpelling:
    """`_FusedQuantizedConv2D` and its kin. Levels are quint8, and weights are stored as int8."""

    rounds_convolutions = False

    def quantize(self, b: Builder, x: Value, scale: Scale) -> Value:
        ends = (b.const((level - scale.zero) * scale.step) for level in (0, TOP))
        return b.QuantizeV2(x, *ends, T=_LEVELS, mode="MIN_COMBINED", ensure_minimum_range=0.0)

    def dequantize(self, b: Builder, x: Levels) -> Value:
        y = b.Mul(b.Cast(self.as_bytes(b, x.value), DstT=_F32), b.const(x.scale.step))
        return b.AddV2(y, b.const(-x.scale.zero * x.scale.step)) if x.scale.zero else y

    def as_bytes(self, b: Builder, levels: Value) -> Value:
        return _viewed(b, levels, dtypes.UINT8)

    def pool(self, b: Builder, pool: Node, x: Levels) -> Value:
        window = {name: pool.op.attr(name) for name in ("ksize", "strides", "padding")}
        operands = _viewed(b, x.value, _LEVELS), b.const(0), b.const(TOP)
        return b.build(f"Quantized{pool.op.name}", *operands, **window)

    def weights(self, layer: Layer, rounded: Rounded) -> Tensor:
        window = layer.weights.shape[:2] if layer.convolution else (1, 1)
        return Tensor.of(rounded.levels.reshape(*window, *rounded.levels.shape[1:]))

    def layer(
        self,
        b: Builder,
        layer: Layer,
        x: Levels,
        rounded: Rounded,
        result: Scale | None,
        residual: tuple[Levels, Scale] | None,
    ) -> Value:
        levels, scales, bias = rounded
        image, attrs = self._image(b, layer, x)
        sums = levels.sum(0 if layer.is_depthwise else (0, 1), np.int64).ravel()
        bias = bias - sums * scales * x.scale.zero * x.scale.step
        units = scales * x.scale.step
        # Sums in int32 count the steps of the coarsest channel. A scalar Mul is the fastest, but
        # if that would blur a finer channel, each counts its own.
        is_even = units.max() <= _WIDEST_SCALES * units.min()
        factors = 1 if result else units.max() if is_even else units
        reaches: list[Array | float] = [TOP, units / factors * 127]
        steps, summands = ["BiasAdd"], []
        if residual:
            summand = residual[0]
            # The kernel overwrites the summand, and ends the process if anything else holds it.
            summands.append(_viewed(b, b.DeepCopy(self.as_bytes(b, summand.value)), _LEVELS))
            bias -= summand.scale.zero * summand.scale.step
            reaches.append(summand.scale.step * TOP)
            steps.append("Sum")
            steps.append("Relu")  # Below level 0, the result saturates anyway.
        if result:
            bias += result.zero * result.step
            reaches.append(result.step * TOP)
            steps.append("Requantize")
        filters = _viewed(b, b.const(self.weights(layer, rounded)), dtypes.QINT8)
        # Only the larger end of a range counts, so one tensor serves as both.
        ends = [end for reach in map(b.const, reaches) for end in (reach, reach)]
        dtype = _LEVELS if result else dtypes.QINT32
        y = b.build(
            "_FusedQuantizedDepthwiseConv2D" if layer.is_depthwise else "_FusedQuantizedConv2D",
            [],
            [image, filters, b.const(bias / factors), *summands, *ends],
            **attrs,
            fused_ops=tuple(steps),
            Tbias=_F32,
            Tsummand=dtype,
            out_type=dtype,
            Thost_outputs=(dtype, _F32, _F32),
        )
        if not layer.convolution:
            y = b.Reshape(y, b.indices([-1, len(scales)]))
        # With oneDNN on, TensorFlow has no Dequantize for qint32.
        return (
            y if result else b.Mul(b.Cast(_viewed(b, y, dtypes.INT32), DstT=_F32), b.const(factors))
        )

    def _image(self, b: Builder, layer: Layer, x: Levels) -> tuple[Value, dict[str, object]]:
        """Give the kernel's input and its window. The kernel itself pads with level 0."""
        if (op := layer.convolution) is None:
            row = b.Reshape(x.value, b.indices([1, 1, -1, layer.filters.shape[1]]))
            return _viewed(b, row, _LEVELS), {"strides": (1, 1, 1, 1), **_UNPADDED}
        pads = op.known_pads(layer.x.type.shape, layer.weights.shape[:2])
        if not x.scale.zero or (pads and not np.any(pads)):
            return _viewed(b, x.value, _LEVELS), window_attrs(op)
        image, window = self.as_bytes(b, x.value), layer.weights.shape[:2]
        amounts = b.indices([(0, 0), *pads, (0, 0)]) if pads else _same_pads(b, op, image, window)
        padded = b.PadV2(image, amounts, b.const(x.scale.zero, dtypes.UINT8))
        return _viewed(b, padded, _LEVELS), window_attrs(op) | _UNPADDED


def _same_pads(b: Builder, op: Convolution, image: Value, window: Sequence[int]) -> Value:
    """Compute the padding of an image whose size is not known."""
    reaches = [each.extent(size) - 1 for each, size in zip(op.dimensions(), window, strict=True)]
    rest = b.FloorMod(b.Sub(b.Shape(image), b.indices(1)), b.indices(op.strides))
    total = b.Maximum(b.Sub(b.indices([0, *reaches, 0]), rest), b.indices(0))
    before = b.FloorDiv(total, b.indices(2))
    return b.Pack([before, b.Sub(total, before)], axis=1)


def _viewed(b: Builder, x: Value, dtype: DType) -> Value:
    if x.node.op.name == "Bitcast" and x.node.inputs[0].dtype is dtype:
        return x.node.inputs[0]
    return x if x.dtype is dtype else b.Bitcast(x, type=dtype)
