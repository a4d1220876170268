"""Tensor lists, as one array with a row for each element, and optionals."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.host_arrays import partial_shape
from graphwright.executors.xla import sizes, staging, table
from graphwright.executors.xla.arrays import (
    as_traced,
    ints,
    is_inexact,
    is_known,
    is_stated,
    is_static,
    known,
)
from graphwright.executors.xla.lowerings.indexing import combined, picked
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import (
    Composite,
    Handle,
    Ints,
    NeedsValueError,
    Operand,
    Traced,
)
from graphwright.ir import Array, Shape, shapes
from graphwright.ops.families import UPDATE

NESTING = frozenset({"EmptyTensorList", "TensorListPushBack", "TensorListPopBack"})
"""The ops of a loop's tape, whose elements may be lists and optionals themselves."""

_MAX_ROOM = 20_000


@dataclass(frozen=True, eq=False)
class StackedList(Composite):
    """A tensor list. Its parts are the rows, None until their shape is known, and the length."""

    capacity: int
    element_shape: Shape | None = field(compare=False)
    limit: int | None = field(default=None, compare=False)
    """If it grows by pushes: its greatest length, or -1 for none."""
    is_dropped: bool = False
    """A loop pushes any number of elements, so none is kept. That does if nothing reads them."""

    @property
    def length(self) -> Operand:
        """The number of elements, which may be traced."""
        return self.parts[1]

    def rows(self, at: Site, shape: Shape | None) -> Traced:
        """Return the rows, or zeros of this element shape if none was written."""
        self.require_kept()
        if self.parts[0] is not None:
            return jnp.asarray(self.parts[0])
        if (dims := shapes.merge_shapes(self.element_shape, shape)) is None or None in dims:
            raise ValueError("no element was written, and their shape is not fully known")
        return jnp.zeros((self.capacity, *dims), at["element_dtype"].numpy)

    def require_kept(self) -> None:
        """Raise if its elements were dropped."""
        if self.is_dropped:
            why = "a list grows in a loop that has no bound, or a huge one: set maximum_iterations"
            raise NeedsValueError(why=why)

    def holding(self, rows: Operand, length: Operand = None) -> StackedList:
        """Copy the list with other rows, and perhaps another length."""
        return replace(self, parts=(rows, self.length if length is None else length))

    def with_capacity(self, capacity: int) -> StackedList:
        """Pad or cut the rows to this number."""

        def resized(rows: Operand) -> Operand:
            if (item := _repeated_item(rows)) is not None:
                return _repeating(item, capacity)
            return _padded(rows[:capacity], [capacity])

        if capacity == self.capacity:
            return self
        return replace(self.holding(_each_array(resized, self.parts[0])), capacity=capacity)

    def with_room(self, pushes: int | None) -> StackedList:
        """Prepare for a loop that may push this many elements, or an unknown number."""
        if self.limit is None or self.is_dropped or (pushes is None and self.capacity != 0):
            return self
        if pushes is not None:
            return self.with_capacity(self.capacity + pushes)
        if sizes.are_symbolic([self.limit]) or 0 <= self.limit <= _MAX_ROOM:
            return self.with_capacity(self.limit)
        return replace(self, is_dropped=True)


def _padded(x: Operand, leading: Sequence[int]) -> Operand:
    missing = [a - b for a, b in zip(leading, x.shape, strict=False)]
    if all(count == 0 for count in missing):
        return x
    return jnp.pad(x, [(0, count) for count in missing] + [(0, 0)] * (x.ndim - len(missing)))


def _each_array(function: Callable[[Operand], Operand], rows: Operand) -> Operand:
    return staging.mapped(lambda x: None if x is None else function(x), rows)


def _repeated_item(rows: Operand) -> Operand:
    """A tape holds shapes, which the backward pass needs to know. So equal rows stay known."""
    if is_inexact(rows) or not (is_static(rows) or sizes.elements(rows) is not None):
        return None
    items = known(rows)
    return sizes.tensor(items[0], rows.dtype) if len(items) and (items == items[0]).all() else None


def _repeating(item: Operand, count: int) -> Operand:
    if is_static(item) and not sizes.are_symbolic([count]):
        return np.broadcast_to(item, (count, *item.shape))
    rows = jnp.broadcast_to(item, (count, *item.shape))
    if sizes.are_symbolic([count]) or (items := sizes.elements(item)) is None:
        return rows
    return sizes.holding(rows, np.broadcast_to(items, rows.shape))


def _number(count: int) -> Operand:
    return sizes.tensor(count, np.int32)


@lowers("TensorListReserve")
def _reserve(_: Site, shape: Array, count: int) -> StackedList:
    return StackedList((None, _number(count)), count, partial_shape(shape))


@lowers("EmptyTensorList")
def _empty(at: Site, shape: Array, limit: Operand) -> StackedList:
    return replace(_reserve(at, shape, 0), limit=known(limit).item() if is_stated(limit) else -1)


@lowers("TensorListFromTensor")
def _from_tensor(_: Site, x: Traced, shape: Operand) -> StackedList:
    return StackedList((x, _number(x.shape[0])), x.shape[0], x.shape[1:])


@lowers("TensorListElementShape")
def _element_shape(at: Site, held: StackedList) -> Operand:
    shape = held.element_shape if held.parts[0] is None else held.parts[0].shape[1:]
    return sizes.tensor(
        -1 if shape is None else [-1 if n is None else n for n in shape], at.dtype()
    )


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
def push(at: Site, held: StackedList, item: Operand) -> StackedList:
    """A loop makes room beforehand, for one element in each iteration."""
    length = held.length + np.int32(1)
    if held.is_dropped:
        return held.holding(None, length)
    if (is_known(held.length) or held.capacity == 0) and not sizes.are_symbolic([held.capacity]):
        held = held.with_capacity(max(held.capacity, int(known(held.length)) + 1))
    at.trace.check(
        at.node, jnp.less(held.length, held.capacity), "the list has outgrown its room in the loop"
    )

    def written(rows: Operand, x: Operand, depth: int = 0) -> Operand:
        """The first `depth` axes of an array are those of lists, whose capacities may differ."""
        if isinstance(x, StackedList):
            before = rows.parts if rows else (None, None)
            parts = written(before[0], x.parts[0], depth + 1), written(before[1], x.length, depth)
            return replace(
                x, parts=parts, capacity=jax.core.max_dim(x.capacity, (rows or x).capacity)
            )
        if isinstance(x, Composite):
            pairs = itertools.zip_longest(rows.parts if rows else (), x.parts)
            return replace(x, parts=tuple(written(*pair, depth) for pair in pairs))
        if x is None:
            return rows
        if isinstance(x, Handle) or x.dtype == object:
            raise NeedsValueError(why="a loop's tape holds a string or a resource")
        alike = None if is_inexact(x) else _repeating(x, held.capacity)
        if _repeated_item(alike) is not None and (rows is None or _are_equal(rows, alike)):
            return alike
        rows = jnp.zeros((held.capacity, *x.shape), x.dtype) if rows is None else jnp.asarray(rows)
        room = list(map(jax.core.max_dim, rows.shape[1:], x.shape[:depth]))
        rows, x = _padded(rows, [held.capacity, *room]), _padded(x, room)
        shapes.merge_shapes(rows.shape[1:], x.shape)
        return rows.at[held.length].set(as_traced(x), mode="drop")

    return held.holding(written(held.parts[0], item), length)


def _are_equal(rows: Operand, others: Operand) -> bool:
    return _repeated_item(rows) is not None and np.array_equal(known(rows), known(others))


@lowers("TensorListPopBack")
def _pop(at: Site, held: StackedList, shape: Array) -> list[Operand]:
    held.require_kept()
    last = held.length - np.int32(1)
    where = at.within(last, held.length)

    def read(rows: Operand) -> Operand:
        return (
            picked(jnp.asarray(rows), (where,)) if (item := _repeated_item(rows)) is None else item
        )

    rows = held.rows(at, partial_shape(shape)) if held.parts[0] is None else held.parts[0]
    return [held.holding(held.parts[0], last), _each_array(read, rows)]


@lowers("TensorListResize")
def _resize(_: Site, held: StackedList, count: int) -> StackedList:
    resized = held.with_capacity(min(count, int(known(held.length)))).with_capacity(count)
    return resized.holding(resized.parts[0], _number(count))


@lowers("TensorListStack")
def _stack(at: Site, held: StackedList, shape: Array) -> Traced:
    rows, count = held.rows(at, partial_shape(shape)), at["num_elements"]
    if count < 0:
        return rows[: known(held.length).item()]
    at.require(held.length == count, f"the list does not have {count} elements")
    return rows[:count]


@lowers("TensorListConcat", "TensorListConcatV2")
def _concatenate(at: Site, held: StackedList, *stated: Array) -> list[Operand]:
    shape = partial_shape(stated[0]) if stated else at["element_shape"].dims
    rows = held.rows(at, shape if held.parts[0] is None else None)[: known(held.length).item()]
    return [lax.collapse(rows, 0, 2), jnp.full(rows.shape[0], rows.shape[1], np.int64)]


@lowers("TensorListSplit")
def _split(at: Site, x: Traced, shape: Operand, lengths: Ints) -> StackedList:
    if len(set(lengths)) != 1:
        raise NeedsValueError(why="the elements of a list differ in length")
    return _from_tensor(at, x.reshape(len(lengths), lengths[0], *x.shape[1:]), shape)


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
        a, b = (each.with_capacity(jax.core.max_dim(a.capacity, b.capacity)) for each in (a, b))
        return replace(
            a.holding(_sum(a.parts[0], b.parts[0])), is_dropped=a.is_dropped or b.is_dropped
        )
    if isinstance(a, Composite):
        if 1 in (len(a.parts), len(b.parts)):
            return max(a, b, key=lambda held: len(held.parts))
        return Composite((a.parts[0] | b.parts[0], *map(_sum, a.parts[1:], b.parts[1:])))
    return jnp.add(as_traced(a), as_traced(b))


table.rows(
    TensorListLength=lambda _, held: held.length,
    OptionalNone=lambda _: Composite((np.array(False),)),
    OptionalFromValue=lambda _, *items: Composite((np.array(True), *items)),
    OptionalHasValue=lambda _, held: held.parts[0],
    AddN=lambda _, *terms: functools.reduce(_sum, terms),
)
