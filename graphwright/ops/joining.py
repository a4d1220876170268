"""Ops that join tensors along an axis, and ops that take them apart again."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from graphwright.ir import Array, Computed, Dim, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ir.traits import Outputs, Ports
from graphwright.ops import indices
from graphwright.ops.families import DataMovement
from graphwright.ops.registry import derive, register


def _joined(parts: Sequence[TensorType], shape: Shape, axis: int) -> TensorType:
    """The type of `parts` laid side by side along `axis` of `shape`."""
    dtype = parts[0].dtype
    if not any(part.items for part in parts) or not indices.is_tracked(dtype, shape):
        return TensorType(dtype, shape)
    static, contents = shapes.all_ints(shape), [indices.entries(part) for part in parts]
    assert static is not None
    rows = math.prod(static[:axis])
    items: list[Dim] = []
    for row in range(rows):
        for content in contents:
            if content is None:
                return TensorType(dtype, shape)
            width = len(content) // rows
            items += content[row * width : (row + 1) * width]
    return TensorType(dtype, shape, tuple(items))


@register()
class Pack(DataMovement):
    axis: int

    def infer(self, *parts: TensorType) -> Inferred:
        shape = functools.reduce(shapes.merge_shapes, [part.shape for part in parts], None)
        if shape is None:
            return None
        axis = shapes.normalize_axis(self.axis, len(shape) + 1)
        parts = tuple([p if p.shape == shape else p.with_shape(shape) for p in parts])
        return _joined(parts, (*shape[:axis], len(parts), *shape[axis:]), axis)

    def compute(self, *parts: Array) -> Computed:
        return np.stack(parts, self.axis)


@register()
class Unpack(DataMovement):
    axis: int
    num: int

    def _axis(self, shape: Shape) -> int:
        axis = shapes.normalize_axis(self.axis, len(shape))
        shapes.merge(shape[axis], self.num)
        return axis

    def infer(self, x: TensorType) -> Inferred:
        if x.shape is None:
            return None
        axis = self._axis(x.shape)
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        if not x.items or (static := shapes.all_ints(x.shape)) is None:
            return [x.with_shape(shape)] * self.num
        whole = [range(size) for size in static]
        layers = ([*whole[:axis], (i,), *whole[axis + 1 :]] for i in range(self.num))
        return [TensorType(x.dtype, shape, indices.picked(x, layer)) for layer in layers]

    def compute(self, x: Array) -> Computed:
        layers = np.moveaxis(x, self._axis(x.shape), 0)
        return [layers[i, ...] for i in range(self.num)]


class Concatenation(DataMovement):
    """An op that joins its operands along an axis."""

    axis_operand: ClassVar[int] = 0

    def infer(self, *inputs: TensorType) -> Inferred:
        parts = list(inputs)
        at = indices.only_int(parts.pop(self.axis_operand))
        ranked = next((part for part in parts if part.shape is not None), None)
        if ranked is None or (rank := ranked.rank) is None:
            return None
        if at is None:
            return indices.unsized(ranked)
        at = shapes.normalize_axis(at, rank)
        columns = zip(*[part.dims(rank) for part in parts], strict=True)
        shape = tuple(
            shapes.total(sizes) if i == at else functools.reduce(shapes.merge, sizes)
            for i, sizes in enumerate(columns)
        )
        return _joined(parts, shape, at)

    def compute(self, *inputs: Array) -> Computed:
        parts = list(inputs)
        at = int(indices.lenient_scalar(parts.pop(self.axis_operand)))
        return np.concatenate(parts, shapes.normalize_axis(at, parts[0].ndim))


derive(Concatenation, "Concat", axis_operand=0, ports=Ports(None, axes=0))
derive(Concatenation, "ConcatV2", axis_operand=-1, ports=Ports(None, axes=-1))


@register()
class ConcatOffset(Op):
    def infer(self, axis: TensorType, *parts: TensorType) -> Inferred:
        at, described = indices.only_int(axis), [part.items for part in parts if part.items]
        if at is None or len(described) < len(parts):
            return [part.with_shape(part.dims(1)) for part in parts]
        zeros = (0,) * len(described[0])
        at = shapes.normalize_axis(at, len(zeros))
        sizes = (shape[at] for shape in described[:-1])
        starts = itertools.accumulate((0, *sizes), lambda a, b: shapes.total((a, b)))
        offsets = (indices.resized(zeros, at, start) for start in starts)
        return [indices.holding(parts[0].dtype, (len(zeros),), offset) for offset in offsets]

    def compute(self, axis: Array, *parts: Array) -> Computed:
        described = [indices.sizes(part) for part in parts]
        rank, dtype = len(described[0]), parts[0].dtype
        at = shapes.normalize_axis(int(indices.scalar(axis)), rank)
        if len({(len(shape), indices.resized(shape, at, 0)) for shape in described}) > 1:
            raise ShapeError("the shapes may differ along the axis only")
        starts = itertools.accumulate((shape[at] for shape in described[:-1]), initial=0)
        offsets = [indices.resized((0,) * rank, at, start) for start in starts]
        return [np.array(offset, np.int64).astype(dtype) for offset in offsets]


class Splitting(DataMovement):
    """An op that cuts one operand into pieces along an axis."""

    data_operand: ClassVar[int]
    axis_operand: ClassVar[int]
    num_split: int

    def lengths(self, size: Dim, inputs: Sequence[TensorType]) -> Shape:
        """Infer the length of each piece of an axis of this size."""
        return (shapes.quotient(size, self.num_split),) * self.num_split

    def infer(self, *inputs: TensorType) -> Inferred:
        x, at = inputs[self.data_operand], indices.only_int(inputs[self.axis_operand])
        if at is None or x.shape is None:
            return [indices.unsized(x)] * self.num_split
        at = shapes.normalize_axis(at, len(x.shape))
        found = self.lengths(x.shape[at], inputs)
        return [x.with_shape(indices.resized(x.shape, at, length)) for length in found]


@register()
class Split(Splitting):
    data_operand, axis_operand = 1, 0
    ports = Ports((1,), axes=0, outputs=Outputs.EACH)

    def compute(self, axis: Array, x: Array) -> Computed:
        at = shapes.normalize_axis(int(indices.scalar(axis)), x.ndim)
        return np.split(x, self.num_split, at)


@register()
class SplitV(Splitting):
    bounded = True
    data_operand, axis_operand = 0, 2
    ports = Ports((0,), axes=2, outputs=Outputs.EACH)

    def _resolved(self, size: Dim, wanted: Shape) -> Shape:
        """One length may be -1, which takes what the others leave."""
        if len(wanted) != self.num_split or wanted.count(-1) > min(1, len(wanted) - 1):
            raise ShapeError("each output needs a size, and only one of several may be -1")
        stated = shapes.total([indices.as_size(dim) for dim in wanted if dim != -1])
        if -1 not in wanted:
            shapes.merge(size, stated)
            return wanted
        left = size - stated if isinstance(size, int) and isinstance(stated, int) else None
        return indices.resized(wanted, wanted.index(-1), indices.as_size(left))

    def lengths(self, size: Dim, inputs: Sequence[TensorType]) -> Shape:
        return self._resolved(size, inputs[1].items or (None,) * self.num_split)

    def compute(self, x: Array, lengths: Array, axis: Array) -> Computed:
        at = shapes.normalize_axis(axis.item(), x.ndim)
        found = shapes.all_ints(self._resolved(x.shape[at], indices.vector(lengths)))
        assert found is not None
        return np.split(x, list(itertools.accumulate(found[:-1])), at)
