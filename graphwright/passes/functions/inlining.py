"""Replaces a call by a copy of its function's body, named `<call>/<node>`.

A call starts once all its inputs are there, and returns once all its effects are done. Two NoOps
keep that so, and the dependency pass removes them where they order nothing:

    inputs -> <call>/start -> the body -> <call> -> <call>/result_N -> readers
"""

from __future__ import annotations

import functools
import zlib

from graphwright.ir import Effect, Function, Node, Role, Taint, Value
from graphwright.passes.functions import copying, placement
from graphwright.rewrite import EXACT, Context, declare, edits

INLINE_CALL = declare("inline_call", EXACT, "A call becomes a copy of its function's body.")
_LONGEST_SCOPE = 200


def scope_of(call: Node) -> str:
    """Make the prefix of the copies' names. It must not grow with each level of nested calls."""
    name = call.name
    if len(name) > _LONGEST_SCOPE:
        name = f"{name.partition('/')[0][: _LONGEST_SCOPE // 2]}/{zlib.crc32(name.encode()):08x}"
    return f"{name}/"


def inline(context: Context, call: Node, callee: Function) -> list[Node]:
    """Inline the call, and return the nodes that were copied from the body."""
    ops = (node.op for node in callee.graph.nodes.values())
    copying.update_call_sites(context.workspace, call.op, ops)
    start = edits.start_controls(context, call)
    copies, results = _copy_body(context, call, callee, start)
    for observer in context.workspace.observers:
        observer.inlined(context, call, callee, copies)
    required = set(callee.control_results)
    effects = [c for node, c in copies.items() if node in required or c.op.effect >= Effect.READS]
    if call.role & Role.KEPT and results:
        edits.replace_with_identity(context, call, results, [*effects, *start])
    else:
        _return_to_readers(context, call, results, [*effects, *start])
    edits.remove_unused(context, [*start, *copies.values()])
    context.record(INLINE_CALL, call)
    return [copy for copy in copies.values() if copy.alive]


def _copy_body(
    context: Context, call: Node, callee: Function, start: list[Node]
) -> tuple[dict[Node, Node], list[Value]]:
    """Copy the body. Returns each node's copy, and the values that the copies return."""
    workspace, scope = context.workspace, scope_of(call)

    @functools.cache
    def renamed(name: str) -> str:
        return context.graph.unique_name(scope + name)

    values = dict(zip((node.outputs[0] for node in callee.arguments), call.inputs, strict=True))
    copies: dict[Node, Node] = {}
    started: set[Node] = set()
    boundary = {*callee.arguments, *callee.results}
    for node in callee.graph.ordered():
        if node in boundary:
            continue
        controls = [copies[control] for control in node.controls if control in copies]
        # Outside branches and loops, a constant is the same whenever it is made.
        if node.op.name != "Const" or call.taints & Taint.FLOW:
            # Once TensorFlow inlines a nested call, not all of it depends on its operands.
            if node.op.functions or started.isdisjoint(node.predecessors()):
                controls += start
            started.add(node)
        op = placement.recolocated(workspace, node.op, renamed)
        inputs = [values[value] for value in node.inputs]
        name, device = renamed(node.name), placement.device(node.device, call.device)
        copy = copies[node] = edits.add(context, name, op, inputs, controls, device, node.extras)
        copy.role = workspace.role_of(op)
        values.update(zip(node.outputs, copy.outputs, strict=True))
    return copies, [values[result.inputs[0]] for result in callee.results]


def _return_to_readers(
    context: Context, call: Node, results: list[Value], done: list[Node]
) -> None:
    """Turn the call into a NoOp on which its control successors and all its results depend."""
    ops, after = context.workspace.ops, [call] if done else []
    for old, new in zip(call.outputs, results, strict=True):
        if old.users:
            name, op = f"{call.name}/result_{old.index}", ops.get("Identity", {"T": old.dtype})
            result = edits.add(context, name, op, [new], after, call.device)
            context.graph.replace_uses(old, result.outputs[0])
    edits.replace_op(context, call, ops.get("NoOp", edits.inherited_attrs(call.op)), (), done)
    edits.remove_unused(context, [call])
