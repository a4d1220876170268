"""Ops that read a tensor at listed positions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ops import indices
from graphwright.ops.registry import register


def _layout(source: Shape, where: Shape, axis: int, batch_dims: int) -> tuple[int, int, Shape]:
    """The axis and the number of batch axes, both counted from the front, and the result's shape."""
    axis = shapes.normalize_axis(axis, len(source))
    batch = batch_dims + len(where) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= min(axis, len(where)):
        raise ShapeError(f"{batch_dims} batch axes do not fit the operands")
    shared = map(shapes.merge, source[:batch], where[:batch])
    return axis, batch, (*shared, *source[batch:axis], *where[batch:], *source[axis + 1 :])


def _gathered(x: TensorType, where: TensorType, axis: int | None, batch_dims: int) -> Inferred:
    if x.shape is None or where.shape is None or axis is None:
        return None
    axis, batch, shape = _layout(x.shape, where.shape, axis, batch_dims)
    if not x.items or batch or not indices.is_followed(x.dtype, shape):
        return x.with_shape(shape)
    static, wanted = shapes.all_ints(x.shape), where.ints
    if static is None or wanted is None or not all(0 <= i < static[axis] for i in wanted):
        return x.with_shape(shape)
    positions: list[Iterable[int]] = [range(size) for size in static]
    positions[axis] = wanted
    return TensorType(x.dtype, shape, indices.picked(x, positions))


def _gather(x: Array, where: Array, axis: int, batch_dims: int) -> Array:
    axis, batch, shape = _layout(x.shape, where.shape, axis, batch_dims)
    indices.require_within(where, x.shape[axis])
    if 0 in shape:
        return np.empty(shapes.all_ints(shape) or (), x.dtype)
    # Open grids over the leading axes, because np.take would first copy a broadcast `x` whole.
    grids = np.indices(x.shape[:axis], sparse=True)
    leading = [grid.reshape(grid.shape + (1,) * (where.ndim - batch)) for grid in grids]
    aligned = where.reshape(where.shape[:batch] + (1,) * (axis - batch) + where.shape[batch:])
    result: Array = x[(*leading, aligned, ...)]
    return result


@register()
class GatherV2(Op):
    moves_data: ClassVar = True
    batch_dims: int

    def infer(self, x: TensorType, where: TensorType, axis: TensorType) -> Inferred:
        return _gathered(x, where, indices.only_int(axis), self.batch_dims)

    def compute(self, x: Array, where: Array, axis: Array) -> Computed:
        return _gather(x, where, int(indices.scalar(axis)), self.batch_dims)


@register()
class Gather(Op):
    moves_data: ClassVar = True

    def infer(self, x: TensorType, where: TensorType) -> Inferred:
        return _gathered(x, where, 0, 0)

    def compute(self, x: Array, where: Array) -> Computed:
        return _gather(x, where, 0, 0)
