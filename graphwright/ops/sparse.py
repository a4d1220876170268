"""Sparse tensors, and the counting and searching with which features are prepared."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Op, ShapeError
from graphwright.ir.traits import SMOOTH
from graphwright.ops import indices
from graphwright.ops.families import Indexing
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register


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


@register("Bincount", "DenseBincount")
class Bincount(Indexing):
    def run(self, x: Array, size: Array, weights: Array) -> Computed:
        rows = x if self.name == "DenseBincount" and x.ndim == 2 else x.reshape(1, x.size)
        if rows.min(initial=0) < 0:
            raise ValueError("a value to count is negative")
        counts, kept = np.zeros((len(rows), int(size)), weights.dtype), rows < size
        amounts = weights.reshape(rows.shape)[kept] if weights.size else 1
        np.add.at(counts, (np.nonzero(kept)[0], rows[kept]), amounts)
        counts = (counts > 0) if self.attr("binary_output") else counts
        return counts if rows is x else counts[0]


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
