"""Ops that treat each position alone."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.ir import Node
from graphwright.ops.elementwise import Gradient
from graphwright.ops.registry import names_of, versions
from graphwright.parallel.rules.table import ELEMENTWISE, along, axes, linear, rule, shape
from graphwright.parallel.shardings import ANY_SHARDING, REPLICATED, Strategy


@rule(ELEMENTWISE, "ZerosLike", "OnesLike", "ClipByValue", "LeakyReluGrad", *names_of(Gradient))
@rule("Snapshot", *versions("CheckNumerics"))
def _broadcasting(node: Node) -> Iterator[Strategy]:
    labels = axes(node.outputs[0])
    return along(node, [labels[len(labels) - len(shape(x)) :] for x in node.inputs], [labels])


@rule("Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "StopGradient", "PreventGradient")
def _summing(node: Node) -> Iterator[Strategy]:
    yield linear(node, len(node.inputs))
    yield from _broadcasting(node)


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
