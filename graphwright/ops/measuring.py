"""Ops that read, check or combine shapes."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Computed, DType, Inferred, Op, ShapeAttr, dtypes, shapes
from graphwright.ir.shapes import Dim, ShapeError, TensorType
from graphwright.ir.traits import CLEAR, NONE, Outputs, Ports
from graphwright.ops import indices
from graphwright.ops.families import DataMovement, Forwarding, Measurement
from graphwright.ops.registry import register


def _fitting(dims: shapes.Shape, dtype: DType) -> shapes.Shape:
    limit = 2**31 if dtype is dtypes.INT32 else 2**63
    for dim in dims:
        if isinstance(dim, int) and dim >= limit:
            raise ShapeError(f"{dim} does not fit {dtype}")
    return dims


def _listing(dims: shapes.Shape | None, dtype: DType) -> TensorType:
    """The type of a vector that holds `dims`."""
    if dims is None:
        return TensorType(dtype, (None,))
    return indices.holding(dtype, (len(dims),), _fitting(dims, dtype))


def _array(dims: shapes.Shape, dtype: DType) -> Array:
    return np.array(_fitting(dims, dtype), dtype.numpy)


class TensorMeasurement(Measurement):
    """An op that gives the shape, the size or the rank of a plain tensor."""

    precision, conditioning = CLEAR, NONE
    may_alias_operand = False
    ports = Ports(outputs=Outputs.SAME)


@register()
class Shape(TensorMeasurement):
    ports = Ports(None, outputs=Outputs.SHAPES)
    out_type: DType

    def infer(self, x: TensorType) -> Inferred:
        return _listing(x.shape, self.out_type)

    def compute(self, x: Array) -> Computed:
        return _array(x.shape, self.out_type)


@register()
class ShapeN(TensorMeasurement):
    ports = Ports(None, outputs=Outputs.SHAPES)
    out_type: DType

    def infer(self, *inputs: TensorType) -> Inferred:
        return [_listing(x.shape, self.out_type) for x in inputs]

    def compute(self, *inputs: Array) -> Computed:
        return [_array(x.shape, self.out_type) for x in inputs]


@register()
class Size(TensorMeasurement):
    out_type: DType

    def infer(self, x: TensorType) -> Inferred:
        size = x.size
        items = None if size is None else _fitting((size,), self.out_type)
        return TensorType(self.out_type, (), items)

    def compute(self, x: Array) -> Computed:
        return _array((x.size,), self.out_type).reshape(())


@register()
class Rank(TensorMeasurement):
    def infer(self, x: TensorType) -> Inferred:
        return TensorType(dtypes.INT32, (), None if x.shape is None else (len(x.shape),))

    def compute(self, x: Array) -> Computed:
        return np.array(x.ndim, np.int32)


@register()
class EnsureShape(Forwarding, DataMovement):
    is_view = True
    ports = Ports()
    shape: ShapeAttr

    def infer(self, x: TensorType) -> Inferred:
        return x._replace(shape=shapes.merge_shapes(x.shape, self.shape.dims))

    def compute(self, x: Array) -> Computed:
        shapes.merge_shapes(x.shape, self.shape.dims)
        return x


@register()
class BroadcastArgs(Op):
    def infer(self, a: TensorType, b: TensorType) -> Inferred:
        return _listing(shapes.broadcast(indices.entries(a), indices.entries(b)), a.dtype)

    def compute(self, a: Array, b: Array) -> Computed:
        return np.array(shapes.broadcast(indices.sizes(a), indices.sizes(b)), a.dtype)


def may_be_one(dim: Dim) -> bool:
    """Whether a dimension could be 1 in some run."""
    return dim is None or shapes.may_wrap(dim) or (dim if isinstance(dim, int) else dim.factor) == 1


def _summed_axes(own: shapes.Shape, other: shapes.Shape) -> shapes.Shape | None:
    """None of the axes if the shapes are equal, else all where `own` is 1 or absent."""
    if shapes.same(own, other):
        return ()
    if any(dim != 1 and may_be_one(dim) for dim in own):
        return None
    padded = (1,) * (len(other) - len(own)) + own
    axes = tuple(axis for axis, dim in enumerate(padded) if dim == 1)
    surely_differ = len(own) != len(other) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(own, other, strict=True)
    )
    return axes if surely_differ or not axes else None


@register()
class BroadcastGradientArgs(Op):
    is_backward = True

    def infer(self, a: TensorType, b: TensorType) -> Inferred:
        left, right = indices.entries(a), indices.entries(b)
        if left is None or right is None:
            return [_listing(None, a.dtype)] * 2
        shapes.broadcast(left, right)
        return [_listing(_summed_axes(*pair), a.dtype) for pair in ((left, right), (right, left))]

    def compute(self, a: Array, b: Array) -> Computed:
        left, right = indices.sizes(a), indices.sizes(b)
        shapes.broadcast(left, right)
        return [np.array(_summed_axes(*pair), a.dtype) for pair in ((left, right), (right, left))]
