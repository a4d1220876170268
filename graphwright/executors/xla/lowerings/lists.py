"""Tensor lists and optionals."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.host_arrays import partial_shape
from graphwright.executors.xla import sizes, staging, table
from graphwright.executors.xla.arrays import as_traced, ints, is_inexact, is_known, is_stated, known
from graphwright.executors.xla.linear import Arrays, Linear
from graphwright.executors.xla.lowerings.indexing import combined, picked
from graphwright.executors.xla.stacked_lists import StackedList, UnevenList, each_array
from graphwright.executors.xla.table import NO_ROW, Site, lowers
from graphwright.executors.xla.values import Composite, Ints, NeedsValueError, Operand, Traced
from graphwright.ir import Array, Node, shapes
from graphwright.ops import indices
from graphwright.ops.families import ADD, UPDATE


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
    shape = held.parts[0].shape[1:] if hasattr(held.parts[0], "shape") else held.element_shape
    stated = -1 if shape is None else [-1 if size is None else size for size in shape]
    return sizes.tensor(stated, at.dtype())


@lowers("TensorListGetItem", "TensorListGather")
def _get(at: Site, held: StackedList, where: Operand, shape: Array) -> Traced:
    if isinstance(held, UnevenList):
        items, places = held.parts[0], known(where)
        indices.require_within(places, int(held.length))
        return jnp.stack([items[i] for i in places]) if places.ndim else items[places]
    rows = held.rows(at, partial_shape(shape))
    if rows.size and not is_known(where) and _is_exchanged(at.node):
        return _row_before_writing(rows, at.within(where, held.length))[0]
    return picked(rows, (at.within(where, held.length),))


@lowers("TensorListSetItem")
def _set_item(at: Site, held: StackedList, index: Operand, item: Traced) -> StackedList:
    if at["resize_if_index_out_of_bounds"] and known(index) >= known(held.length):
        held = _resize(at, held, int(index) + 1)
    shapes.merge_shapes(held.element_shape, item.shape)
    rows = held.parts[0] if isinstance(held, UnevenList) else held.rows(at, item.shape)
    if isinstance(held, UnevenList) or rows.shape[1:] != item.shape:
        items = list(rows[: known(held.length).item()])
        indices.require_within(known(index), len(items))
        items[int(index)] = item
        return UnevenList.of(items)
    where = at.within(index, held.length)
    if held.parts[0] is None and all(user.op.name == "AddN" for user in at.node.outputs[0].users):
        return held.holding(combined(rows, where, ADD, item))  # XLA adds that in place.
    if is_known(index) or not (rows.size and is_inexact(rows)):
        return held.holding(combined(rows, where, UPDATE, item))
    if _is_exchanged(at.node):
        where = _row_before_writing(rows, where)[1]
    axes = staging.varying_axes(operands := (rows, where, item))
    return held.holding(_set_row(*(staging.Slot(x.shape, x.dtype, axes).fit(x) for x in operands)))


def _is_exchanged(node: Node) -> bool:
    """Whether the node's element is both read and replaced, as by the gradient of a write."""
    alike = (user for user in node.inputs[0].users if user.inputs[:2] == node.inputs[:2])
    return {"TensorListGetItem", "TensorListSetItem"} <= {user.op.name for user in alike}


def _row_before_writing(rows: Traced, where: Traced) -> tuple[Traced, Traced]:
    """Read a row, and give its index again for the write that follows.

    XLA would fuse a plain read into its users, and copy all rows so that the write can come first.
    """

    def read() -> tuple[Traced, Traced]:
        return picked(rows, (where,)), where

    def skip() -> tuple[Traced, Traced]:
        return jnp.zeros_like(read()[0]), jnp.full_like(where, NO_ROW)

    found: tuple[Traced, Traced] = lax.cond(where != NO_ROW, read, skip)
    return found


def _with_row(rows: Traced, where: Traced, item: Traced) -> Traced:
    return combined(rows, where, UPDATE, item)


def _row_taken_out(residuals: Arrays, cotangents: Arrays) -> Arrays:
    row, where = _row_before_writing(cotangents[0], residuals[0])
    return [_with_row(cotangents[0], where, jnp.zeros_like(row)), row]


_row_put_in = Linear(lambda where, ts: [_with_row(ts[0], where[0], ts[1])], _row_taken_out, 1, 1)
_set_row = jax.custom_jvp(_with_row)
_set_row.defjvp(lambda xs, ts: (_set_row(*xs), *_row_put_in(xs[1], ts[0], ts[2])))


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


@lowers("TensorListResize")
def _resize(_: Site, held: StackedList, count: int) -> StackedList:
    held = held.holding(each_array(jnp.array, held.parts[0]))  # New rows are 0, and no repeats.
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
    if isinstance(held, UnevenList):
        return [jnp.concatenate(held.parts[0]), np.array(list(map(len, held.parts[0])), np.int64)]
    shape = partial_shape(stated[0]) if stated else at["element_shape"].dims
    rows = held.rows(at, shape if held.parts[0] is None else None)[: known(held.length).item()]
    return [lax.collapse(rows, 0, 2), jnp.full(rows.shape[0], rows.shape[1], np.int64)]


@lowers("TensorListSplit")
def _split(at: Site, x: Traced, shape: Array, lengths: Ints) -> StackedList:
    if len(set(lengths)) > 1:
        return UnevenList.of(lax.split(x, lengths))
    rows = x.reshape(len(lengths), max(lengths, default=0), *x.shape[1:])
    return replace(_from_tensor(at, rows, shape), element_shape=partial_shape(shape))


@lowers("OptionalGetValue")
def _get_value(at: Site, held: Composite) -> list[Operand]:
    if len(held.parts) == 1:
        raise ValueError("the optional has no value")
    at.require(held.parts[0], "the optional has no value")
    return list(held.parts[1:])


@lowers("ZerosLike")
def _zeros_like(at: Site, x: Operand) -> Any:
    if isinstance(x, StackedList):
        return x.holding(each_array(functools.partial(_zeros_like, at), x.parts[0]))
    if isinstance(x, Composite):
        return Composite((x.parts[0], *(_zeros_like(at, part) for part in x.parts[1:])))
    return jnp.full_like(x, as_traced(np.zeros((), x.dtype)))


def _sum(a: Operand, b: Operand) -> Operand:
    if a is None or b is None:
        return b if a is None else a
    if UnevenList in (type(a), type(b)):
        raise NeedsValueError(why="the elements of a list differ in shape")
    if isinstance(a, StackedList):
        a, b = (each.with_capacity(jax.core.max_dim(a.capacity, b.capacity)) for each in (a, b))
        total = a.holding(_sum(a.parts[0], b.parts[0]))
        return replace(total, is_dropped=a.is_dropped or b.is_dropped)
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
