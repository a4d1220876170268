"""Rules of TensorFlow's runtime that the numpy and xla executors both follow."""

from __future__ import annotations

from collections.abc import Hashable

from graphwright.ir import Effect, Function, Node, Op
from graphwright.ops.control_flow import Call, DirectCall
from graphwright.ops.state import ANONYMOUS


def resource_key(node: Node) -> Hashable | None:
    """What nodes that name the same resource have in common; None if each run makes a new one."""
    op = node.op
    name = op.attr("shared_name") or node.name
    if name == ANONYMOUS or op.name.startswith("Anonymous"):
        return None
    return op.attr("container"), name, op.name.removesuffix("V2")


def required_effects(function: Function, caller: Op) -> tuple[Node, ...]:
    """The nodes that run when `caller` calls the function, even if no result needs them."""
    assert function.body is not None
    if _is_inlined(function, caller):
        return tuple(function.control_results)
    stateful = (
        node
        for node in function.body.nodes.values()
        if node.op.signature and node.op.signature.is_stateful and node.op.effect is Effect.WRITES
    )
    return tuple(dict.fromkeys((*function.control_results, *stateful)))


def _is_inlined(function: Function, caller: Op) -> bool:
    """TensorFlow prunes a body that it inlines down to its results and control outputs."""
    if isinstance(caller, Call):
        return not isinstance(caller, DirectCall) and bool(function.control_results)
    return bool(caller.attr("_lower_using_switch_merge"))
