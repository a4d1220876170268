"""Builds the sizes of the blocks into which an axis is cut, and pads the blocks to one size."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from graphwright.ir import Dim, Symbolic, Value, dtypes
from graphwright.passes.sharding import batches
from graphwright.passes.sharding.replica import Extent, HostBuilder, ReplicaBuilder

Size: TypeAlias = int | Value


class Blocks:
    """The blocks along one axis of a tensor. Each size is a number where it is known.

    `shape` builds the tensor's shape, or with `is_local` that of a replica's block. It is asked
    only if no feed tells the size.
    """

    def __init__(
        self,
        b: HostBuilder,
        dim: Dim,
        axis: int,
        shape: Callable[[], Value],
        is_local: bool = False,
    ) -> None:
        self._b, self._dim, self._axis, self._shape, self._is_local = b, dim, axis, shape, is_local
        self._batch = b.program.batches.of(dim)
        self.are_equal = self._batch == b.count

    @classmethod
    def of_whole(cls, b: HostBuilder, original: Value, axis: int, x: Value) -> Blocks:
        """Describe an axis of the original's value, of which `x` is all."""
        return cls(b, batches.dim_of(original, axis), axis, lambda: b.shape(x))

    @classmethod
    def of_own(cls, b: ReplicaBuilder, original: Value, axis: int, x: Value) -> Blocks:
        """Describe an axis of the original's value, of which `x` is a replica's block."""
        return cls(b, batches.dim_of(original, axis), axis, lambda: b.shape(x), is_local=True)

    @property
    def may_be_empty(self) -> bool:
        """Whether the last replica may get no rows."""
        batch, count = self._batch, self._b.count
        return not isinstance(batch, int) or -(-batch // count) * (count - 1) >= batch

    @functools.cached_property
    def whole(self) -> Size:
        """The size of all blocks together."""
        if (known := self._spelled(self._dim)) is not None:
            return known
        size = self._b.entry(self._shape(), self._axis)
        return self._b.all_reduce(size) if self._is_local else size

    def size(self, extent: Extent) -> Size:
        """Count the elements along the axis that this many rows of the batch have."""
        return self.product(self._unit, self._rows(extent))

    @functools.cached_property
    def _unit(self) -> Size:
        assert self._batch is not None
        if (known := self._spelled(batches.unit(self._dim, self._batch))) is not None:
            return known
        b, rows = self._b, self.value(self._rows(Extent.WHOLE))
        return b.FloorDiv(self.value(self.whole), b.Maximum(rows, b.indices(1)))

    def _rows(self, extent: Extent) -> Size:
        batch, program = self._batch, self._b.program
        if isinstance(batch, int):
            if extent is Extent.WHOLE:
                return batch
            if extent is Extent.FULL or (extent is Extent.OWN and self.are_equal):
                return -(-batch // program.count)
            return program.measure(batch, extent)
        axis = batch and program.batches.axis(batch, program.caller or self._b.root)
        assert axis is not None
        return program.measure(axis, extent)

    def _spelled(self, dim: Dim) -> Size | None:
        if not isinstance(dim, Symbolic):
            return dim
        program = self._b.program
        reader = program.caller or self._b.root
        axes = [program.batches.axis(size, reader) for size in batches.factors(dim)]
        if len(found := [axis for axis in axes if axis]) < len(axes):
            return None
        found.sort(key=lambda axis: (axis.value.node.name, axis.value.index, axis.number))
        sizes: list[Size] = [dim.factor, *(program.measure(x, Extent.WHOLE) for x in found)]
        return functools.reduce(self.product, sizes)

    def product(self, a: Size, b: Size) -> Size:
        """Multiply two sizes."""
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return b if a == 1 else a if b == 1 else self._b.Mul(self.value(a), self.value(b))

    def value(self, size: Size) -> Value:
        """Give a size as a scalar."""
        return self._b.indices(size) if isinstance(size, int) else size

    def resized(self, shape: Value, size: Size) -> Value:
        """Put a size on the axis of a shape."""
        b, known = self._b, shape.type.ints
        if known is not None and isinstance(size, int):
            return b.const([*known[: self._axis], size, *known[self._axis + 1 :]], shape.dtype)
        length = shape.type.size
        assert isinstance(length, int)
        is_axis = b.const(np.arange(length) == self._axis, dtypes.BOOL)
        return b.SelectV2(is_axis, b.cast(self.value(size), shape.dtype), shape)

    def own(self, x: Value, rank: int) -> Value:
        """Slice a replica's block from the whole."""
        return self._sliced(x, rank, self.size(Extent.BEFORE), self.size(Extent.OWN))

    def padded(self, x: Value, rank: int, copies: int = 1) -> Value:
        """Pad a block to the full size, or the whole to that of a full block for each replica."""
        if self.are_equal:
            return x
        b, wanted = self._b, self.value(self.product(self.size(Extent.FULL), copies))
        after = b.Sub(wanted, b.entry(b.shape(x), self._axis))
        where = b.indices([[0, axis == self._axis] for axis in range(rank)])
        return b.Pad(x, b.Mul(where, after))

    def trimmed(self, x: Value, rank: int, extent: Extent) -> Value:
        """Undo `padded`, for a replica's own block or for the whole."""
        return x if self.are_equal else self._sliced(x, rank, 0, self.size(extent))

    def _sliced(self, x: Value, rank: int, start: Size, size: Size) -> Value:
        begin, sizes = self._b.indices([0] * rank), self._b.indices([-1] * rank)
        return self._b.Slice(x, self.resized(begin, start), self.resized(sizes, size))

    def sizes(self) -> Value:
        """List the size of each replica's block."""
        b, full = self._b, self.value(self.size(Extent.FULL))
        left = b.Sub(self.value(self.whole), b.Mul(b.indices(range(b.count)), full))
        return b.Minimum(b.Maximum(left, b.indices(0)), full)


def whole_shape(b: ReplicaBuilder, original: Value, axis: int, x: Value) -> Value:
    """Build the shape of a value from a replica's block of it."""
    blocks = Blocks.of_own(b, original, axis, x)
    return blocks.resized(b.shape(x), blocks.whole)


def all_gather(b: ReplicaBuilder, original: Value, axis: int, x: Value) -> Value:
    """Join the replicas' blocks of a value, or of a handle's variable."""
    blocks, rank = Blocks.of_own(b, original, axis, x), (original.type.held or original.type).rank
    assert rank is not None
    return blocks.trimmed(b.all_gather(blocks.padded(x, rank), rank, axis), rank, Extent.WHOLE)
