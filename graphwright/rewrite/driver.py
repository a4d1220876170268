"""Applies rules until none fires. The driver, never a rule, looks after names, feeds, devices,
control edges and sensitive values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphwright.ir import Effect, Guard, Node, Op, Role, Tensor, Value
from graphwright.rewrite import edits
from graphwright.rewrite.builder import Builder, IndexOverflowError, inherited_attrs
from graphwright.rewrite.context import Context
from graphwright.rewrite.rules import ROUNDING, Replacement, Rule, RuleSet, element_kind
from graphwright.rewrite.worklist import worklist

_REWRITES_PER_NODE = 20
_UNTOUCHABLE = Role.PINNED | Role.FED


class RulesLoopError(Exception):
    """Rules undo each other."""


def apply_rules(context: Context, rules: RuleSet) -> None:
    allowed = context.numerics
    context.workspace.observer.rules_applied(context, rules)
    viable: dict[tuple[Op, tuple[str, ...]], list[tuple[Rule, bool]]] = {}
    by_op: dict[Op, list[Rule]] = {}
    budget = _REWRITES_PER_NODE * (len(context.graph.nodes) + 50)
    for node in worklist(context, (rules, allowed), rules.op_names):
        op, operands = node.op, node.inputs
        if not operands or node.role & _UNTOUCHABLE:
            continue
        served = by_op.get(op)
        if served is None:
            is_open = op.effect is Effect.NONE and not op.functions
            served = rules.serving(op, allowed) if is_open else []
            served = by_op[op] = [rule for rule in served if context.allows(rule.name)]
        if not served:
            continue
        producers = tuple([value.node.op.name for value in operands[:4]])
        attempts = viable.get((op, producers))
        if attempts is None:
            attempts = viable[op, producers] = _attempts(served, op, producers)
        for rule, swapped in attempts:
            captures = rule.pattern.match(node, operands[::-1] if swapped else operands)
            if captures is None:
                continue
            if rule.numerics_for(element_kind(op)) is ROUNDING and not context.may_round(node):
                continue
            builder = Builder(context, node)
            try:
                replacement = rule.function(builder, **captures)
            except IndexOverflowError:
                replacement = None
            if _commit(builder, replacement):
                context.record(rule.name, node)
                if (budget := budget - 1) < 0:
                    busiest = ", ".join(name for name, _ in context.fired.most_common(3))
                    raise RulesLoopError(f"these rules do not come to rest: {busiest}")
                break


def _attempts(rules: list[Rule], op: Op, producers: Sequence[str]) -> list[tuple[Rule, bool]]:
    return [
        (rule, swapped)
        for rule in rules
        for swapped in ((False, True) if op.commutative and rule.pattern.operands else (False,))
        if rule.pattern.admits(producers[::-1] if swapped else producers)
    ]


def _commit(builder: Builder, replacement: Replacement) -> bool:
    context, root, created = builder.context, builder.root, builder.created
    if isinstance(replacement, Tensor):
        controls = edits.lost_dependencies(context, root, ())
        edits.become(context, root, _constant_like(context, root, replacement), (), controls)
        return True
    if replacement is None and not created:
        return False
    listed = [replacement] if isinstance(replacement, Value) else replacement or ()
    values = [builder.const(item) if isinstance(item, Tensor) else item for item in listed]
    fresh = set(created)
    read = (*values, *(value for node in created for value in node.inputs))
    kept = dict.fromkeys(value for value in read if value.node not in fresh)
    # Reading a buffer that gets overwritten at another time, or without a copy, can be seen.
    if not values or any(value.node.guards & Guard.MUTABLE for value in kept):
        for node in reversed(created):
            context.graph.remove(node)
        del context.graph.log[builder.log_start :]
        return False

    # Each output waited for all operands, but its replacement may read only some of them.
    controls = edits.lost_dependencies(context, root, kept if len(values) == 1 else ())
    _hold_back(context, root, created, controls, kept)
    last = values[0].node
    if last in fresh and last.outputs == values and not last.has_readers:
        edits.become(context, root, last.op, last.inputs, list(last.controls) or controls)
        context.graph.remove(last)
    else:
        _forward(context, root, values, controls)
    edits.sweep(context, created)
    return True


def _constant_like(context: Context, root: Node, tensor: Tensor) -> Op:
    ops = context.workspace.ops
    if private := inherited_attrs(root.op):
        return ops.get("Const", {**private, "dtype": tensor.dtype, "value": tensor})
    return ops.constant(tensor)


def _hold_back(
    context: Context, root: Node, created: list[Node], controls: list[Node], kept: Iterable[Value]
) -> None:
    """New nodes run no earlier than the root did, and in its loop frame."""
    for node in created:
        if node.inputs:
            waits = controls
        elif root.guards & Guard.FRAME:
            waits = controls or [edits.anchor(context, value) for value in list(kept)[:1]]
        else:
            continue
        if waits:
            context.graph.add_controls(node, waits)
        node.guards |= root.guards & Guard.INHERITED


def _forward(context: Context, root: Node, values: list[Value], controls: list[Node]) -> None:
    """Have the root's readers read `values`, or else leave an Identity under the root's name."""
    if edits.bypass(context, root, values, controls):
        return
    dtypes = tuple(value.dtype for value in root.outputs[: len(values)])
    op = context.workspace.ops.identity(dtypes, inherited_attrs(root.op))
    edits.become(context, root, op, values, controls)
