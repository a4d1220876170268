"""Batch and local response normalization."""

from __future__ import annotations

from typing import ClassVar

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
    shapes,
)
from graphwright.ops.numeric import HALF, Numeric, require_finite
from graphwright.ops.registry import register


@register("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
class FusedBatchNorm(Numeric):
    """Gives the result, the mean, the variance, and reserves that each device fills its own way."""

    accepts: ClassVar = HALF | {dtypes.FLOAT32}
    bounded: ClassVar = True
    data_format: str
    epsilon: float
    is_training: bool

    def channel_axis(self, rank: int) -> int:
        if rank not in (4, 5):
            raise ShapeError("the input must have four or five axes")
        return 1 if self.data_format.startswith("NC") else rank - 1

    def infer(self, x: TensorType, scale: TensorType, *_: TensorType) -> Inferred:
        shape, channels = x.shape, scale.dims(1)[0]
        if shape is not None:
            axis = self.channel_axis(len(shape))
            channels = shapes.merge(shape[axis], channels)
            shape = (*shape[:axis], channels, *shape[axis + 1 :])
        statistic = scale.with_shape((channels,))
        return [x.with_shape(shape), statistic, statistic, *map(TensorType, self.output_dtypes[3:])]

    def compute(self, x: Array, *vectors: Array) -> Computed:
        self.require_kernel()
        if self.is_training:
            raise Unsupported("the gradient reads reserves whose meaning depends on the device")
        axis = self.channel_axis(x.ndim)
        if any(vector.shape != (x.shape[axis],) for vector in vectors):
            raise ShapeError("each parameter must have one element for each channel")
        if not x.size:
            raise Unsupported("kernels fill the statistics of an empty batch differently")
        per_channel = (-1,) + (1,) * (x.ndim - axis - 1)
        scale, offset, mean, variance = (self.working(v).reshape(per_channel) for v in vectors)
        factor = scale / np.sqrt(variance + self.epsilon)
        y = self.rounded((self.working(x) - mean) * factor + offset)
        require_finite(y)
        # Outside training nothing reads the reserves, and TensorFlow leaves them uninitialized.
        outputs = [y, *vectors[2:], *vectors[2:], np.zeros((), np.float32)]
        return outputs[: len(self.output_dtypes)]


@register("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
class FusedBatchNormGrad(Op):
    def infer(self, dy: TensorType, x: TensorType, scale: TensorType, *_: TensorType) -> Inferred:
        dx = x.with_shape(shapes.merge_shapes(x.shape, dy.shape))
        vector = scale.with_shape(scale.dims(1))
        return [dx, vector, vector, *map(TensorType, self.output_dtypes[3:])]


@register()
class LRN(Op):
    def infer(self, x: TensorType) -> Inferred:
        return x.with_shape(x.dims(4))
