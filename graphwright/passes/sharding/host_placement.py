"""Which nodes cannot run on every replica, and so run once, on the host."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator

from graphwright.analysis.calls import CallGraph
from graphwright.analysis.conditions import ALWAYS, conditions
from graphwright.analysis.traversal import closure
from graphwright.config.target import Target
from graphwright.ir import Effect, Node, Op, Role, dtypes
from graphwright.ops.control_flow import Flow, Functional
from graphwright.ops.random import Sample
from graphwright.ops.resource_keys import resource_key
from graphwright.ops.segments import UnsortedSegments
from graphwright.ops.sources import (
    Assertion,
    Const,
    FunctionArgument,
    FunctionBoundary,
    FunctionResult,
)
from graphwright.ops.state import Variable, VariableAccess
from graphwright.ops.tables.kernels import has_kernel
from graphwright.passes.sharding.nest import Nest


def _may_repeat(op: Op) -> bool:
    """Whether each replica may run it on its own copies, and they all get the same."""
    is_on_own_state = isinstance(op, Assertion | VariableAccess) and not op.is_random
    return op.effect is Effect.NONE or is_on_own_state


def on_host(nest: Nest, weights: Container[Node] = ()) -> dict[Node, str]:
    """Find the outermost nodes that run on the host, with the reasons. Their variables do too.

    Sharded `weights` count as fed only so that no pass looks at their values.
    """
    order, target = nest.context.graph.ordered(), nest.context.target
    when = conditions(order)
    calls = CallGraph(nest.workspace.module)
    reason = functools.cache(functools.partial(_why_on_host, calls, target))
    found = {node: "it is fed" for node in order if node.role & Role.FED and node not in weights}
    for node in order:
        if node.op.effect is Effect.FLOW or when[node] != ALWAYS:
            found.setdefault(node, "it is part of Switch/Merge control flow")
        elif isinstance(node.op, FunctionResult):
            found[node] = "it is returned"
        elif isinstance(node.op, FunctionArgument):
            continue
        elif why := reason(node.op, bool(nest.bodies(node))):
            found.setdefault(node, why)
        elif target.collectives.in_clusters and _is_sized_by_values(node):
            found.setdefault(node, "the size of its result depends on the data")
    aliases: dict[object, list[Node]] = defaultdict(list)
    for node in order:
        if isinstance(node.op, Variable):
            aliases[resource_key(node)].append(node)

    def tied_to(node: Node) -> Iterator[Node]:
        yield from _sharing_state(node)
        yield from aliases[resource_key(node)] if isinstance(node.op, Variable) else ()

    for node in closure(found, tied_to):
        found.setdefault(node, "its variable or resource is used by a node on the host")
    return found


def _is_sized_by_values(node: Node) -> bool:
    if isinstance(node.op, UnsortedSegments):
        return node.inputs[2].type.ints is None
    return node.op.has_dynamic_size


def _sharing_state(node: Node) -> Iterator[Node]:
    for value, dtype in itertools.zip_longest(node.inputs, node.op.input_dtypes):
        if isinstance(value.node.op, FunctionArgument):  # Its other users are not tied to it.
            continue
        if value.dtype is dtypes.RESOURCE or _takes_reference(dtype, value.node):
            yield value.node
    for value in node.outputs:
        for user in value.users:
            expected = user.op.input_dtypes
            dtype = expected[user.inputs.index(value)] if expected else None
            if value.dtype is dtypes.RESOURCE or _takes_reference(dtype, node):
                yield user


def _takes_reference(expected: dtypes.DType | None, source: Node) -> bool:
    """Whether an operand is a reference. An unknown op may write to any that it is given."""
    if expected is None:
        return any(dtype.is_ref for dtype in source.op.output_dtypes)
    return expected.is_ref


def _why_on_host(calls: CallGraph, target: Target, op: Op, is_open: bool) -> str | None:
    if op.signature is None:
        return "its op is unknown"
    if isinstance(op, Const | Assertion):
        return None
    kinds = {dtype.base for dtype in (*op.input_dtypes, *op.output_dtypes)}
    if dtypes.STRING in kinds or op.attr("dtype") is dtypes.STRING:
        return "it works on strings"
    if isinstance(op, Functional):
        inner = {node.op for node in calls.inner_nodes(op)}
        working = (x for x in inner if not isinstance(x, Functional | Flow | FunctionBoundary))
        if is_open and not target.collectives.in_clusters:  # Then a body has a host, too.
            working = (x for x in working if not isinstance(x, Sample))
        return None if inner and all(map(_may_repeat, working)) else "its functions have effects"
    if isinstance(op, Variable):
        return None
    if not (_may_repeat(op) or isinstance(op, Sample)):
        return "its effect must happen once"
    kind = target.likely_device
    lacks_kernel = target.is_accelerator and not has_kernel(op, kind)
    return f"it has no {kind} kernel" if lacks_kernel and op.name != "NoOp" else None
