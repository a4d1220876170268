"""A tensor list in XLA's static memory: one array with a row for each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla import sizes, staging
from graphwright.executors.xla.arrays import is_inexact, is_static, known
from graphwright.executors.xla.table import Site
from graphwright.executors.xla.values import Composite, NeedsValueError, Operand, Traced
from graphwright.ir import Shape, shapes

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
            if (item := repeated_item(rows)) is not None:
                return repeating(item, capacity)
            return padded(rows[:capacity], [capacity])

        if capacity == self.capacity:
            return self
        return replace(self.holding(each_array(resized, self.parts[0])), capacity=capacity)

    def with_room(self, pushes: int | None) -> StackedList:
        """Prepare for a loop that may push this many elements, or an unknown number."""
        if self.limit is None or self.is_dropped or (pushes is None and self.capacity != 0):
            return self
        if pushes is not None:
            return self.with_capacity(self.capacity + pushes)
        if sizes.are_symbolic([self.limit]) or 0 <= self.limit <= _MAX_ROOM:
            return self.with_capacity(self.limit)
        return replace(self, is_dropped=True)


@dataclass(frozen=True, eq=False)
class UnevenList(StackedList):
    """A list whose elements differ in shape. In the place of rows, it has a list of them."""

    @classmethod
    def of(cls, items: Sequence[Operand]) -> UnevenList:
        """Make one of these elements."""
        return cls((list(items), np.int32(len(items))), len(items), None)

    def rows(self, at: Site, shape: Shape | None) -> Traced:
        raise NeedsValueError(why="the elements of a list differ in shape")

    def with_capacity(self, capacity: int) -> StackedList:
        blanks = [jnp.zeros_like(self.parts[0][0])] * (capacity - self.capacity)
        return replace(self.holding([*self.parts[0][:capacity], *blanks]), capacity=capacity)


def padded(x: Operand, leading: Sequence[int]) -> Operand:
    """Add zeros until the first axes have these sizes."""
    missing = [a - b for a, b in zip(leading, x.shape, strict=False)]
    if all(count == 0 for count in missing):
        return x
    return jnp.pad(x, [(0, count) for count in missing] + [(0, 0)] * (x.ndim - len(missing)))


def each_array(function: Callable[[Operand], Operand], rows: Operand) -> Operand:
    """Map over a list's rows, which are nested if its elements are lists or optionals."""
    return staging.mapped(lambda x: None if x is None else function(x), rows)


def repeated_item(rows: Operand) -> Operand:
    """Give the integers that all rows are, if known. A backward pass needs its taped shapes."""
    if is_inexact(rows) or not (is_static(rows) or sizes.elements(rows) is not None):
        return None
    items = known(rows)
    return sizes.tensor(items[0], rows.dtype) if len(items) and (items == items[0]).all() else None


def repeating(item: Operand, count: int) -> Operand:
    """Make rows that `repeated_item` knows again, if the item is known."""
    if is_static(item) and not sizes.are_symbolic([count]):
        return np.broadcast_to(item, (count, *item.shape))
    rows = jnp.broadcast_to(item, (count, *item.shape))
    if sizes.are_symbolic([count]) or (items := sizes.elements(item)) is None:
        return rows
    return sizes.holding(rows, np.broadcast_to(items, rows.shape))
