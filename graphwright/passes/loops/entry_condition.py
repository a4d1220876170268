"""Evaluates a loop's condition on entry, which tells whether its body runs at least once.

Inference follows integers but not comparisons, so those are evaluated here.
"""

from __future__ import annotations

from collections.abc import Callable

from graphwright.ir import Node, Role, Tensor, TensorType, Unsupported, Value, dtypes
from graphwright.ir.tensor import Array
from graphwright.ops.control_flow import Merge, While
from graphwright.passes.loops.deadness import forward_inputs
from graphwright.rewrite import EXACT, Context, declare

SKIP_LOOP = declare("skip_loop", EXACT, "Removes a loop whose condition is false on entry.")
_MAX_DEPTH = 6


def of_while(context: Context, loop: Node) -> bool | None:
    """Evaluate a While's condition on its initial values; None if the result is unknown."""
    assert isinstance(loop.op, While)
    workspace = context.workspace
    cond = workspace.module.functions.get(loop.op.cond.name)
    if cond is None or cond.body is None:
        return None
    if (len(cond.arguments), len(cond.results)) != (len(loop.inputs), 1):
        return None
    declared = {arg: [value.type] for arg, value in zip(cond.arguments, loop.inputs, strict=True)}
    types = workspace.inference.suppose(cond.body, declared)
    return _truth(cond.results[0].inputs[0], types.__getitem__)


def of_frame(loop_cond: Node) -> bool | None:
    """Evaluate a Switch/Merge loop's LoopCond in its first iteration; None if unknown."""
    return _truth(loop_cond.inputs[0], _type_on_entry)


def _type_on_entry(value: Value) -> TensorType:
    node = value.node
    if isinstance(node.op, Merge) and not value.index and not node.role:
        first, *others = forward_inputs(node) or [value]
        return value.type if others else first.type
    return value.type


def _truth(test: Value, type_of: Callable[[Value], TensorType]) -> bool | None:
    answer = _evaluate(test, type_of, _MAX_DEPTH)
    return None if answer is None else bool(answer)


def _evaluate(value: Value, type_of: Callable[[Value], TensorType], depth: int) -> Array | None:
    known, node = type_of(value), value.node
    if known.shape == () and known.ints is not None:
        return Tensor.of(known.ints[0], known.dtype).array
    op = node.op
    is_followed = op.name == "Identity" or (op.elementwise and value.dtype is dtypes.BOOL)
    if not is_followed or op.effect or node.role & Role.FED or not depth:
        return None
    operands = [_evaluate(operand, type_of, depth - 1) for operand in node.inputs]
    if op.name == "Identity":
        return operands[0]
    if any(operand is None for operand in operands):
        return None
    try:
        result = op.compute(*operands)
    except Unsupported:
        return None
    return None if isinstance(result, list) else result
