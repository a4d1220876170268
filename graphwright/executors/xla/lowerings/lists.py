"""Tensor lists, as one array with a row for each element, and optionals."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from graphwright.executors.host_arrays import partial_shape
from graphwright.executors.xla import table
from graphwright.executors.xla.arrays import as_traced, ints, is_known, known
from graphwright.executors.xla.lowerings.indexing import combined, picked
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import Composite, Operand, Traced
from graphwright.ir import Array, Shape, shapes
from graphwright.ops.families import UPDATE


@dataclass(frozen=True, eq=False)
class StackedList(Composite):
    """A tensor list. Its parts are the rows, None until their shape is known, and the length."""

    capacity: int
    element_shape: Shape | None = field(compare=False)
    grows: bool = field(default=False, compare=False)

    @property
    def length(self) -> Operand:
        """The number of elements, which may be traced."""
        return self.parts[1]

    def rows(self, at: Site, shape: Shape | None) -> Traced:
        """Return the rows, or zeros of this element shape if none was written."""
        if self.parts[0] is not None:
            return jnp.asarray(self.parts[0])
        if (sizes := shapes.all_ints(shapes.merge_shapes(self.element_shape, shape))) is None:
            raise ValueError("no element was written, and their shape is not fully known")
        return jnp.zeros((self.capacity, *sizes), at["element_dtype"].numpy)

    def holding(self, rows: Operand, length: Operand = None) -> StackedList:
        """Copy the list with other rows, and perhaps another length."""
        return replace(self, parts=(rows, self.length if length is None else length))

    def with_capacity(self, capacity: int) -> StackedList:
        """Pad or cut the rows to this number."""
        if (rows := self.parts[0]) is not None:
            pads = [(0, max(capacity - len(rows), 0))] + [(0, 0)] * (rows.ndim - 1)
            rows = jnp.pad(rows[:capacity], pads)
        return replace(self.holding(rows), capacity=capacity)


def _number(count: int) -> Array:
    return np.array(count, np.int32)


@lowers("TensorListReserve")
def _reserve(_: Site, shape: Array, count: int) -> StackedList:
    return StackedList((None, _number(count)), count, partial_shape(shape))


@lowers("TensorListFromTensor")
def _from_tensor(_: Site, x: Traced, shape: Operand) -> StackedList:
    return StackedList((x, _number(len(x))), len(x), x.shape[1:])


@lowers("TensorListElementShape")
def _element_shape(at: Site, held: StackedList) -> Array:
    shape = held.element_shape if held.parts[0] is None else held.parts[0].shape[1:]
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return np.array(sizes, at.op.output_dtypes[0].numpy)


@lowers("TensorListGetItem", "TensorListGather")
def _get(at: Site, held: StackedList, where: Operand, shape: Array) -> Traced:
    rows = held.rows(at, partial_shape(shape))
    return picked(rows, (at.within(where, held.length),))


@lowers("TensorListSetItem")
def _set_item(at: Site, held: StackedList, index: Operand, item: Traced) -> StackedList:
    if at["resize_if_index_out_of_bounds"] and known(index) >= known(held.length):
        held = _resize(at, held, int(index) + 1)
    rows = held.rows(at, item.shape)
    shapes.merge_shapes(rows.shape[1:], item.shape)
    return held.holding(combined(rows, at.within(index, held.length), UPDATE, item))


@lowers("TensorListScatterIntoExistingList")
def _scatter_into(at: Site, held: StackedList, items: Traced, where: Operand) -> StackedList:
    if is_known(where) and is_known(held.length):
        held = _resize(at, held, max((int(held.length) - 1, *ints(where))) + 1)
    rows = held.rows(at, items.shape[1:])
    return held.holding(combined(rows, at.within(where, held.length), UPDATE, items))


@lowers("TensorListScatter", "TensorListScatterV2")
def _scatter(at: Site, items: Traced, where: Operand, shape: Array, count: int = -1) -> StackedList:
    size = count if count >= 0 else max(ints(where), default=-1) + 1
    return _scatter_into(at, _reserve(at, shape, size), items, where)


@lowers("TensorListPushBack")
def push(at: Site, held: StackedList, item: Traced) -> StackedList:
    """A loop makes room beforehand, for one element in each iteration."""
    if is_known(held.length) or not held.capacity:
        held = held.with_capacity(max(held.capacity, int(known(held.length)) + 1))
    rows = held.rows(at, item.shape)
    shapes.merge_shapes(rows.shape[1:], item.shape)
    at.trace.check(at.node, held.length < len(rows), "the list has outgrown its room in the loop")
    return held.holding(rows.at[held.length].set(item, mode="drop"), held.length + np.int32(1))


@lowers("TensorListPopBack")
def _pop(at: Site, held: StackedList, shape: Array) -> list[Operand]:
    last = held.length - np.int32(1)
    return [held.holding(held.parts[0], last), _get(at, held, last, shape)]


@lowers("TensorListResize")
def _resize(_: Site, held: StackedList, count: int) -> StackedList:
    resized = held.with_capacity(min(count, int(known(held.length)))).with_capacity(count)
    return resized.holding(resized.parts[0], _number(count))


@lowers("TensorListStack")
def _stack(at: Site, held: StackedList, shape: Array) -> Traced:
    count = at["num_elements"] if at["num_elements"] >= 0 else int(known(held.length))
    at.require(held.length == count, f"the list does not have {count} elements")
    return held.rows(at, partial_shape(shape))[:count]


@lowers("OptionalGetValue")
def _get_value(at: Site, held: Composite) -> list[Operand]:
    if len(held.parts) == 1:
        raise ValueError("the optional has no value")
    at.require(held.parts[0], "the optional has no value")
    return list(held.parts[1:])


@lowers("ZerosLike")
def _zeros_like(at: Site, x: Operand) -> Any:
    if isinstance(x, StackedList):
        return x.holding(None if x.parts[0] is None else _zeros_like(at, x.parts[0]))
    if isinstance(x, Composite):
        return Composite((x.parts[0], *(_zeros_like(at, part) for part in x.parts[1:])))
    return jnp.full_like(x, as_traced(np.zeros((), x.dtype)))


def _sum(a: Operand, b: Operand) -> Operand:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, StackedList):
        a, b = (each.with_capacity(max(a.capacity, b.capacity)) for each in (a, b))
        return a.holding(_sum(a.parts[0], b.parts[0]))
    if isinstance(a, Composite):
        if 1 in (len(a.parts), len(b.parts)):
            return max(a, b, key=lambda held: len(held.parts))
        return Composite((a.parts[0] | b.parts[0], *map(_sum, a.parts[1:], b.parts[1:])))
    return jnp.add(as_traced(a), as_traced(b))


table.rows(
    EmptyTensorList=lambda at, shape, limit: replace(_reserve(at, known(shape), 0), grows=True),
    TensorListLength=lambda _, held: held.length,
    OptionalNone=lambda _: Composite((np.array(False),)),
    OptionalFromValue=lambda _, *items: Composite((np.array(True), *items)),
    OptionalHasValue=lambda _, held: held.parts[0],
    AddN=lambda _, *terms: functools.reduce(_sum, terms),
)
