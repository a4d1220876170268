"""Adding a vector along the channel axis."""

from __future__ import annotations

from graphwright.ir import Array, Computed, Inferred, Op, ShapeError, TensorType, shapes
from graphwright.ops.registry import register


@register()
class BiasAdd(Op):
    data_format: str

    def channel_axis(self, rank: int) -> int:
        if rank < 2:
            raise ShapeError("the input must have at least two axes")
        return 1 if self.data_format == "NCHW" else rank - 1

    def infer(self, x: TensorType, bias: TensorType) -> Inferred:
        if x.shape is None:
            return None
        axis = self.channel_axis(len(x.shape))
        channels = shapes.merge(x.shape[axis], bias.dims(1)[0])
        return x.with_shape((*x.shape[:axis], channels, *x.shape[axis + 1 :]))

    def compute(self, x: Array, bias: Array) -> Computed:
        axis = self.channel_axis(x.ndim)
        if bias.shape != (x.shape[axis],):
            raise ShapeError("the bias must have one element for each channel")
        result: Array = x + bias.reshape(bias.shape + (1,) * (x.ndim - axis - 1))
        return result
