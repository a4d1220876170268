"""The TensorArrays and stacks of Switch/Merge loops: mutable lists that last for one run."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphwright.executors.numpy.kernels import lists
from graphwright.executors.numpy.kernels.table import define, kernel
from graphwright.ir import Array, DType, Op, Shape, shapes
from graphwright.ops import indices

_FLOW = np.float32(0)
"""The dummy value whose edges order the ops on one array."""


@dataclass(eq=False)
class _TensorArray:
    items: list[Any]
    dtype: DType
    element_shape: Shape | None
    grows: bool = False
    forward: _TensorArray | None = None
    """Set if this holds another's gradient, in which repeated writes add up."""
    gradients: dict[str, _TensorArray] = field(default_factory=dict)

    def write(self, index: int, item: Array) -> None:
        if self.grows:
            self.items += [None] * (index + 1 - len(self.items))
        indices.require_within(np.array(index), len(self.items))
        if (old := self.items[index]) is not None and self.forward is None:
            raise ValueError(f"element {index} was written already")
        self.items[index] = item if old is None else old + item

    def read(self, index: int) -> Any:
        indices.require_within(np.array(index), len(self.items))
        if self.items[index] is not None:
            return self.items[index]
        like = self.forward.items[index] if self.forward else None
        like = next((x for x in (like, *self.items) if x is not None), None)
        return lists.zeros(self.element_shape if like is None else like.shape, self.dtype)


@kernel("TensorArrayV3")
def _create(op: Op, size: Array) -> list[Any]:
    shape = op.attr("element_shape").dims
    array = _TensorArray([None] * int(size), op.attr("dtype"), shape, op.attr("dynamic_size"))
    return [array, _FLOW]


@kernel("TensorArrayGradV3")
def _gradient(op: Op, array: _TensorArray, _: Array) -> list[Any]:
    blank = _TensorArray([None] * len(array.items), array.dtype, array.element_shape, True, array)
    return [array.gradients.setdefault(op.attr("source"), blank), _FLOW]


@kernel("TensorArrayWriteV3")
def _write(_: Op, array: _TensorArray, index: Array, item: Array, flow: Array) -> Array:
    array.write(int(index), item)
    return flow


@kernel("TensorArrayScatterV3", "TensorArraySplitV3")
def _scatter(op: Op, array: _TensorArray, first: Array, second: Array, flow: Array) -> Array:
    is_split = op.name == "TensorArraySplitV3"
    items = lists.partition(first, second) if is_split else lists.rows(second)
    for index, item in zip(range(len(items)) if is_split else first.tolist(), items, strict=True):
        array.write(index, item)
    return flow


@kernel("TensorArrayGatherV3")
def _gather(op: Op, array: _TensorArray, positions: Array, flow: Array) -> Array:
    if len(positions):
        return np.stack([array.read(index) for index in positions.tolist()])
    shape = shapes.merge_shapes(array.element_shape, op.attr("element_shape").dims)
    return lists.zeros(shape, array.dtype)[None][:0]


@kernel("TensorArrayConcatV3")
def _concat(op: Op, array: _TensorArray, flow: Array) -> list[Any]:
    items = list(map(array.read, range(len(array.items))))
    tail = op.attr("element_shape_except0").dims
    whole = np.concatenate(items) if items else lists.zeros(tail, array.dtype)[None][:0]
    return [whole, tuple(map(len, items))]


@kernel("StackPushV2")
def _push(_: Op, stack: deque[Any], item: Any) -> Any:
    stack.append(item)
    return item


define(
    TensorArraySizeV3=lambda _, array, flow: len(array.items),
    TensorArrayReadV3=lambda _, array, index, flow: array.read(int(index)),
    StackV2=lambda *_: deque(),
    StackPopV2=lambda _, stack: stack.pop(),
)
