"""Finds the feeds that have one batch, as images and their labels do, and asserts that they have.

Types know no such thing, as a size of 1 may broadcast. But rows on one replica cannot meet the
single row on another.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from graphwright.analysis.effects import mark_taints
from graphwright.analysis.reachability import needed_by
from graphwright.ir import Dim, Node, Role, Symbolic, Tensor, TensorType, Value, dtypes
from graphwright.ops.shaping import Reshaping
from graphwright.passes.sharding import batches, refinement
from graphwright.passes.sharding.batches import Axis, dim_of, factors
from graphwright.passes.sharding.containers import is_container
from graphwright.passes.sharding.nest import Nest
from graphwright.passes.sharding.rules import strategies_of
from graphwright.passes.sharding.shardings import Sharded
from graphwright.rewrite import Builder, edits

_Equality = tuple[Symbolic, Symbolic | int]


class Ties:
    """Infers a nest's types, with one symbol for the batches that meet in some op."""

    def __init__(self, nest: Nest, split: Sequence[Axis], assumed: dict[Value, TensorType]) -> None:
        self._nest, self._split, self.assumed = nest, split, assumed
        self._checked: set[tuple[Node, Axis, Axis | int]] = set()

    def infer(self) -> None:
        """Infer until no more batches meet, and add the assertions that make the types true."""
        while meeting := self._first_meeting():
            old, new = meeting
            for value, known in self.assumed.items():
                shape = known.shape and tuple(new if dim == old else dim for dim in known.shape)
                self.assumed[value] = known._replace(shape=shape)
            self._assert_equal([x for x in self._split if x.dim == old], new)

    def _first_meeting(self) -> _Equality | None:
        sizes = ((self.assumed[value].shape or ())[axis] for value, axis in self._split)
        unknown: set[Dim] = {size for size in sizes if isinstance(size, Symbolic)}
        fetches, found = needed_by(self._nest.context.graph.ordered()), list[_Equality]()

        def visit(node: Node) -> None:
            for size, other in () if found else _equalities(node, unknown):
                # A batch that one fetch fixes is still free for the others.
                readers = (n for x in self._split if x.dim == size for n in x.value.users)
                if other in unknown or not any(fetches[n] & ~fetches.get(node, 0) for n in readers):
                    found.append((size, other))

        refinement.infer(self._nest, self.assumed, visit)
        return found[0] if found else None

    def _assert_equal(self, axes: list[Axis], size: Symbolic | int) -> None:
        """Make the first nodes that depend on both sides wait for the assertion."""
        context = self._nest.context
        others: list[Axis | int] = [x for x in self._split if x.dim == size]
        for axis, other in itertools.product(axes, [size] if isinstance(size, int) else others):
            sources = [x.value for x in (axis, other) if isinstance(x, Axis)]
            found, both = batches.upstream(self._nest, sources), 2 ** len(sources) - 1
            first = [
                node
                for node, bits in found.items()
                if bits == both and all(found[x] != both for x in node.predecessors())
            ]
            if any(value.node in first for value in sources):
                first = [reader for node in first for reader in node.readers()]
            check = _assertion(Builder(context, axis.value.node), axis, other)
            for node in filter(edits.accepts_controls, first):
                context.graph.add_controls(node, [check])
        mark_taints(context.graph, context.workspace.effects)


def _equalities(node: Node, unknown: set[Dim]) -> Iterator[_Equality]:
    """Yield each unknown batch that must equal another, or a number, for a node to be split."""
    dims = [dim for value in node.inputs for dim in value.type.shape or ()]
    are_apart = len(node.inputs) < 2 or node.op.reads_only_shape
    if are_apart or unknown.isdisjoint(x for dim in dims for x in factors(dim)):
        return
    if isinstance(node.op, Reshaping):
        groups = [[node.inputs[0].type.size, node.outputs[0].type.size]]
    else:
        operands = (zip(node.inputs, s.takes, strict=True) for s in strategies_of(node))
        # The elements of a list may differ.
        tensors = ([(x, s) for x, s in each if not is_container(x)] for each in operands)
        groups = [[dim_of(x, s.axis) for x, s in each if type(s) is Sharded] for each in tensors]
    for a, b in (pair for group in groups for pair in itertools.permutations(group, 2)):
        if (own := _own_batch(a, b, unknown)) is None:
            continue
        rest = batches.unit(a, own)
        other = rest and batches.unit(b, rest)
        if other is None and len(factors(a)) == len(factors(b)) > 1:
            other = _own_batch(b, a, unknown)  # Tokens and their labels each have a length, too.
        if other in unknown or (isinstance(other, int) and other > 1):
            assert other is not None
            yield own, other


def _own_batch(dim: Dim, other: Dim, unknown: set[Dim]) -> Symbolic | None:
    """Find the one batch of which just the first size is a multiple."""
    found = [size for size in factors(dim) if size in unknown and size not in factors(other)]
    return found[0] if len(found) == 1 else None


def _assertion(b: Builder, axis: Axis, other: Axis | int) -> Node:
    def size(of: Axis | int) -> Value:
        if isinstance(of, int):
            return b.indices(of)
        shape = b.Shape(of.value)
        shape.node.role = Role.OPAQUE  # The types assume what is to be checked.
        return b.GatherV2(shape, b.indices(of.number), b.indices(0))

    sizes = size(axis), size(other)
    named = other.value.node.name if isinstance(other, Axis) else "the graph"
    text = f"Replicas need one batch size in {axis.value.node.name} and {named}, but they have"
    data = [b.const(Tensor.of(np.array(text.encode(), object), dtypes.STRING)), *sizes]
    op = b.context.workspace.ops.get("Assert", {"T": tuple(value.dtype for value in data)})
    return edits.add(b.context, f"{b.root.name}/Assert", op, [b.Equal(*sizes), *data])
