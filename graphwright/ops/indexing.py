"""Ops that read a tensor at listed positions, or find positions in it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, DType, Inferred, Op, Unsupported, dtypes, shapes
from graphwright.ir.shapes import Shape, ShapeError, TensorType
from graphwright.ir.traits import STEP
from graphwright.ops import indices
from graphwright.ops.families import DataMovement, Indexing
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register
from graphwright.ops.strict import decline, is_strict, strict_only


def _layout(source: Shape, where: Shape, axis: int, batch_dims: int) -> tuple[int, int, Shape]:
    """The axis and the number of batch axes, neither negative, and the result's shape."""
    axis = shapes.normalize_axis(axis, len(source))
    batch = batch_dims + len(where) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= min(axis, len(where)):
        raise ShapeError(f"{batch_dims} batch axes do not fit the operands")
    shared = map(shapes.merge, source[:batch], where[:batch])
    return axis, batch, (*shared, *source[batch:axis], *where[batch:], *source[axis + 1 :])


def gather(x: Array, where: Array, axis: int, batch_dims: int) -> Any:
    """Gather along an axis as GatherV2 does."""
    axis, batch, shape = _layout(x.shape, where.shape, axis, batch_dims)
    if is_strict() or 0 not in shape:  # TensorFlow checks no index if it has nothing to copy.
        indices.require_within(where, x.shape[axis])
    if 0 in shape:
        return np.empty(shapes.all_ints(shape) or (), x.dtype)
    if not batch and x.flags.c_contiguous:
        return np.asarray(x.take(where, axis), x.dtype)
    # Open grids over the leading axes, because np.take would first copy a broadcast `x` whole.
    grids: tuple[Array, ...] = np.indices(x.shape[:axis], sparse=True)
    leading = [grid.reshape(grid.shape + (1,) * (where.ndim - batch)) for grid in grids]
    aligned = where.reshape(where.shape[:batch] + (1,) * (axis - batch) + where.shape[batch:])
    index: tuple[Any, ...] = (*leading, aligned, ...)
    return x[index]


class Gathering(Indexing, DataMovement):
    """An op that reads its first operand at the positions in its second."""

    reads_part = True


@register("Gather", "GatherV2")
class Gather(Gathering):
    """Reads slices along one axis: the first, unless an operand says another."""

    may_alias_operand = False

    def infer(self, x: TensorType, where: TensorType, along: TensorType | None = None) -> Inferred:
        axis = 0 if along is None else indices.only_int(along)
        if x.shape is None or where.shape is None or axis is None:
            return None
        axis, batch, shape = _layout(x.shape, where.shape, axis, self.attr("batch_dims") or 0)
        if not x.items or batch or not indices.is_tracked(x.dtype, shape):
            return x.with_shape(shape)
        static, wanted = shapes.all_ints(x.shape), where.ints
        if static is None or wanted is None or not all(0 <= i < static[axis] for i in wanted):
            return x.with_shape(shape)
        positions: list[Iterable[int]] = [range(size) for size in static]
        positions[axis] = wanted
        return TensorType(x.dtype, shape, indices.picked(x, positions))

    def compute(self, x: Array, where: Array, along: Array | None = None) -> Any:
        axis = 0 if along is None else int(indices.scalar(along))
        return gather(x, where, axis, self.attr("batch_dims") or 0)


def coordinates(where: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Make the NumPy index for positions whose coordinates lie along the last axis of `where`."""
    if not where.ndim or not 0 < where.shape[-1] <= min(len(shape), 7):
        raise Unsupported("a position needs one to seven coordinates, and an axis for each")
    columns = tuple(where[..., axis] for axis in range(where.shape[-1]))
    for column, size in zip(columns, shape, strict=False):
        indices.require_within(column, size)
    return columns


@register()
class GatherNd(Gathering):
    def infer(self, x: TensorType, where: TensorType) -> Inferred:
        if x.shape is None or not where.shape or not isinstance(depth := where.shape[-1], int):
            return None
        return x.with_shape(where.shape[:-1] + x.shape[depth:])

    def compute(self, x: Array, where: Array) -> Computed:
        if not x.size:
            decline("TensorFlow rejects most reads of an empty tensor")
        if where.shape[-1:] == (0,):
            decline("a position has no coordinates")
            return np.broadcast_to(x, where.shape[:-1] + x.shape)
        return np.asarray(x[coordinates(where, x.shape)], x.dtype)


@register()
class Where(Op):
    bounded = has_dynamic_size = True

    def infer(self, x: TensorType) -> Inferred:
        return TensorType(dtypes.INT64, (None, x.rank))

    def compute(self, x: Array) -> Computed:
        if not x.ndim:
            decline("not every kernel takes a scalar")
        indices.require_rank_at_most(x.ndim, 5)
        indices.require_small((x.size, x.ndim))
        return np.argwhere(x).astype(np.int64)


@strict_only
def _require_ordered(x: Array) -> None:
    indices.require_small(x.shape)
    if x.dtype.kind == "c" or (x != x).any():
        raise Unsupported("kernels differ on values that have no order")


@register()
class Unique(Op):
    bounded = has_dynamic_size = True
    conditioning = STEP
    out_idx: DType

    def infer(self, x: TensorType) -> Inferred:
        return [x.with_shape((None,)), TensorType(self.out_idx, x.dims(1))]

    def compute(self, x: Array) -> Computed:
        _require_ordered(x)
        seen: dict[object, int] = {}
        ranks = [seen.setdefault(value, len(seen)) for value in indices.vector(x)]
        return [np.array(list(seen), x.dtype), np.array(ranks, self.out_idx.numpy)]


@register("UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
class UniqueSlices(Op):
    """A Unique that may take an axis, and may count."""

    has_dynamic_size, conditioning = True, STEP

    def run(self, x: Array, along: Array | None = None) -> Computed:
        if along is None or not along.size:
            along = np.zeros(x.ndim, int)  # Without an axis, only a vector will do.
        axis = shapes.normalize_axis(along.item(), x.ndim)
        seen: dict[object, int] = {}
        slices = (tuple(each.ravel().tolist()) for each in np.moveaxis(x[..., None], axis, 0))
        ranks = np.array([seen.setdefault(key, len(seen)) for key in slices], int)
        _, firsts, counts = np.unique(ranks, return_index=True, return_counts=True)
        return [x.take(firsts, axis), ranks, counts][: len(self.output_dtypes)]


@register()
class ListDiff(Op):
    bounded = has_dynamic_size = True
    out_idx: DType

    def infer(self, x: TensorType, y: TensorType) -> Inferred:
        return [x.with_shape((None,)), TensorType(self.out_idx, (None,))]

    def compute(self, x: Array, y: Array) -> Computed:
        _require_ordered(x)
        excluded = set(indices.vector(y))
        kept = [i for i, value in enumerate(indices.vector(x)) if value not in excluded]
        positions = np.array(kept, self.out_idx.numpy)
        return [x[positions], positions]


@register()
class TopK(Op):
    k: int

    def infer(self, x: TensorType) -> Inferred:
        shape = x.shape and (*x.shape[:-1], self.k)
        return [x.with_shape(shape), TensorType(dtypes.INT32, shape)]


@register()
class TopKV2(Op):
    sorted: bool
    index_type: DType

    def infer(self, x: TensorType, k: TensorType) -> Inferred:
        if x.shape is None:
            return None
        shape = (*x.shape[:-1], indices.as_size(indices.only_item(k)))
        return [x.with_shape(shape), TensorType(self.index_type, shape)]

    def compute(self, x: Array, k: Array) -> Computed:
        count, last = int(indices.scalar(k)), x.shape[-1] - 1
        if not 0 <= count <= last + 1:
            raise ShapeError(f"cannot take {count} of {last + 1} elements")
        if count > 1 and not self.sorted:
            decline("the order is unspecified")
        if self.index_type is dtypes.INT16 and last >= 2**15:
            raise Unsupported("the positions overflow")
        _require_ordered(x)
        # Sorting the reversed rows and reversing the result puts the first of equals first.
        order = last - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :count]
        return [np.take_along_axis(x, order, -1), order.astype(self.index_type.numpy)]


@register("InTopK", "InTopKV2")
class InTopK(Indexing):
    """Ties count for the target. A target out of range, or a score that is not finite, fails."""

    def infer(self, scores: TensorType, targets: TensorType, *_: TensorType) -> Inferred:
        return TensorType(dtypes.BOOL, (shapes.merge(scores.dims(2)[0], targets.dims(1)[0]),))

    def run(self, scores: Array, targets: Array, k: Array | None = None) -> Any:
        xp, (rows, classes) = namespace(scores, targets, k), scores.shape
        if targets.shape != (rows,):
            raise ShapeError("each row needs a target")
        is_target = targets[:, None] == xp.arange(classes)
        better = (scores > xp.where(is_target, scores, 0).sum(1, keepdims=True)).sum(1)
        is_valid = is_target.any(1) & xp.isfinite(scores).all(1)
        return is_valid & (better < (self.attr("k") if k is None else k))
