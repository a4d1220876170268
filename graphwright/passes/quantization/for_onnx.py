"""Spells integer layers as ONNX does: float operators between DequantizeLinear and QuantizeLinear.

ONNX Runtime fuses each such group into one integer kernel.
"""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Node, Tensor, Value, dtypes
from graphwright.ops.integer_layers import BiasedProduct, DequantizeLinear, QuantizeLinear
from graphwright.passes.quantization.layers import Layer
from graphwright.passes.quantization.spelling import Levels, Scale
from graphwright.passes.quantization.weights import Rounded
from graphwright.rewrite import Builder


class OnnxSpelling:
    """The QDQ form."""

    rounds_convolutions = True

    def quantize(self, b: Builder, x: Value, scale: Scale) -> Value:
        return b.apply(QuantizeLinear.of(x.dtype, scale.zero), x, b.const(scale.step))

    def dequantize(self, b: Builder, x: Levels) -> Value:
        return _dequantized(b, x.value, *x.scale)

    def as_bytes(self, b: Builder, levels: Value) -> Value:
        return levels

    def pool(self, b: Builder, pool: Node, x: Levels) -> Value:
        return self.quantize(b, b.apply(pool.op, self.dequantize(b, x)), x.scale)

    def weights(self, layer: Layer, rounded: Rounded) -> Tensor:
        shape = layer.weights.shape if layer.convolution else rounded.levels.shape[1:]
        return Tensor.of(rounded.levels.reshape(shape))

    def layer(
        self,
        b: Builder,
        layer: Layer,
        x: Levels,
        rounded: Rounded,
        result: Scale | None,
        residual: tuple[Levels, Scale] | None,
    ) -> Value:
        scales = rounded.scales.astype(np.float32)
        units = scales * np.float32(x.scale.step)
        bias = _dequantized(b, b.const(np.rint(rounded.bias / units), dtypes.INT32), units)
        operands = (
            self.dequantize(b, x),
            _dequantized(b, b.const(self.weights(layer, rounded)), scales),
        )
        if layer.convolution:
            y = b.BiasAdd(b.apply(layer.convolution, *operands), bias)
        else:
            y = b.apply(BiasedProduct.of(dtypes.FLOAT32, 3), *operands, bias)
        if residual:
            summand, scale = residual
            branch = Levels(self.quantize(b, y, scale), scale)
            y = b.AddV2(self.dequantize(b, branch), self.dequantize(b, summand))
        return self.quantize(b, y, result) if result else y


def _dequantized(b: Builder, levels: Value, step: Array | float, zero: int = 0) -> Value:
    return b.apply(DequantizeLinear.of(levels.dtype, zero), levels, b.const(step))
