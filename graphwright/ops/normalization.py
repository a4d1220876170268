"""Batch and local response normalization."""

from __future__ import annotations

import functools
import math

import numpy as np

from graphwright.ir import Array, Attrs, Computed, DType, Inferred, Op, Unsupported, dtypes, shapes
from graphwright.ir.shapes import ShapeError, TensorType
from graphwright.ir.traits import INFER, SMOOTH, THRESHOLD, Conditioning, Ports
from graphwright.ops.families import Formatted, KeepsShape
from graphwright.ops.numeric import HALF, Numeric, namespace, require_finite, widened
from graphwright.ops.registry import derive, register


class BatchNorm(Formatted, Numeric):
    """A batch normalization or its gradient."""

    precision = INFER
    may_alias_operand = False

    data_format: str
    epsilon: float
    is_training: bool

    @property
    def stated_rank(self) -> int | None:
        return None if self.name.endswith("V3") else 4

    @property
    def cpu_takes_channels_first(self) -> bool:
        return self.is_training or not self.is_backward  # It transposes inside.

    @property
    def onednn_takes_channels_first(self) -> bool:
        return super().onednn_takes_channels_first and self.cpu_takes_channels_first

    def with_precision(self, dtype: DType) -> tuple[str, Attrs]:
        name, attrs = super().with_precision(dtype)
        # The first version has no float32 statistics beside 16-bit images.
        return (name, attrs) if "U" in attrs else (f"{name}V2", {**attrs, "U": dtypes.FLOAT32})

    def channel_axis(self, rank: int) -> int:
        """Find the channel axis of an image of this rank."""
        if rank not in (4, 5):
            raise ShapeError("the input must have four or five axes")
        return 1 if self.is_channels_first else rank - 1

    def axes(self, x: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Give the axes that statistics are taken over, and the shape in which those broadcast."""
        channels = self.channel_axis(x.ndim)
        others = tuple(axis for axis in range(x.ndim) if axis != channels)
        return others, (x.shape[channels],) + (1,) * (x.ndim - channels - 1)


@register("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", versions=True)
class FusedBatchNorm(BatchNorm):
    """Gives the result, the mean, the variance, and reserves that each device fills its own way."""

    accepts = HALF | {dtypes.FLOAT32}
    bounded = True
    flops_per_element = 4
    ports = Ports(exact=False)

    @functools.cached_property
    def conditioning(self) -> Conditioning:
        return THRESHOLD if self.is_training else SMOOTH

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
        _, along = self.axes(x)
        if any(vector.shape != along[:1] for vector in vectors):
            raise ShapeError("each parameter must have one element for each channel")
        if not x.size:
            raise Unsupported("kernels fill the statistics of an empty batch differently")
        scale, offset, mean, variance = (self.working(v).reshape(along) for v in vectors)
        factor = scale / np.sqrt(variance + self.epsilon)
        y = self.rounded((self.working(x) - mean) * factor + offset)
        require_finite(y)
        # Outside training nothing reads the reserves, and TensorFlow leaves them uninitialized.
        outputs = [y, *vectors[2:], *vectors[2:], np.zeros((), np.float32)]
        return outputs[: len(self.output_dtypes)]

    def run(self, x: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> Computed:
        """Normalize, and put the mean and the variance that were used in the reserves."""
        xp = namespace(x, scale, offset, mean, variance)
        axes, along = self.axes(x)
        wide = widened(x)
        used = moving = [mean, variance]
        if self.is_training:
            count = math.prod(x.shape[axis] for axis in axes)
            rate = self.attr("exponential_avg_factor")
            used = [wide.mean(axes), wide.var(axes)]
            moving = [used[0], used[1] * (count / max(count - 1, 1))]
            if rate != 1:
                pairs = zip((mean, variance), moving, strict=True)
                moving = [(1 - rate) * old + rate * new for old, new in pairs]
        factor = scale / xp.sqrt(used[1] + self.epsilon)
        y = (wide - used[0].reshape(along)) * factor.reshape(along)
        y += offset.reshape(along)
        outputs = [y.astype(x.dtype, copy=False), *moving, *used, np.zeros((), np.float32)]
        return outputs[: len(self.output_dtypes)]


@register("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
class FusedBatchNormGrad(BatchNorm):
    is_backward, flops_per_element = True, 8
    ports = Ports((0, 1), exact=False)

    def infer(self, dy: TensorType, x: TensorType, scale: TensorType, *_: TensorType) -> Inferred:
        dx = x.with_shape(shapes.merge_shapes(x.shape, dy.shape))
        vector = scale.with_shape(scale.dims(1))
        return [dx, vector, vector, *map(TensorType, self.output_dtypes[3:])]

    def run(
        self, dy: Array, x: Array, scale: Array, mean: Array, variance: Array, *_: Array
    ) -> Computed:
        xp, (axes, along), dy = namespace(dy, x, variance), self.axes(x), widened(dy)
        inverse = 1 / xp.sqrt(variance + self.epsilon)
        normalized = (widened(x) - mean.reshape(along)) * inverse.reshape(along)
        d_scale, d_offset = (dy * normalized).sum(axes), dy.sum(axes)
        if self.is_training:
            count = max(1, math.prod(x.shape[axis] for axis in axes))
            dy = dy - (d_offset.reshape(along) + normalized * d_scale.reshape(along)) / count
        dx, unused = dy * (scale * inverse).reshape(along), np.zeros(0, np.float32)
        return [dx.astype(x.dtype), d_scale, d_offset, unused, unused]


@register()
class LRN(Op):
    def infer(self, x: TensorType) -> Inferred:
        return x.with_shape(x.dims(4))

    def run(self, x: Array) -> Computed:
        radius, wide = self.attr("depth_radius"), widened(x)
        squares = namespace(x).pad(wide * wide, [(0, 0)] * 3 + [(radius, radius)])
        total = sum(squares[..., k : k + x.shape[3]] for k in range(2 * radius + 1))
        y: Array = wide * (self.attr("bias") + self.attr("alpha") * total) ** -self.attr("beta")
        return y.astype(x.dtype)


derive(KeepsShape, "LRNGrad", is_backward=True)
