"""Tensor lists and optionals, which are immutable, and TensorArrays and stacks, which are not.

The mutable ones serve Switch/Merge loops, and last for one run.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphwright.executors.host_arrays import partial_shape
from graphwright.executors.numpy.kernels.table import define, kernel
from graphwright.ir import Array, DType, Op, Shape, ShapeError, dtypes, shapes
from graphwright.ops import indices


@dataclass(frozen=True, eq=False)
class _List:
    items: tuple[Any, ...]
    """None where nothing was set, which reads as zeros."""
    element_shape: Shape | None
    limit: int = -1

    def holding(self, items: Iterable[Any]) -> _List:
        return _List(tuple(items), self.element_shape, self.limit)

    def checked(self, item: Any) -> Any:
        if type(item) is np.ndarray and item.shape != self.element_shape:
            shapes.merge_shapes(self.element_shape, item.shape)
        return item

    def position(self, index: Any) -> int:
        if not 0 <= int(index) < len(self.items):
            raise IndexError(f"index {index} is outside a list of {len(self.items)}")
        return int(index)

    def zeros(self, op: Op, stated: Array) -> Any:
        if op.attr("element_dtype") is dtypes.VARIANT:
            return _Optional(None)
        shape = shapes.merge_shapes(self.element_shape, partial_shape(stated))
        example = next((item.shape for item in self.items if item is not None), None)
        shape = shapes.merge_shapes(shape, example) if shapes.all_ints(shape) is None else shape
        return _zeros(shape, op.attr("element_dtype"))

    def item(self, op: Op, index: Any, stated: Array) -> Any:
        item = self.items[self.position(index)]
        return self.zeros(op, stated) if item is None else item

    def stacked(self, op: Op, positions: Sequence[int], stated: Array) -> Array:
        if not positions:
            return np.asarray(self.zeros(op, stated))[None][:0]
        return np.stack([self.item(op, i, stated) for i in positions])


@dataclass(frozen=True, eq=False)
class _Optional:
    items: tuple[Any, ...] | None


def _zeros(shape: Shape | None, dtype: dtypes.DType) -> Array:
    """Make the value of an element that was never written."""
    if (static := shapes.all_ints(shape)) is None:
        raise ShapeError("an element was never written, and its shape is not fully known")
    return np.full(static, b"" if dtype is dtypes.STRING else 0, dtype.numpy)


def _rows(x: Array) -> list[Array]:
    """Split a tensor into its rows."""
    return [x[i, ...] for i in range(len(x))]


def _partition(x: Array, lengths: Array) -> list[Array]:
    """Split a tensor along its first axis into parts of these lengths."""
    if lengths.sum() != len(x):
        raise ShapeError(f"the lengths add up to {lengths.sum()}, not to {len(x)}")
    return np.split(x, np.cumsum(indices.sizes(lengths))[:-1]) if len(lengths) else []


@kernel("TensorListFromTensor")
def _from_tensor(_: Op, x: Array, element_shape: Array) -> _List:
    shapes.merge_shapes(shape := partial_shape(element_shape), x.shape[1:])
    return _List(tuple(_rows(x)), shape)


@kernel("TensorListElementShape")
def _element_shape(_: Op, held: _List) -> Any:
    shape = held.element_shape
    return -1 if shape is None else tuple(-1 if size is None else size for size in shape)


@kernel("TensorListSetItem")
def _set_item(op: Op, held: _List, index: Array, item: Any) -> _List:
    if op.attr("resize_if_index_out_of_bounds") and index >= len(held.items):
        held = _resize(op, held, index + 1)
    items = list(held.items)
    items[held.position(index)] = held.checked(item)
    return held.holding(items)


@kernel("TensorListPushBack")
def _push_back(_: Op, held: _List, item: Any) -> _List:
    if len(held.items) == held.limit:
        raise IndexError(f"the list is full at {held.limit} elements")
    return held.holding((*held.items, held.checked(item)))


@kernel("TensorListPopBack")
def _pop_back(op: Op, held: _List, stated: Array) -> list[Any]:
    return [held.holding(held.items[:-1]), held.item(op, len(held.items) - 1, stated)]


@kernel("TensorListResize")
def _resize(_: Op, held: _List, size: Array) -> _List:
    (wanted,) = indices.sizes(np.reshape(size, 1))
    return held.holding(held.items[:wanted] + (None,) * (wanted - len(held.items)))


@kernel("TensorListStack")
def _stack(op: Op, held: _List, stated: Array) -> Array:
    if op.attr("num_elements") not in (-1, len(held.items)):
        raise ShapeError(f"the list has {len(held.items)} elements, not {op.attr('num_elements')}")
    return held.stacked(op, range(len(held.items)), stated)


@kernel("TensorListScatterIntoExistingList")
def _scatter_into(_: Op, held: _List, x: Array, positions: Array) -> _List:
    listed = indices.sizes(positions)
    items = [*held.items, *[None] * (max(listed, default=-1) + 1 - len(held.items))]
    for position, row in zip(listed, _rows(x), strict=True):
        items[position] = row
    return held.holding(items)


@kernel("TensorListScatter", "TensorListScatterV2")
def _scatter(op: Op, x: Array, positions: Array, shape: Array, size: Any = -1) -> _List:
    if size >= 0:
        indices.require_within(positions, int(size))
    return _scatter_into(op, _List((None,) * int(size), partial_shape(shape)), x, positions)


@kernel("TensorListConcat", "TensorListConcatV2")
def _concat(op: Op, held: _List, stated: Any = None, leading: Any = ()) -> list[Any]:
    shape = op.attr("element_shape").dims if stated is None else partial_shape(stated)
    known = [shape, held.element_shape, *(x.shape for x in held.items if x is not None)]
    tail = functools.reduce(shapes.merge_shapes, [s[1:] if s else None for s in known], None)
    first = next((s[0] for s in known[:2] if s and s[0] is not None), None)

    def blank(length: Any) -> Array:
        return _zeros(None if tail is None else (length, *tail), op.attr("element_dtype"))

    parts = [
        blank(int(leading[i]) if i < len(leading) else first) if x is None else x
        for i, x in enumerate(held.items)
    ]
    return [np.concatenate(parts) if parts else blank(0), tuple(map(len, parts))]


@kernel("OptionalGetValue")
def _get_value(_: Op, held: _Optional) -> list[Any]:
    if held.items is None:
        raise ValueError("the optional has no value")
    return list(held.items)


@kernel("ZerosLike", only=dtypes.VARIANT)
def _zeros_like(op: Op, x: Any) -> Any:
    if x is None or isinstance(x, np.ndarray):
        return x if x is None else np.broadcast_to(indices.zero_like(x), x.shape)
    return x if x.items is None else replace(x, items=tuple(_zeros_like(op, i) for i in x.items))


def _sum(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, np.ndarray):
        return np.asarray(a + b)
    if a.items is None or b.items is None:
        return b if a.items is None else a
    return replace(a, items=tuple(_sum(*pair) for pair in zip(a.items, b.items, strict=True)))


define(
    EmptyTensorList=lambda _, shape, limit: _List((), partial_shape(shape), int(limit)),
    TensorListReserve=lambda op, shape, size: _resize(op, _List((), partial_shape(shape)), size),
    TensorListSplit=lambda _, x, shape, sizes: _List(
        (*_partition(x, sizes),), partial_shape(shape)
    ),
    TensorListLength=lambda _, held: len(held.items),
    TensorListGetItem=lambda op, held, index, shape: held.item(op, index, shape),
    TensorListGather=lambda op, held, at, shape: held.stacked(op, indices.vector(at), shape),
    OptionalNone=lambda _: _Optional(None),
    OptionalFromValue=lambda _, *items: _Optional(items),
    OptionalHasValue=lambda _, held: held.items is not None,
)
kernel("AddN", only=dtypes.VARIANT)(lambda _, *terms: functools.reduce(_sum, terms))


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
        return _zeros(self.element_shape if like is None else like.shape, self.dtype)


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
def _write_many(op: Op, array: _TensorArray, first: Array, second: Array, flow: Array) -> Array:
    is_split = op.name == "TensorArraySplitV3"
    items = _partition(first, second) if is_split else _rows(second)
    for index, item in zip(range(len(items)) if is_split else first.tolist(), items, strict=True):
        array.write(index, item)
    return flow


@kernel("TensorArrayGatherV3")
def _gather(op: Op, array: _TensorArray, positions: Array, flow: Array) -> Array:
    if len(positions):
        return np.stack([array.read(index) for index in positions.tolist()])
    shape = shapes.merge_shapes(array.element_shape, op.attr("element_shape").dims)
    return _zeros(shape, array.dtype)[None][:0]


@kernel("TensorArrayConcatV3")
def _concat_array(op: Op, array: _TensorArray, flow: Array) -> list[Any]:
    items = list(map(array.read, range(len(array.items))))
    tail = op.attr("element_shape_except0").dims
    whole = np.concatenate(items) if items else _zeros(tail, array.dtype)[None][:0]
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
