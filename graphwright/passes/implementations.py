"""Selects, among interchangeable functions, the one that was written for the call's device."""

from __future__ import annotations

from dataclasses import replace

from graphwright.ir import Function, Node, Role, Tensor, dtypes
from graphwright.ops.control_flow import Call, Case
from graphwright.ops.tables.kernels import kind_of
from graphwright.passes.functions import copying, resolution
from graphwright.rewrite import ROUNDING, Context, declare, edits

RESOLVE_DEVICE_INDEX = declare(
    "resolve_device_index", ROUNDING, "A DeviceIndex becomes the index of the device's own branch."
)
SELECT_IMPLEMENTATION = declare(
    "select_implementation", ROUNDING, "A call takes the implementation written for its device."
)
_INTERFACE, _PREFERENCE = "api_implements", "api_preferred_device"
_GRADIENT_PAIR_ATTRS = ("forward_function_name", "backward_function_name")


def run(context: Context) -> None:
    """Resolve each `api_implements` call, and each Case on a DeviceIndex, whose device is known."""
    for node in [node for node in context.graph.nodes.values() if node.op.functions]:
        kind = _device_kind(context, node)
        if kind is None or context.is_compiled(node) or node.role & Role.OPAQUE:
            continue
        if isinstance(node.op, Case):
            _resolve_device_index(context, node.inputs[0].node, kind)
        elif isinstance(node.op, Call):
            _select(context, node, node.op, kind)


def _device_kind(context: Context, node: Node) -> str | None:
    """Find where a node runs. Any device may call a function, so only a target places the rest."""
    kind = kind_of(node.device) or context.target.device
    return kind and kind.upper()


def _resolve_device_index(context: Context, index: Node, kind: str) -> None:
    if index.op.name != "DeviceIndex" or index.role:
        return
    if (kind_of(index.device) or kind).upper() != kind or len(index.readers()) != 1:
        return
    if context.allows(RESOLVE_DEVICE_INDEX, index.readers()):
        position = [*index.op.attrs["device_names"], kind].index(kind)
        op = context.workspace.ops.constant(Tensor.of(position, dtypes.INT32))
        edits.replace_op(context, index, op, (), list(index.controls))
        context.record(RESOLVE_DEVICE_INDEX, index)


def _select(context: Context, call: Node, op: Call, kind: str) -> None:
    workspace = context.workspace
    callee = workspace.module.functions.get(op.callee.name)
    if callee is None or not callee.attrs.get(_INTERFACE):
        return
    if not context.allows(SELECT_IMPLEMENTATION, [call]):
        return
    if _is_in_gradient_pair(callee):
        context.skip(call, "a forward and a backward function pass each other values of their own")
        return
    chosen = _preferred(context, callee, kind)
    if chosen.body is None or _types(chosen) != _types(callee):
        context.skip(call, f"{chosen.name} does not take and give the same types")
        return
    if _may_commit_to(context, chosen):
        copy = copying.clone(workspace, chosen, kind.lower())
        attrs = {k: v for k, v in copy.attrs.items() if k not in (_INTERFACE, _PREFERENCE)}
        copying.register(workspace, chosen := replace(copy, attrs=attrs))
    if chosen is not callee:
        selected = resolution.call_of(workspace, op, chosen)
        resolution.retarget(context, call, selected, call.inputs, list(call.controls))
        context.record(SELECT_IMPLEMENTATION, call)


def _preferred(context: Context, callee: Function, kind: str) -> Function:
    candidates = (
        function
        for function in (callee, *context.workspace.module.functions.values())
        if function.attrs.get(_INTERFACE) == callee.attrs[_INTERFACE]
        and function.attrs.get(_PREFERENCE) == kind
        and not _is_in_gradient_pair(function)
    )
    return next(candidates, callee)


def _may_commit_to(context: Context, function: Function) -> bool:
    """Whether to call a copy without `api_implements`, which can be inlined. Reserves its room."""
    workspace = context.workspace
    return not (
        workspace.reloadable
        or function.name in workspace.module.gradients
        or function.name in workspace.effects.recursive
        or copying.has_private_state(context, function)
    ) and copying.reserve_growth(context, function)


def _is_in_gradient_pair(function: Function) -> bool:
    return any(key in function.attrs for key in _GRADIENT_PAIR_ATTRS)


def _types(function: Function) -> list[list[object]]:
    sides = function.arguments, function.results
    return [[node.op.attrs["T"] for node in side] for side in sides]
