"""The lists onto which a loop pushes what TensorFlow's own gradient of it pops."""

from __future__ import annotations

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors.host_arrays import partial_shape
from graphwright.executors.xla import sizes
from graphwright.executors.xla.arrays import as_traced, is_inexact, is_known, known
from graphwright.executors.xla.lowerings.indexing import picked
from graphwright.executors.xla.stacked_lists import (
    StackedList,
    each_array,
    padded,
    repeated_item,
    repeating,
)
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import Composite, Handle, NeedsValueError, Operand
from graphwright.ir import Array, shapes

NESTING = frozenset({"EmptyTensorList", "TensorListPushBack", "TensorListPopBack"})
"""The ops of a loop's tape, whose elements may be lists and optionals themselves."""


@lowers("TensorListPushBack")
def _push(at: Site, held: StackedList, item: Operand) -> StackedList:
    """A loop makes room beforehand, for one element in each iteration."""
    length = held.length + np.int32(1)
    if held.is_dropped:
        return held.holding(None, length)
    if (is_known(held.length) or held.capacity == 0) and not sizes.are_symbolic([held.capacity]):
        held = held.with_capacity(max(held.capacity, int(known(held.length)) + 1))
    fits = held.length < sizes.tensor(held.capacity, np.int32)
    at.trace.check(at.node, fits, "the list has outgrown its room in the loop")

    def written(rows: Operand, x: Operand, depth: int = 0) -> Operand:
        """The first `depth` axes of an array are those of lists, whose capacities may differ."""
        if isinstance(x, StackedList):
            before = rows.parts if rows else (None, None)
            parts = written(before[0], x.parts[0], depth + 1), written(before[1], x.length, depth)
            capacity = jax.core.max_dim(x.capacity, (rows or x).capacity)
            return replace(x, parts=parts, capacity=capacity)
        if isinstance(x, Composite):
            pairs = itertools.zip_longest(rows.parts if rows else (), x.parts)
            return replace(x, parts=tuple(written(*pair, depth) for pair in pairs))
        if x is None:
            return rows
        if isinstance(x, Handle) or x.dtype == object:
            raise NeedsValueError(why="a loop's tape holds a string or a resource")
        alike = None if is_inexact(x) or held.limit is None else repeating(x, held.capacity)
        if repeated_item(alike) is not None and (rows is None or _are_equal(rows, alike)):
            return alike
        rows = jnp.zeros((held.capacity, *x.shape), x.dtype) if rows is None else jnp.asarray(rows)
        room = list(map(jax.core.max_dim, rows.shape[1:], x.shape[:depth]))
        rows, x = padded(rows, [held.capacity, *room]), padded(x, room)
        shapes.merge_shapes(rows.shape[1:], x.shape)
        return rows.at[held.length].set(as_traced(x), mode="drop")

    return held.holding(written(held.parts[0], item), length)


def _are_equal(rows: Operand, others: Operand) -> bool:
    return repeated_item(rows) is not None and np.array_equal(known(rows), known(others))


@lowers("TensorListPopBack")
def _pop(at: Site, held: StackedList, shape: Array) -> list[Operand]:
    held.require_kept()
    last = held.length - np.int32(1)
    where = at.within(last, held.length)

    def read(rows: Operand) -> Operand:
        item = repeated_item(rows)
        return picked(jnp.asarray(rows), (where,)) if item is None else item

    rows = held.rows(at, partial_shape(shape)) if held.parts[0] is None else held.parts[0]
    return [held.holding(held.parts[0], last), each_array(read, rows)]
