"""Which nodes cannot run on every replica, and so run once, on the host."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from graphwright.analysis.calls import CallGraph
from graphwright.analysis.conditions import ALWAYS, conditions
from graphwright.ir import Effect, Module, Node, Op, dtypes
from graphwright.ops.control_flow import Flow, Functional
from graphwright.ops.random import Sample
from graphwright.ops.resource_keys import resource_key
from graphwright.ops.segments import UnsortedSegments
from graphwright.ops.sources import Assertion, Const, FunctionBoundary
from graphwright.ops.state import Variable, VariableAccess
from graphwright.ops.traits.kernels import has_kernel
from graphwright.target import Target


def _may_repeat(op: Op) -> bool:
    """Whether each replica may run it on its own copies, and they all get the same."""
    return op.effect is Effect.NONE or (
        isinstance(op, Assertion | VariableAccess) and not op.is_random
    )


def on_host(module: Module, fed: set[Node], target: Target) -> dict[Node, str]:
    """Find the nodes that run on the host, each with the reason. Their variables do too."""
    order = module.main.ordered()
    when, reason = conditions(order), functools.cache(_Reasons(module, target).of)
    found = dict.fromkeys(fed, "it is fed")
    for node in order:
        if node.op.effect is Effect.FLOW or when[node] != ALWAYS:
            found.setdefault(node, "it is part of Switch/Merge control flow")
        elif why := reason(node.op):
            found.setdefault(node, why)
        elif target.collectives.in_clusters and _is_sized_by_values(node):
            found.setdefault(node, "the size of its result depends on the data")
    aliases: dict[object, list[Node]] = defaultdict(list)
    for node in order:
        if isinstance(node.op, Variable):
            aliases[resource_key(node)].append(node)
    pending = list(found)
    for node in pending:
        others = aliases[resource_key(node)] if isinstance(node.op, Variable) else ()
        for other in (*_sharing_state(node), *others):
            if other not in found:
                found[other] = "its variable or resource is used by a node on the host"
                pending.append(other)
    return found


def _is_sized_by_values(node: Node) -> bool:
    if isinstance(node.op, UnsortedSegments):
        return node.inputs[2].type.ints is None
    return node.op.has_dynamic_size


def _sharing_state(node: Node) -> Iterator[Node]:
    for value, dtype in zip(
        node.inputs, node.op.input_dtypes or [None] * len(node.inputs), strict=True
    ):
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


class _Reasons:
    def __init__(self, module: Module, target: Target) -> None:
        self._target, self._calls = target, CallGraph(module)

    def of(self, op: Op) -> str | None:
        if op.signature is None:
            return "its op is unknown"
        if isinstance(op, Const | Assertion):
            return None
        kinds = {dtype.base for dtype in (*op.input_dtypes, *op.output_dtypes)}
        if dtypes.STRING in kinds or op.attr("dtype") is dtypes.STRING:
            return "it works on strings"
        if isinstance(op, Functional):
            return None if self._has_only_repeatable(op) else "its functions have effects"
        if isinstance(op, Variable):
            return None
        if not (_may_repeat(op) or isinstance(op, Sample)):
            return "its effect must happen once"
        kind = self._target.likely_device
        lacks_kernel = self._target.is_accelerator and not has_kernel(op, kind)
        return f"it has no {kind} kernel" if lacks_kernel and op.name != "NoOp" else None

    def _has_only_repeatable(self, op: Op) -> bool:
        inner = {node.op for node in self._calls.inner_nodes(op)}
        return bool(inner) and all(
            _may_repeat(x) or isinstance(x, Functional | Flow | FunctionBoundary) for x in inner
        )
