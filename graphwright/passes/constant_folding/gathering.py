"""Brings constants together, so that they fold."""

from __future__ import annotations

import itertools

from graphwright.ir import Role, Tensor, Value
from graphwright.ops.control_flow import Enter
from graphwright.rewrite import (
    EXACT,
    ROUNDING,
    UNSAFE,
    Builder,
    Context,
    Replacement,
    algebra,
    constant,
    edits,
    is_open,
    rule,
)

_SMALL = 1024
"""Constants up to this many elements can be combined or copied without a thought for size."""


def _are_small(*tensors: Tensor) -> bool:
    return all(tensor.size <= _SMALL for tensor in tensors) and (
        len({tensor.shape for tensor in tensors if tensor.size > 1}) <= 1
    )


@algebra("(Add | AddV2)(once((Add | AddV2)(x, const(c))), const(d))", EXACT, floats=UNSAFE)
def gather_addends(b: Builder, x: Value, c: Tensor, d: Tensor) -> Replacement:
    op = b.root.op
    return b.like(op, x, b.like(op, b.const(c), b.const(d))) if _are_small(c, d) else None


@algebra("Mul(once(Mul(x, const(c))), const(d))", EXACT, floats=UNSAFE)
def gather_factors(b: Builder, x: Value, c: Tensor, d: Tensor) -> Replacement:
    return b.Mul(x, b.Mul(b.const(c), b.const(d))) if _are_small(c, d) else None


@algebra("AddN(*terms)", EXACT, floats=ROUNDING)
def gather_summands(b: Builder, terms: list[Value]) -> Replacement:
    """AddN promises no order."""
    known = [term for term in terms if (tensor := constant(term)) and _are_small(tensor)]
    if not 1 < len(known) < len(terms):
        return None
    return b.AddN([*(term for term in terms if term not in known), b.AddN(known)])


@rule("ConcatV2(*parts, const(axis))", EXACT)
def flatten_concat(b: Builder, parts: list[Value], axis: Tensor) -> Replacement:
    flat: list[Value] = []
    for part in parts:
        inner = part.node
        nested = inner.op.name == "ConcatV2" and part.has_one_use and is_open(inner, b.root)
        # A concatenation of constants alone is on its way to being folded.
        if nested and constant(inner.inputs[-1]) == axis and not all(map(constant, inner.inputs)):
            flat += inner.inputs[:-1]
        else:
            flat.append(part)
    return b.ConcatV2(flat, b.root.inputs[-1]) if len(flat) > len(parts) else None


@rule("ConcatV2(*parts, const(axis))", EXACT)
def join_adjacent_constants(b: Builder, parts: list[Value], axis: Tensor) -> Replacement:
    def is_small(part: Value) -> bool:
        tensor = constant(part)
        return tensor is not None and tensor.size <= _SMALL

    runs = [(small, list(run)) for small, run in itertools.groupby(parts, is_small)]
    if len(runs) == 1 or not any(small and len(run) > 1 for small, run in runs):
        return None
    joined: list[Value] = []
    for small, run in runs:
        joined += [b.ConcatV2(run, b.root.inputs[-1])] if small and len(run) > 1 else run
    return b.ConcatV2(joined, b.root.inputs[-1])


def move_constants_into_loops(context: Context) -> None:
    """Readers of a small constant through an Enter get a copy inside the frame, which can fold."""
    graph = context.graph
    for node in [node for node in graph.nodes.values() if isinstance(node.op, Enter)]:
        if not node.op.attr("is_constant") or node.role & (Role.PINNED | Role.FED):
            continue
        tensor, (entered,) = constant(node.inputs[0]), node.outputs
        if tensor is None or tensor.size > _SMALL or not entered.users:
            continue
        if not any(reader.op.effect for reader in entered.users):
            op = context.workspace.ops.constant(tensor)
            copy = edits.add(context, f"{node.name}/Const", op, (), [node], node.device)
            graph.replace_uses(entered, copy.outputs[0])
            context.fired["move_constant_into_loop"] += 1
