"""Element-wise ops, and those that pass their operands on."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from graphwright.ir import Node, ShapeAttr, Value
from graphwright.ops.binary import Equality
from graphwright.ops.elementwise import Gradient
from graphwright.ops.registry import names_of, versions
from graphwright.passes.sharding.containers import is_container
from graphwright.passes.sharding.replica import ReplicaBuilder
from graphwright.passes.sharding.rules.lists import of_container
from graphwright.passes.sharding.rules.table import (
    ELEMENTWISE,
    along,
    axes,
    linear,
    rule,
    shape,
)
from graphwright.passes.sharding.shardings import (
    ANY_SHARDING,
    PARTIAL_SUM,
    REPLICATED,
    Sharded,
    Strategy,
)


@rule(ELEMENTWISE, "ClipByValue", "LeakyReluGrad", *names_of(Gradient))
@rule("Snapshot", *versions("CheckNumerics"), *names_of(Equality))
def _broadcasting(node: Node) -> Iterator[Strategy]:
    labels = max(map(axes, node.inputs), key=len)
    return along(node, [labels[len(labels) - len(shape(x)) :] for x in node.inputs], [labels])


@rule("Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "StopGradient", "PreventGradient")
def _summing(node: Node) -> Iterator[Strategy]:
    if is_container(node.outputs[0]):
        yield from of_container(node)
        return
    yield linear(node, len(node.inputs))
    yield from _broadcasting(node)


@rule("ZerosLike", "OnesLike")
def _filling(node: Node) -> Iterator[Strategy]:
    if is_container(node.outputs[0]):
        yield from of_container(node)
        return
    yield Strategy([PARTIAL_SUM], [REPLICATED])
    yield from _broadcasting(node)


@rule("Bitcast")
def _bitcast(node: Node) -> Iterator[Strategy]:
    """Between types of two widths, the last axis comes or goes."""
    labels = min(axes(node.inputs[0]), axes(node.outputs[0]))
    return along(node, [labels], [labels])


@rule("EnsureShape")
def _checking(node: Node) -> Iterator[Strategy]:
    """A block cannot tell the size of its axis, so the types must know that already."""

    def checked(axis: int, b: ReplicaBuilder, x: Value) -> Value:
        dims = stated and tuple(None if i == axis else dim for i, dim in enumerate(stated))
        return b.like(node.op, x, shape=ShapeAttr(dims))

    stated = node.op.attr("shape").dims
    yield linear(node)
    for axis, dim in enumerate(shape(node.inputs[0])):
        if stated is None or stated[axis] in (None, dim):
            yield Strategy([Sharded(axis)], [Sharded(axis)], functools.partial(checked, axis))


@rule("Select")
def _select_rows(node: Node) -> Iterator[Strategy]:
    """Its condition may be a vector, which then picks rows."""
    return along(node, list(map(axes, node.inputs)), [axes(node.outputs[0])])


@rule("IdentityN")
def _passing_on(node: Node) -> Iterator[Strategy]:
    yield Strategy([ANY_SHARDING] * len(node.inputs), [ANY_SHARDING] * len(node.outputs))


@rule("Assert")
def _asserting(node: Node) -> Iterator[Strategy]:
    """Each replica prints its own part of the data."""
    yield Strategy([REPLICATED, *[ANY_SHARDING] * (len(node.inputs) - 1)], [])
