"""Sparse tensors, and the searching with which features are prepared."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Op, ShapeError, shapes
from graphwright.ir.traits import SMOOTH
from graphwright.ops import indices
from graphwright.ops.families import Indexing
from graphwright.ops.indexing import coordinates
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register


def from_rows(rows: Sequence[Any]) -> list[Array]:
    """Make the sparse matrix whose rows start with these values."""
    where = [(number, column) for number, row in enumerate(rows) for column in range(len(row))]
    values = np.array(list(itertools.chain(*rows)), object)
    return [
        np.reshape(where, (-1, 2)),
        values,
        np.array([len(rows), max(map(len, rows), default=0)]),
    ]


def _ordered(where: Array, values: Array) -> list[Array]:
    order = np.lexsort(where.T[::-1])
    return [where[order], values[order]]


def _added(dense: Array, where: Array, values: Array) -> Array:
    np.add.at(dense, coordinates(where, dense.shape), values)
    return dense


@register()
class SparseReorder(Indexing):
    def run(self, where: Array, values: Array, _: Array) -> Computed:
        return _ordered(where, values)


@register()
class SparseSlice(Indexing):
    def run(self, where: Array, values: Array, shape: Array, start: Array, size: Array) -> Computed:
        kept = ((where >= start) & (where - start < size)).all(1)
        return [where[kept] - start, values[kept], np.minimum(shape - start, size).clip(0)]


@register()
class SparseConcat(Indexing):
    def run(self, *operands: Array) -> Computed:
        count, axis = self.attr("N"), self.attr("concat_dim")
        where, values, sizes = (operands[k * count : (k + 1) * count] for k in range(3))
        if len({tuple(np.delete(size, axis)) for size in sizes}) > 1:
            raise ShapeError("the other axes must have the same sizes")
        ends = np.zeros((count + 1, len(sizes[0])), np.int64)
        ends[1:, axis] = np.cumsum([size[axis] for size in sizes])
        moved = np.concatenate(list(map(np.add, where, ends)))
        return [*_ordered(moved, np.concatenate(values)), np.maximum(sizes[0], ends[-1])]


@register()
class SparseTensorDenseAdd(Indexing):
    def run(self, where: Array, values: Array, shape: Array, dense: Array) -> Computed:
        shapes.merge_shapes(indices.vector(shape), dense.shape)
        return _added(dense.copy(), where, values)


@register()
class SparseReduceSum(Indexing):
    def run(self, where: Array, values: Array, shape: Array, listed: Array) -> Computed:
        axes = [shapes.normalize_axis(axis, len(shape)) for axis in listed.ravel().tolist()]
        is_kept = ~np.isin(np.arange(len(shape)), axes)
        total = _added(np.zeros(np.where(is_kept, shape, 1), values.dtype), where * is_kept, values)
        return total if self.attr("keep_dims") else total.reshape(shape[is_kept])


@register()
class SparseFillEmptyRows(Indexing):
    def run(self, where: Array, values: Array, shape: Array, filler: Array) -> Computed:
        indices.require_within(where[:, 0], int(shape[0]))
        is_empty = np.bincount(where[:, 0], minlength=shape[0]) == 0
        added = np.zeros((is_empty.sum(), len(shape)), np.int64)
        added[:, 0] = np.flatnonzero(is_empty)
        joined = np.concatenate([where, added])
        order = np.argsort(joined[:, 0], kind="stable")
        filled = np.concatenate([values, np.broadcast_to(filler, len(added))])
        return [joined[order], filled[order], is_empty, np.argsort(order)[: len(where)]]


@register()
class SparseFillEmptyRowsGrad(Op):
    is_backward = True

    def run(self, places: Array, dy: Array) -> Computed:
        indices.require_within(places, len(dy))
        return [dy[places], np.delete(dy, places).sum()]


@register()
class SparseReshape(Indexing):
    def run(self, where: Array, shape: Array, target: Array) -> Computed:
        size, known = math.prod(shape.tolist()), math.prod(target[target != -1].tolist())
        target = np.where(target == -1, size // max(known, 1), target)
        if math.prod(target.tolist()) != size:
            raise ShapeError(f"cannot give {size} elements the shape {target.tolist()}")
        if not len(where):
            return [np.zeros((0, len(target))), target]
        flat = np.ravel_multi_index(tuple(where.T), tuple(shape))
        return [np.stack(np.unravel_index(flat, tuple(target)), 1), target]


@register()
class SparseTensorDenseMatMul(Indexing):
    def run(self, where: Array, values: Array, shape: Array, dense: Array) -> Computed:
        if self.attr("adjoint_a"):
            where, values, shape = where[:, ::-1], values.conj(), shape[::-1]
        dense = dense.T.conj() if self.attr("adjoint_b") else dense
        for column, size in zip(where.T, (shape[0], len(dense)), strict=True):
            indices.require_within(column, int(size))
        total = np.zeros((shape[0], dense.shape[1]), dense.dtype)
        np.add.at(total, where[:, 0], values[:, None] * dense[where[:, 1]])
        return total


@register("UpperBound", "LowerBound")
class Bound(Op):
    """UpperBound or LowerBound: a binary search in each sorted row."""

    def run(self, rows: Array, values: Array) -> Computed:
        xp, side = namespace(rows, values), "right" if self.name == "UpperBound" else "left"
        found = [xp.searchsorted(*pair, side=side) for pair in zip(rows, values, strict=True)]
        places: Array = xp.asarray(found).reshape(values.shape)
        # No element is less than NaN, and none is greater.
        return places * (values == values) if side == "left" else places


@register()
class Bucketize(Op):
    def run(self, x: Array) -> Any:
        xp, boundaries = namespace(x), np.array(self.attr("boundaries"), np.float32)
        return xp.searchsorted(boundaries, x, side="right")


@register()
class DynamicPartition(Indexing):
    has_dynamic_size, conditioning = True, SMOOTH

    def run(self, x: Array, parts: Array) -> Computed:
        indices.require_within(parts, len(self.output_dtypes))
        return [x[parts == part] for part in range(len(self.output_dtypes))]
