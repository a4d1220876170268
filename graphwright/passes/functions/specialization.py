"""Specializes the function of a call for its constant arguments and the results that are read."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.ir import Function, Node, Tensor
from graphwright.ops.control_flow import Call
from graphwright.passes.functions import copying, resolution
from graphwright.rewrite import EXACT, Context, Workspace, constant, declare, edits

SPECIALIZE_CALL = declare(
    "specialize_call", EXACT, "A call's function takes in its constants, and drops unread results."
)
_SMALL_BYTES = 1024


class _Variant(NamedTuple):
    """The key of a specialization. Calls with equal keys share one copy."""

    function: Function
    constants: tuple[tuple[int, Tensor], ...]
    """By the position of their argument."""
    results: tuple[int, ...]


def specialize(context: Context, call: Node, callee: Function) -> None:
    """Move constant arguments into the body, and drop results that nothing reads."""
    assert isinstance(call.op, Call)
    workspace = context.workspace
    if workspace.reloadable or not resolution.may_specialize(workspace, call, callee):
        return
    constants = {
        index: tensor
        for index, value in enumerate(call.inputs)
        if (tensor := constant(value)) is not None and tensor.stored_bytes <= _SMALL_BYTES
    }
    # An unread result may be all that makes an effect run.
    outputs = [value for value in call.outputs if value.users or call.role or call.op.effect]
    if not constants and len(outputs) == len(call.outputs):
        return
    variant = _Variant(callee, tuple(constants.items()), tuple(value.index for value in outputs))
    copies: dict[_Variant, Function] = context.cache.setdefault(specialize, {})
    if variant not in copies:
        if not copying.reserve_growth(context, callee):
            return
        copies[variant] = _make(workspace, variant)

    op = resolution.call_of(workspace, call.op, copies[variant])
    inputs = [value for index, value in enumerate(call.inputs) if index not in constants]
    anchors = edits.anchors(context, (call.inputs[index] for index in constants))
    context.graph.keep_outputs(call, outputs)
    resolution.retarget(context, call, op, inputs, [*call.controls, *anchors])
    context.record(SPECIALIZE_CALL, call)


def _make(workspace: Workspace, variant: _Variant) -> Function:
    copy = copying.clone(workspace, variant.function, "specialized")
    for index, tensor in variant.constants:
        copy.graph.set_op(copy.arguments[index], workspace.ops.constant(tensor))
        copy.arguments[index].role = 0
    copy.arguments = [node for node in copy.arguments if node.op.name == "_Arg"]
    kept = dict.fromkeys(copy.results[index] for index in variant.results)
    for result in copy.results:
        if result not in kept:
            copy.graph.remove(result)
    copy.results = list(kept)
    copying.register(workspace, copy)
    return copy
