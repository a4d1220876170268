"""Matrix products and biases."""

from __future__ import annotations

from graphwright.onnx.arrays import cast, moveaxis, unsqueeze
from graphwright.onnx.table import Site, lowers
from graphwright.onnx.values import Traced, emit


@lowers("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matrix_product(at: Site, x: Traced, y: Traced) -> Traced:
    x = moveaxis(x, -1, -2) if at["transpose_a"] or at["adj_x"] else x
    y = moveaxis(y, -1, -2) if at["transpose_b"] or at["adj_y"] else y
    return cast(x, at.dtype) @ cast(y, at.dtype)


@lowers("BiasedProduct")
def _biased_product(_: Site, x: Traced, weights: Traced, bias: Traced) -> Traced:
    return emit.Gemm(x, weights, bias)


@lowers("BiasAdd", "BiasAddV1")
def _bias_add(at: Site, x: Traced, bias: Traced) -> Traced:
    return x + (unsqueeze(bias, *range(1, x.rank - 1)) if at.op.is_channels_first else bias)
