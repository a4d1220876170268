"""Operands that hold sizes, axes and positions, and the contents that shape rules track."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphwright.ir import Array, DType, Unsupported, dtypes, shapes
from graphwright.ir.shapes import Dim, Shape, ShapeError, TensorType
from graphwright.ops.strict import decline, strict_only
from graphwright.support import limits

MAX_ELEMENTS = 2**24
"""Of an output whose size depends on data, so that nobody can check it beforehand."""


def entries(t: TensorType) -> Shape | None:
    """List the elements of a short integer tensor, with None for each that is not known."""
    if t.items is not None:
        return t.items
    size = t.size
    return (None,) * size if isinstance(size, int) and size <= 2 * limits.MAX_RANK else None


def only_item(t: TensorType) -> Dim:
    """Give the one element of a tensor, as far as it is known."""
    return t.items[0] if t.items is not None and len(t.items) == 1 else None


def only_int(t: TensorType) -> int | None:
    """Give the one element of a tensor, if it is a known number."""
    item = only_item(t)
    return item if isinstance(item, int) else None


def as_size(dim: Dim) -> Dim:
    """Check that a dimension is not negative."""
    if isinstance(dim, int) and dim < 0:
        raise ShapeError(f"{dim} is not a size")
    return dim


def as_shape(t: TensorType) -> Shape | None:
    """Read a vector of sizes as a shape."""
    dims = entries(t)
    return None if dims is None else tuple(map(as_size, dims))


def unsized(x: TensorType) -> TensorType:
    """Keep a type's element type and rank, and forget its sizes."""
    return x.with_shape(None if x.shape is None else (None,) * len(x.shape))


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    """Replace one size of a shape."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_tracked(dtype: DType, shape: Shape | None) -> bool:
    """Whether a value of this type may have `items`."""
    if dtype.kind not in shapes.ITEM_KINDS:
        return False
    static = shapes.all_ints(shape)
    return static is not None and math.prod(static) <= shapes.MAX_ITEMS


def holding(dtype: DType, shape: Shape, items: Shape) -> TensorType:
    """Make a type of static shape with these contents, if they are few enough to track."""
    return TensorType(dtype, shape, items if len(items) <= shapes.MAX_ITEMS else None)


def picked(x: TensorType, positions: Sequence[Iterable[int]]) -> Shape | None:
    """Select the items of `x` at every combination of the given positions along its axes."""
    items, shape = x.items, shapes.all_ints(x.shape)
    if not items or shape is None:
        return None
    offsets = [0]
    for size, along in zip(shape, positions, strict=True):
        offsets = [offset * size + position for offset in offsets for position in along]
    return tuple([items[offset] for offset in offsets])


def scalar(x: Array) -> Array:
    """Check that an array is a scalar."""
    if x.ndim:
        raise ShapeError("expected a scalar")
    return x


def lenient_scalar(x: Array) -> Array:
    """Read a scalar, or a vector of one element, which older ops take for one."""
    return x.reshape(()) if x.shape == (1,) else scalar(x)


def vector(x: Array) -> tuple[int, ...]:
    """Read a vector of integers."""
    if x.ndim != 1:
        raise ShapeError("expected a vector")
    require_small(x.shape)
    return tuple(x.tolist())


def sizes(x: Array) -> tuple[int, ...]:
    """Read a vector of integers that are not negative."""
    found = vector(x)
    if any(size < 0 for size in found):
        raise ShapeError("a size is negative")
    return found


def box_of(x: Array, corner: Iterable[int], extents: Iterable[int]) -> Any:
    """View a box within an array. The ellipsis makes it a view even of a scalar."""
    spans = zip(corner, extents, strict=True)
    index: tuple[Any, ...] = (*(slice(start, start + length) for start, length in spans), ...)
    return x[index]


def require_within(positions: Array, size: int) -> None:
    """Raise unless all positions are from 0 to below `size`."""
    if positions.size and not 0 <= int(positions.min()) <= int(positions.max()) < size:
        decline("what an index out of range does depends on the device")
        stray = positions[(positions < 0) | (positions >= size)].flat[0]
        raise IndexError(f"index {stray} is not in [0, {size})")


@strict_only
def require_small(shape: Iterable[int]) -> None:
    """Decline a tensor that is too large to fold."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise Unsupported("the tensor is too large")


@strict_only
def require_rank_at_most(rank: int, limit: int) -> None:
    """Decline a rank for which TensorFlow has no kernel."""
    if rank > limit:
        raise Unsupported(f"TensorFlow's kernel is built for at most {limit} axes")


def zero_like(x: Array) -> Array:
    """Make the scalar that TensorFlow fills gaps with."""
    return np.array(b"" if x.dtype == dtypes.STRING.numpy else 0, x.dtype)
