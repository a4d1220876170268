"""Ops that cut a box, or a regular grid, out of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphwright.ir import Array, Computed, Dim, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ir.traits import CLEAR, Ports
from graphwright.ops import indices
from graphwright.ops.families import DataMovement, KeepsShape
from graphwright.ops.registry import register

_MAX_RANK = 8
_MASK_BITS = 32


class _Span(NamedTuple):
    """`begin:end:stride`. None is an unknown bound; the flags mark one that is left out."""

    begin: Dim = None
    end: Dim = None
    stride: Dim = 1
    open_begin: bool = True
    open_end: bool = True

    def as_slice(self) -> slice:
        begin = None if self.open_begin else self.begin
        return slice(begin, None if self.open_end else self.end, self.stride)

    def positions(self, size: Dim) -> range | None:
        begin, end = 0 if self.open_begin else self.begin, 0 if self.open_end else self.end
        if isinstance(size, int) and shapes.all_ints((begin, end, self.stride)):
            return range(size)[self.as_slice()]
        return None

    def is_whole(self, size: Dim) -> bool:
        if (positions := self.positions(size)) is not None:
            return len(positions) == size and (size in (0, 1) or positions.step == 1)
        reaches_end = self.open_end or (size is not None and self.end == size)
        return self.stride == 1 and (self.open_begin or self.begin == 0) and reaches_end

    def length(self, size: Dim) -> Dim:
        if (positions := self.positions(size)) is not None:
            return len(positions)
        reverses = self.stride == -1 and self.open_begin and self.open_end
        return size if reverses or self.is_whole(size) else None


class _Point(NamedTuple):
    """One position, which removes its axis."""

    position: Dim

    def positions(self, size: Dim) -> range | None:
        if not (isinstance(size, int) and isinstance(self.position, int)):
            return None
        if not -size <= self.position < size:
            raise ShapeError(f"index {self.position} is outside size {size}")
        return range(self.position % size, self.position % size + 1)


_WHOLE = _Span()


class Masked(Op):
    """An op with the mask attributes that spell a Python subscript."""

    moves_data = True
    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int

    def _subscript(self, begin: Shape, end: Shape, strides: Shape) -> list[Any]:
        """A `_Span`, a `_Point`, None (a new axis) or Ellipsis for each entry."""
        if not len(begin) == len(end) == len(strides) < _MASK_BITS:
            raise ShapeError("begin, end and strides must be short and of one length")
        if self.ellipsis_mask & (self.ellipsis_mask - 1):
            raise ShapeError("only one ellipsis is allowed")
        parts: list[Any] = []
        for i, stride in enumerate(strides):
            bit = 1 << i
            if self.ellipsis_mask & bit:
                parts.append(...)
            elif self.new_axis_mask & bit:
                parts.append(None)
            elif stride == 0:
                raise ShapeError("a stride is 0")
            elif self.shrink_axis_mask & bit:
                if isinstance(stride, int) and stride < 0:
                    raise ShapeError("a single index needs a positive stride")
                parts.append(_Point(begin[i]))
            else:
                left_out = bool(self.begin_mask & bit), bool(self.end_mask & bit)
                parts.append(_Span(begin[i], end[i], stride, *left_out))
        return parts

    def _cuts(self, shape: Shape | None, *bounds: TensorType) -> list[tuple[Any, Dim]] | None:
        """The subscript without its ellipsis, and the size of the axis that each part cuts."""
        begin, end, strides = map(indices.entries, bounds)
        if shape is None or begin is None or end is None or strides is None:
            return None
        parts = self._subscript(begin, end, strides)
        if ... not in parts:
            parts.append(...)
        uncut = len(shape) - (len(parts) - parts.count(None) - 1)
        if uncut < 0:
            raise ShapeError("more indices than axes")
        at = parts.index(...)
        parts[at : at + 1] = [_WHOLE] * uncut
        sizes = iter(shape)
        return [(part, 1 if part is None else next(sizes)) for part in parts]

    def entries_by_axis(self, length: int, rank: int) -> list[int | None] | None:
        """Say for each axis which of the `length` entries cuts it, or None if none does.

        The result is None if the subscript adds an axis, or does not fit the rank.
        """
        ellipses = [i for i in range(length) if self.ellipsis_mask >> i & 1]
        if length > rank or self.new_axis_mask or len(ellipses) > 1:
            return None
        entries: list[int | None] = list(range(length))
        at = ellipses[0] if ellipses else length
        entries[at : at + 1] = [None] * (rank - length + len(ellipses))
        return entries

    def drops(self, entry: int | None) -> bool:
        """Whether this entry is a single index, which removes its axis."""
        return entry is not None and bool(self.shrink_axis_mask >> entry & 1)

    def masks_for(self, entries: Sequence[int | None]) -> dict[str, int]:
        """Make the masks of a subscript of these entries, where None takes a whole axis."""

        def mask(old: int, whole: int) -> int:
            return sum((whole if e is None else old >> e & 1) << i for i, e in enumerate(entries))

        return {
            "ellipsis_mask": 0,
            "begin_mask": mask(self.begin_mask, 1),
            "end_mask": mask(self.end_mask, 1),
            "shrink_axis_mask": mask(self.shrink_axis_mask, 0),
        }

    def uncut_axes(self, shape: Shape, *bounds: TensorType) -> list[tuple[int, int]]:
        """List each axis that is taken in full, with its place in the result."""
        found, old, new = [], 0, 0
        for part, size in self._cuts(shape, *bounds) or ():
            if type(part) is _Span and part.is_whole(size):
                found.append((old, new))
            old, new = old + (part is not None), new + (type(part) is not _Point)
        return found

    def band(self, shape: Shape | None, *bounds: TensorType) -> tuple[int, range] | None:
        """Give the axis and the positions, if it takes a run of one axis and all of the rest."""
        cuts = self._cuts(shape, *bounds) or ()
        if not all(type(part) is _Span for part, _ in cuts):
            return None
        cut = [(i, part.positions(n)) for i, (part, n) in enumerate(cuts) if not part.is_whole(n)]
        return cut[0] if len(cut) == 1 and cut[0][1] and cut[0][1].step == 1 else None

    def index(self, begin: Shape, end: Shape, strides: Shape) -> tuple[Any, ...]:
        """Make the NumPy index: a slice, an int, None or Ellipsis for each entry."""
        parts = self._subscript(begin, end, strides)
        for i, part in enumerate(parts):
            if type(part) is _Span:
                parts[i] = part.as_slice()
            elif type(part) is _Point:
                parts[i] = part.position
        return tuple(parts)

    def view(self, x: Array, begin: Array, end: Array, strides: Array) -> Any:
        """Subscript an array without copying it."""
        indices.require_rank_at_most(x.ndim, _MAX_RANK)
        index = self.index(indices.vector(begin), indices.vector(end), indices.vector(strides))
        # With an ellipsis, NumPy gives a view even of a single element.
        return x[index if ... in index else (*index, ...)]


@register()
class StridedSlice(Masked):
    reads_part = keeps_splats = True
    precision = CLEAR
    ports = Ports((0,), (1, 2, 3))

    def is_whole(self, x: TensorType, *bounds: TensorType) -> bool:
        """Whether the output equals the input in every run."""
        try:
            cuts = self._cuts(x.shape, *bounds)
        except ShapeError:
            return False
        return cuts is not None and all(type(cut) is _Span and cut.is_whole(n) for cut, n in cuts)

    def ends_taken(self, shape: Shape, *bounds: TensorType) -> list[tuple[int, int]]:
        """List each axis of which only position 0 or -1 is taken, were it the only one too."""
        try:
            cuts = [cut for cut in self._cuts(shape, *bounds) or () if cut[0] is not None]
        except ShapeError:
            return []
        found = []
        for axis, (part, size) in enumerate(cuts):
            if type(part) is _Point and part.position in (0, -1):
                found.append((axis, part.position))
            elif type(part) is _Span and isinstance(size, int) and size and part.positions(1):
                taken = list(itertools.islice(part.positions(size) or (), 2))
                found += [(axis, end) for end in (0, -1) if taken == [end % size]]
        return found

    def infer(self, x: TensorType, *bounds: TensorType) -> Inferred:
        if (cuts := self._cuts(x.shape, *bounds)) is None:
            return None
        shape: list[Dim] = []
        for part, size in cuts:
            if part is None or part is _WHOLE:
                shape.append(size)
            elif type(part) is _Span:
                shape.append(part.length(size))
        items = None
        if x.items:
            positions = [part.positions(size) for part, size in cuts if part is not None]
            items = None if None in positions else indices.picked(x, positions)
        return TensorType(x.dtype, tuple(shape), items)

    def compute(self, x: Array, begin: Array, end: Array, strides: Array) -> Any:
        return self.view(x, begin, end, strides)


@register()
class StridedSliceGrad(Masked):
    is_backward = True
    precision = CLEAR
    ports = Ports((4,), (0, 1, 2, 3))

    def infer(self, shape: TensorType, *_: TensorType) -> Inferred:
        return TensorType(self.output_dtypes[0], indices.as_shape(shape))

    def compute(self, *operands: Array) -> Computed:
        shape, *bounds, dy = operands
        result = np.full(indices.sizes(shape), indices.zero_like(dy))
        window = self.view(result, *bounds)
        if window.shape != dy.shape:
            raise ShapeError("the gradient must have the shape of the slice")
        window[...] = dy
        return result


@register()
class TensorStridedSliceUpdate(Masked, KeepsShape):
    """Replaces what the subscript selects."""


def _extent(size: Dim, begin: Dim, wanted: Dim) -> Dim:
    """The length of a Slice along one axis; -1 asks for all that is left."""
    if isinstance(size, int) and isinstance(begin, int) and isinstance(wanted, int):
        length = size - begin if wanted == -1 else wanted
        if not 0 <= begin <= begin + length <= size:
            raise ShapeError(f"{wanted} elements from {begin} are outside size {size}")
        return length
    if wanted == -1:
        return size if begin == 0 else None
    return indices.as_size(wanted)


@register()
class Slice(DataMovement):
    reads_part = keeps_splats = True
    ports = Ports((0,), (1, 2))

    def infer(self, x: TensorType, begin: TensorType, size: TensorType) -> Inferred:
        starts, wanted = indices.entries(begin), indices.entries(size)
        if starts is None or wanted is None:
            return indices.unsized(x)
        if len(starts) != len(wanted):
            raise ShapeError("begin and size must be of one length")
        shape = tuple(map(_extent, x.dims(len(starts)), starts, wanted))
        if x.items and (corner := begin.ints) and (extents := shapes.all_ints(shape)):
            spans = [range(at, at + length) for at, length in zip(corner, extents, strict=True)]
            return TensorType(x.dtype, shape, indices.picked(x, spans))
        return x.with_shape(shape)

    def compute(self, x: Array, begin: Array, size: Array) -> Any:
        indices.require_rank_at_most(x.ndim, _MAX_RANK)
        starts, wanted = indices.vector(begin), indices.vector(size)
        if not len(starts) == len(wanted) == x.ndim:
            raise ShapeError("begin and size must have one element for each axis")
        extents = shapes.all_ints(tuple(map(_extent, x.shape, starts, wanted)))
        assert extents is not None
        return indices.box_of(x, starts, extents)


@register()
class XlaDynamicSlice(DataMovement):
    reads_part = True

    def infer(self, x: TensorType, _: TensorType, size: TensorType) -> Inferred:
        return x.with_shape(indices.as_shape(size))


@register()
class XlaDynamicUpdateSlice(DataMovement, KeepsShape):
    """Overwrites a box, as a generation loop does in its cache of keys and values."""
