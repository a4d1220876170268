"""Which sizes are split, and by what: the batches of a step, and the feeds that share one.

An axis of `unit * n` elements, for a batch of n, is cut into blocks of `unit * ceil(n / replicas)`.
So the last blocks may be shorter, or empty.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from graphwright.ir import Dim, Node, Symbolic, TensorType, Value, shapes
from graphwright.passes.sharding.nest import Nest

Batch: TypeAlias = int | Symbolic
"""A batch's size. The number of replicas stands for any size that divides among them."""


LIKELY_SIZE = 64
"""What an unknown size, or an unknown number of iterations, counts as in an estimate."""


def likely(known: TensorType) -> TensorType:
    """Put numbers for a type's unknown sizes."""

    def size(dim: Dim) -> int:
        if isinstance(dim, Symbolic):
            return int(dim.factor * LIKELY_SIZE ** min(len(dim.symbols), 3))
        return LIKELY_SIZE if dim is None else dim

    return known._replace(shape=known.shape and tuple(map(size, known.shape)))


class Axis(NamedTuple):
    """One axis of a value, at which an unknown size can be measured."""

    value: Value
    number: int

    @property
    def dim(self) -> Dim:
        """Its size."""
        return dim_of(self.value, self.number)


def dim_of(value: Value, axis: int) -> Dim:
    """Give one size of a value, of a handle's variable, or of a list's elements."""
    shape = (value.type.held or value.type).shape
    return shape[axis] if shape and axis < len(shape) else None


def factors(dim: Dim) -> list[Symbolic]:
    """List the unknown sizes of which this one is a multiple."""
    return [Symbolic(1, (symbol,)) for symbol in dim.symbols] if isinstance(dim, Symbolic) else []


def upstream(nest: Nest, sources: Sequence[Value]) -> dict[Node, int]:
    """Give each outermost node a bitset of the sources that it depends on."""
    order = nest.context.graph.ordered()
    found = dict.fromkeys(order, 0)
    for bit, value in enumerate(sources):
        found[value.node] |= 1 << bit
    for node in order:
        for source in node.predecessors():
            found[node] |= found[source]
    return found


class Batches:
    """Tells by which batch a size is split, and where an unknown size can be measured."""

    def __init__(self, nest: Nest, split: Iterable[Axis], measurable: Sequence[Value]) -> None:
        self.count = nest.workspace.options.replicas
        sizes = dict.fromkeys(axis.dim for axis in split)
        self._batches = [n for n in sizes if n and (isinstance(n, Symbolic) or n % self.count)]
        self._known: dict[Dim, Batch] = {}
        self._upstream = upstream(nest, measurable)
        self._axes: dict[Dim, list[tuple[int, Axis]]] = {}
        for bit, value in enumerate(measurable):
            for axis in (Axis(value, number) for number in range(value.type.rank or 0)):
                self._axes.setdefault(axis.dim, []).append((1 << bit, axis))

    def of(self, dim: Dim) -> Batch | None:
        """Find the batch by which a size is split, if it can be split."""
        if dim in self._known:
            return self._known[dim]
        if isinstance(dim, Symbolic):
            return next((n for n in self._batches if n in factors(dim)), None)
        fixed = (n for n in (*self._batches, self.count) if isinstance(n, int))
        return next((n for n in fixed if dim % n == 0), None) if dim and dim > 0 else None

    def keep_even(self, sizes: Iterable[Dim]) -> None:
        """Have these known sizes cut into equal blocks, whichever batch divides them."""
        self._known |= {size: self.count for size in sizes if isinstance(size, int)}

    def inherit(self, dim: Symbolic, batch: Batch) -> None:
        """Note that a size which inference could not name is made of this batch."""
        self._known[dim] = batch

    def axis(self, size: Symbolic, reader: Node) -> Axis | None:
        """Find where to measure a size, so that an outermost node needs no further feed."""
        found, needed = self._axes.get(size, []), self._upstream.get(reader, 0)
        return next((axis for bit, axis in found if bit & needed), found[0][1] if found else None)


def unit(dim: Dim, batch: Batch) -> Dim:
    """Count the elements that each row of the batch has along an axis of this size."""
    return shapes.quotient(shapes.unwrapped(dim), batch)
