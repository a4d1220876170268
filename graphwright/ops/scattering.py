"""Ops that write values to listed positions."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Computed, Inferred, ShapeError, TensorType, Unsupported, shapes
from graphwright.ir.shapes import Dim
from graphwright.ops import indices
from graphwright.ops.families import ADD, MAX, MIN, SUB, Combining, Indexing, KeepsShape
from graphwright.ops.indexing import coordinates
from graphwright.ops.registry import derive, register
from graphwright.ops.strict import decline, strict_only


def _targets(where: Array, updates: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    if where.ndim < 2 or 0 in shape:
        decline("TensorFlow has special rules for flat indices and empty tensors")
        where = where.reshape(-1, 1) if where.ndim < 2 else where
    targets = coordinates(where, shape)
    if updates.shape != where.shape[:-1] + shape[len(targets) :]:
        raise ShapeError("each position needs one update")
    return targets


def combine_at(
    combine: np.ufunc | None, x: Array, targets: tuple[Array, ...], updates: Array
) -> None:
    """Change `x` in place. Without `combine`, the last update of a position replaces it."""
    if combine is None:
        x[targets] = updates
    else:
        combine.at(x, targets, updates)


def _added(result: Array, where: Array, updates: Array) -> Array:
    if result.dtype.kind == "O":
        raise Unsupported("strings are not summed")
    np.add.at(result, _targets(where, updates, result.shape), updates)
    return result


@strict_only
def _require_distinct(positions: Array) -> None:
    if len(np.unique(positions)) != positions.size:
        raise Unsupported("which of two writes to one position wins is unspecified")


class TensorScatter(Combining, Indexing):
    """An op that combines updates into listed positions of a new tensor."""


@register()
class ScatterNd(TensorScatter):
    exact, combiner = False, ADD

    def infer(self, where: TensorType, updates: TensorType, shape: TensorType) -> Inferred:
        return updates.with_shape(indices.as_shape(shape))

    def compute(self, where: Array, updates: Array, shape: Array) -> Computed:
        return _added(np.zeros(indices.sizes(shape), updates.dtype), where, updates)


@register()
class TensorScatterAdd(TensorScatter, KeepsShape):
    exact, combiner = False, ADD

    def compute(self, x: Array, where: Array, updates: Array) -> Computed:
        return _added(x.copy(), where, updates)


@register()
class TensorScatterUpdate(TensorScatter, KeepsShape):
    moves_data = True

    def compute(self, x: Array, where: Array, updates: Array) -> Computed:
        targets = _targets(where, updates, x.shape)
        _require_distinct(np.ravel_multi_index(targets, x.shape[: len(targets)]))
        result = x.copy()
        result[targets] = updates
        return result


for _how in (SUB, MIN, MAX):
    derive(TensorScatter, f"TensorScatter{_how.value}", combiner=_how)
derive(TensorScatter, "ScatterNdNonAliasingAdd", combiner=ADD)


@register()
class SparseToDense(Indexing):
    moves_data = True
    validate_indices: bool

    def infer(self, _: TensorType, shape: TensorType, *values: TensorType) -> Inferred:
        return values[0].with_shape(indices.as_shape(shape))

    def compute(self, where: Array, shape: Array, values: Array, filler: Array) -> Computed:
        dims = indices.sizes(shape)
        rows = where.reshape(-1, 1) if where.ndim < 2 else where
        if rows.shape[1:] != (len(dims),) or values.shape not in ((), rows.shape[:1]):
            raise ShapeError("each position needs a coordinate for each axis, and a value")
        if not len(rows) and 0 in dims:
            decline("TensorFlow has special rules for empty tensors")
            return np.empty(dims, values.dtype)
        offsets = np.ravel_multi_index(coordinates(rows, dims), dims)
        if self.validate_indices and (np.diff(offsets) <= 0).any():
            raise ShapeError("the positions must ascend")
        _require_distinct(offsets)
        result = np.full(dims, indices.scalar(filler))
        result.reshape(-1)[offsets] = values
        return result


@register("DynamicStitch", "ParallelDynamicStitch")
class DynamicStitch(Indexing):
    moves_data = bounded = True
    N: int

    def infer(self, *inputs: TensorType) -> Inferred:
        places, parts = inputs[: self.N], inputs[self.N :]
        row = None
        for where, part in zip(places, parts, strict=True):
            if where.shape is not None and part.shape is not None:
                row = shapes.merge_shapes(row, part.shape[len(where.shape) :])
        if row is None:
            return None
        known = [positions for where in places if (positions := where.ints) is not None]
        last = max((i for positions in known for i in positions), default=-1)
        if len(known) == self.N and row == () and indices.is_tracked(parts[0].dtype, (last + 1,)):
            written: dict[int, Dim] = {}
            for at, part in zip(known, parts, strict=True):
                written.update(zip(at, part.items or [None] * len(at), strict=True))
            # Where the order of writes is open, so is the result of two to one place.
            if self.name == "DynamicStitch" or len(written) == sum(map(len, known)):
                items = tuple(map(written.get, range(last + 1)))
                return indices.holding(parts[0].dtype, (last + 1,), items)
        return parts[0].with_shape((max(last + 1, 0) if len(known) == self.N else None, *row))

    def compute(self, *inputs: Array) -> Computed:
        places, parts = inputs[: self.N], inputs[self.N :]
        indices.require_small((sum(x.size for x in inputs),))
        row = parts[0].shape[places[0].ndim :]
        pairs = list(zip(places, parts, strict=True))
        if any(part.shape != where.shape + row for where, part in pairs):
            raise ShapeError("each position needs a row, and all rows one shape")
        order = np.concatenate([where.ravel() for where in places])
        rows = np.concatenate([part.reshape((where.size, *row)) for where, part in pairs])
        # The last write to a position wins, so look for the first from the end.
        written, latest = np.unique(order[::-1], return_index=True)
        result: Array = rows[::-1][latest]
        if not np.array_equal(written, np.arange(len(written))):
            decline("a row that nothing is written to is left uninitialized")
            indices.require_within(written, int(written[-1]) + 1)
            sparse = np.full((written[-1] + 1, *row), indices.zero_like(rows))
            sparse[written] = result
            return sparse
        return result
