"""Ragged tensors: flat values, and for each ragged axis the positions at which its rows start."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Op, ShapeError, Unsupported, shapes
from graphwright.ops import indices
from graphwright.ops.families import Indexing
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register

BAD_ROWS = "the rows must follow one another, from the first value to the last"


def _ascends(x: Any) -> Any:
    return (x[:1] >= 0).all() & (x[1:] >= x[:-1]).all()


def require_splits(splits: Array, count: int) -> None:
    """Raise unless these divide `count` values into rows."""
    if splits.ndim != 1 or splits[0] or splits[-1] != count or not _ascends(splits):
        raise ShapeError(BAD_ROWS)


def rows_of(splits: Array) -> Array:
    """Give the row of each value."""
    return np.repeat(np.arange(len(splits) - 1), np.diff(splits))


def _runs(lengths: Array) -> tuple[Array, Array, Array]:
    """Give the splits of rows of these lengths, and each value's row and position in it."""
    rows = rows_of(splits := np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
    return splits, rows, np.arange(len(rows)) - splits[rows]


@register()
class RaggedRange(Op):
    has_dynamic_size = True

    def run(self, *bounds: Array) -> Computed:
        if len({x.shape for x in bounds} - {()}) > 1 or max(x.ndim for x in bounds) > 1:
            raise ShapeError("the operands must be scalars, or vectors of one length")
        starts, limits, deltas = np.broadcast_arrays(*map(np.atleast_1d, bounds))
        if not deltas.all():
            raise ValueError("a delta is 0")
        if starts.dtype.kind == "i":
            splits, rows, steps = _runs(np.maximum(-((starts.astype(int) - limits) // deltas), 0))
            return [splits, starts[rows] + steps * deltas[rows]]
        lengths = np.maximum(np.ceil((limits - starts) / deltas), 0).astype(int)
        # TensorFlow adds the delta again and again, and so gathers its rounding errors.
        ranges = zip(starts, deltas, lengths, strict=True)
        sums = (np.cumsum([start, *[delta] * length])[:length] for start, delta, length in ranges)
        return [_runs(lengths)[0], np.concatenate([starts[:0], *sums])]


@register()
class RaggedTensorToTensor(Op):
    has_dynamic_size = True

    def _splits(self, partitions: Sequence[Array]) -> list[Any]:
        """Spell each axis as row splits."""
        xp, count, found = namespace(*partitions), 0, list[Any]()
        for kind, x in zip(self.attr("row_partition_types"), partitions, strict=True):
            if kind == "FIRST_DIM_SIZE":
                count = int(x)
                continue
            if kind not in ("ROW_SPLITS", "VALUE_ROWIDS"):
                raise Unsupported(f"rows are not partitioned by {kind}")
            if kind == "VALUE_ROWIDS" and found:
                count = int(found[-1][-1])
            found.append(x if kind == "ROW_SPLITS" else xp.searchsorted(x, xp.arange(count + 1)))
        return found

    def is_partitioned(self, values: Array, *partitions: Array) -> Any:
        """Whether the rows of each axis follow one another, within what the next axis has."""
        axes = self._splits(partitions)
        counts = [*(len(splits) - 1 for splits in axes[1:]), len(values)]
        checks = [(x[0] == 0) & (x[-1] <= count) for x, count in zip(axes, counts, strict=True)]
        checks += (_ascends(x.ravel()) for x in partitions)
        return functools.reduce(operator.and_, checks)

    def run(self, shape: Array, values: Array, filler: Array, *partitions: Array) -> Any:
        if not self.is_partitioned(values, *partitions):
            raise ShapeError(BAD_ROWS)
        return self.padded(shape, values, filler, *partitions)

    def padded(self, shape: Array, values: Array, filler: Array, *partitions: Array) -> Any:
        """Cut and fill the rows. It takes JAX's arrays too, if the shape bounds the rows."""
        xp, axes = namespace(values, filler, *partitions), self._splits(partitions)
        stated = shape.tolist() if shape.ndim else [-1] * (len(axes) + values.ndim)
        (rows, *widths), inner = stated[: len(axes) + 1], stated[len(axes) + 1 :]
        shapes.merge_shapes(tuple(None if size < 0 else size for size in inner), values.shape[1:])
        places = xp.arange(len(axes[0]) - 1 if rows < 0 else rows)
        is_inside = places < len(axes[0]) - 1
        for splits, width in zip(axes, widths, strict=True):
            width = int((splits[1:] - splits[:-1]).max(initial=0)) if width < 0 else width
            start, stop = (xp.take(splits, places + k, mode="clip")[..., None] for k in (0, 1))
            places = start + xp.arange(width)
            is_inside = is_inside[..., None] & (places < stop)
        padded = xp.concatenate([values, xp.broadcast_to(filler, (1, *values.shape[1:]))])
        return padded.take(xp.where(is_inside, places, len(values)), 0)


@register()
class RaggedTensorToSparse(Indexing):
    def run(self, *operands: Array) -> Computed:
        *axes, values = operands
        where, shape = np.arange(len(axes[0]) - 1)[:, None], [len(axes[0]) - 1]
        for splits, count in zip(axes, [*(len(x) - 1 for x in axes[1:]), len(values)], strict=True):
            require_splits(splits, count)
            _, rows, steps = _runs(lengths := np.diff(splits))
            where, shape = np.column_stack([where[rows], steps]), [*shape, lengths.max(initial=0)]
        row, *inner = np.indices(values.shape).reshape(values.ndim, values.size)
        shape += values.shape[1:]
        return [np.column_stack([where[row], *inner]), values.ravel(), np.array(shape)]


@register()
class RaggedGather(Indexing):
    def run(self, *operands: Array) -> Computed:
        *axes, values, where = operands
        indices.require_within(places := where.ravel(), len(axes[0]) - 1)
        sizes = where.shape
        found = [np.arange(math.prod(sizes[:k]) + 1) * sizes[k] for k in range(1, len(sizes))]
        for splits in axes:
            gathered, rows, steps = _runs(splits[places + 1] - splits[places])
            found.append(gathered)
            places = splits[places][rows] + steps
        return [*found[not where.ndim :], values[places]]
