"""Ops that reduce the rows of a tensor in groups."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, ShapeError, TensorType, dtypes
from graphwright.ir.traits import DENY, SUM
from graphwright.ops import indices
from graphwright.ops.families import ADD, MAX, MIN, MUL, Combining, Indexing
from graphwright.ops.registry import derive, register
from graphwright.ops.strict import decline


class SegmentReduction(Combining, Indexing):
    """An op that combines the rows which have the same segment id."""


def _ufunc(op: SegmentReduction, x: Array) -> np.ufunc:
    """How the op combines two rows of `x`."""
    combine, dtype = op.combiner.ufunc, dtypes.from_numpy(x.dtype)
    assert combine is not None
    if not (dtype.is_float or dtype.is_integer):
        decline(f"segments of {dtype} are not reduced")
    if dtype.is_float and combine.identity is None:
        if np.isnan(x).any() or np.signbit(x[x == 0]).any():
            decline("with NaN or -0, the result depends on the order of comparisons")
    elif dtype.is_float and x.itemsize < 4:
        decline("kernels accumulate 16-bit floats in different precisions")
    return combine


def _segmented(x: TensorType, ids: TensorType) -> Inferred:
    """There are as many segments as the last, and largest, id asks for."""
    if not x.shape:
        return None
    known = ids.ints
    count = None if known is None else indices.as_size(known[-1] + 1 if known else 0)
    return x.with_shape((count, *x.shape[1:]))


class SortedSegments(SegmentReduction):
    """A segment reduction whose ids ascend. A segment without rows gives 0."""

    bounded = True

    def infer(self, x: TensorType, ids: TensorType) -> Inferred:
        return _segmented(x, ids)

    def compute(self, x: Array, ids: Array) -> Computed:
        indices.require_small(x.shape)
        indices.require_small(ids.shape)
        combine = _ufunc(self, x)
        if ids.shape != (len(x),) or (ids[:1] < 0).any() or (ids[1:] < ids[:-1]).any():
            raise ShapeError("each row needs an id, and the ids must ascend from 0 or more")
        shape = (int(ids[-1]) + 1 if len(ids) else 0, *x.shape[1:])
        indices.require_small(shape)
        result = np.zeros(shape, x.dtype)
        present, starts, counts = np.unique(ids, return_index=True, return_counts=True)
        rows = combine.reduceat(x, starts, dtype=x.dtype)
        if self.is_average:
            if x.dtype.kind != "f":
                decline("integer means are not computed")
            rows = rows / counts.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
        result[present] = rows
        return result


derive(SortedSegments, "SegmentMax", combiner=MAX)
derive(SortedSegments, "SegmentMin", combiner=MIN)
derive(SortedSegments, "SegmentSum", combiner=ADD, exact=False)
derive(SortedSegments, "SegmentMean", combiner=ADD, exact=False, is_average=True)


def _neutral(combine: np.ufunc, dtype: np.dtype[Any]) -> Any:
    """What an empty segment gives. For floats too, the extremes are the finite ones."""
    if combine.identity is not None:
        return combine.identity
    import ml_dtypes  # Slow to import, and only this needs it.

    describe: Any = np.iinfo if dtype.kind in "iu" else ml_dtypes.finfo
    extremes = describe(dtype)
    return extremes.min if combine is np.maximum else extremes.max


class UnsortedSegments(SegmentReduction):
    """A segment reduction with ids in any order. Rows with a negative id are dropped."""

    def infer(self, x: TensorType, ids: TensorType, count: TensorType) -> Inferred:
        if x.shape is None or ids.shape is None:
            return None
        return x.with_shape((indices.as_size(indices.only_item(count)), *x.shape[len(ids.shape) :]))

    def compute(self, x: Array, ids: Array, count: Array) -> Computed:
        indices.require_small(x.shape)
        indices.require_small(ids.shape)
        combine, segments = _ufunc(self, x), int(indices.scalar(count))
        if x.shape[: ids.ndim] != ids.shape:
            raise ShapeError("each row needs an id")
        kept = ids >= 0
        indices.require_within(ids[kept], segments)
        result = np.full((segments, *x.shape[ids.ndim :]), _neutral(combine, x.dtype), x.dtype)
        combine.at(result, ids[kept], x[kept])
        return result


derive(UnsortedSegments, "UnsortedSegmentMax", combiner=MAX)
derive(UnsortedSegments, "UnsortedSegmentMin", combiner=MIN)
derive(UnsortedSegments, "UnsortedSegmentSum", combiner=ADD, exact=False, precision=DENY)
derive(UnsortedSegments, "UnsortedSegmentProd", combiner=MUL, exact=False)

SPARSE = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


def segment_divisors(name: str, counts: Array, rank: int) -> Any:
    """Compute what the sum of each segment of these sizes is divided by."""
    power = 1 if "Mean" in name else 0.5 if "SqrtN" in name else 0
    return (counts.clip(1) ** power).reshape(-1, *[1] * (rank - 1))


@register(*SPARSE, *(f"{name}WithNumSegments" for name in SPARSE))
class SparseSegments(Indexing):
    """Gathers rows, and reduces them by segment."""

    def infer(self, x: TensorType, _: TensorType, ids: TensorType, *count: TensorType) -> Inferred:
        return None if count else _segmented(x, ids)

    def run(self, x: Array, rows: Array, ids: Array, count: Array | None = None) -> Computed:
        segments = int(ids.max(initial=-1)) + 1 if count is None else int(count)
        indices.require_within(rows, len(x))
        indices.require_within(ids, segments)
        total = np.zeros((segments, *x.shape[1:]), x.dtype)
        np.add.at(total, ids, x[rows])
        counts = np.bincount(ids, minlength=segments)
        return np.asarray(total / segment_divisors(self.name, counts, x.ndim))


@register(*(f"{name}Grad" for name in SPARSE))
class SparseSegmentsGradient(Indexing):
    """The gradient of a sparse segment reduction."""

    is_backward = True

    def run(self, dy: Array, rows: Array, ids: Array, count: Array) -> Computed:
        return _spread(self.name, dy, rows, ids, int(count))


@register(*(f"{name}GradV2" for name in SPARSE))
class SparseSegmentsSparseGradient(Indexing):
    """Gives the rows of the gradient that are not zero, and their numbers."""

    is_backward, conditioning = True, SUM

    def run(self, dy: Array, rows: Array, ids: Array, count: Array) -> Computed:
        indices.require_within(rows, int(count))
        used, ranks = np.unique(rows, return_inverse=True)
        return [_spread(self.name, dy, ranks, ids, len(used)), used]


def _spread(name: str, dy: Array, rows: Array, ids: Array, count: int) -> Array:
    shares = dy / segment_divisors(name, np.bincount(ids, minlength=len(dy)), dy.ndim)
    total = np.zeros((count, *dy.shape[1:]), dy.dtype)
    np.add.at(total, rows, shares[ids])
    return total


# These take the number of segments as an operand.
for _name, _how in {"Sum": ADD, "Prod": MUL, "Min": MIN, "Max": MAX}.items():
    derive(SegmentReduction, f"Segment{_name}V2", combiner=_how, conditioning=SUM)
derive(SegmentReduction, "SegmentProd", combiner=MUL, conditioning=SUM)
