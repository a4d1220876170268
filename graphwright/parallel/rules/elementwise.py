"""Ops that treat each position alone."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.ir import Node
from graphwright.ops.elementwise import Gradient
from graphwright.ops.registry import names_of
from graphwright.parallel.forms import AS_IT_IS, WHOLE, Way
from graphwright.parallel.rules.table import ELEMENTWISE, along, axes, linear, rule, shape


@rule(ELEMENTWISE, "ZerosLike", "OnesLike", "ClipByValue", "LeakyReluGrad", *names_of(Gradient))
def broadcasting(node: Node) -> Iterator[Way]:
    labels = axes(node.outputs[0])
    return along(node, [labels[len(labels) - len(shape(x)) :] for x in node.inputs], [labels])


@rule("Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "StopGradient", "PreventGradient")
def summing(node: Node) -> Iterator[Way]:
    yield linear(node, len(node.inputs))
    yield from broadcasting(node)


@rule("CheckNumerics", "CheckNumericsV2", "Snapshot")
def observing(node: Node) -> Iterator[Way]:
    yield from broadcasting(node)


@rule("Select")
def select_rows(node: Node) -> Iterator[Way]:
    """Its condition may be a vector, which then picks rows."""
    return along(node, list(map(axes, node.inputs)), [axes(node.outputs[0])])


@rule("IdentityN")
def passing_on(node: Node) -> Iterator[Way]:
    yield Way([AS_IT_IS] * len(node.inputs), [AS_IT_IS] * len(node.outputs))


@rule("Assert")
def asserting(node: Node) -> Iterator[Way]:
    """Each replica prints its own part of the data."""
    yield Way([WHOLE, *[AS_IT_IS] * (len(node.inputs) - 1)], [])
