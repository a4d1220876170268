"""Applies pattern rules until none fires. The driver, never a rule, looks after names, feeds,
devices, control edges and sensitive values."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from graphwright.ir import Effect, Node, Op, Role, Taint, Tensor, Value
from graphwright.rewrite import edits
from graphwright.rewrite.builder import Builder, IndexOverflowError, SensitiveError
from graphwright.rewrite.context import Context
from graphwright.rewrite.matchers import Captures
from graphwright.rewrite.rules import ROUNDING, PatternRule, Replacement, RuleSet
from graphwright.rewrite.worklist import worklist

_REWRITES_PER_NODE = 20
_PRODUCER_NAME = operator.attrgetter("node.op.name")
_Candidate: TypeAlias = tuple[PatternRule, bool]
"""A rule to try, and whether it rounds."""


class RulesLoopError(Exception):
    """Rules undo each other."""


def apply_rules(context: Context, rules: RuleSet, *, readers_first: bool = False) -> None:
    """Rewrite the graph to a fixed point. With `readers_first`, the largest pattern wins."""
    for observer in context.workspace.observers:
        observer.rules_applied(context, rules)
    key = rules, context.numerics
    candidates: dict[tuple[Any, ...], list[_Candidate]] = context.cache.setdefault(key, {})
    budget = _REWRITES_PER_NODE * (len(context.graph.nodes) + 50)
    for node in worklist(context, key, rules.op_names, readers_first):
        operands = node.inputs
        if not operands or node.role & Role.OPAQUE:
            continue
        shape: tuple[Any, ...] = node.op, *map(_PRODUCER_NAME, operands[:4])
        found = candidates.get(shape)
        if found is None:
            found = candidates[shape] = _candidates(context, rules, node.op, shape[1:])
        for rule, rounds in found:
            matches = rule.pattern.matches(node)
            if matches and _try(context, rule, rounds, node, matches):
                context.record(rule, node)
                if (budget := budget - 1) < 0:
                    busiest = ", ".join(name for name, _ in context.fired.most_common(3))
                    raise RulesLoopError(f"these rules do not come to rest: {busiest}")
                break


def _candidates(
    context: Context, rules: RuleSet, op: Op, producers: tuple[str, ...]
) -> list[_Candidate]:
    if op.effect is not Effect.NONE or op.functions or not op.output_dtypes:
        return []
    allowed = context.numerics
    return [
        (rule, numerics is ROUNDING)
        for rule in rules.admitting(op.name, op.commutative, producers)
        if (numerics := rule.numerics_for(op)) <= allowed
        and rule.where(op)
        and context.is_enabled(rule)
    ]


def _try(
    context: Context, rule: PatternRule, rounds: bool, root: Node, matches: list[Captures]
) -> bool:
    for captures in matches:
        builder = Builder(context, root, rounds)
        try:
            replacement = rule.function(builder, **captures)
            if replacement is None and not builder.created:
                continue
            builder.check_rounding()
        except (IndexOverflowError, SensitiveError):
            replacement = None
        if commit(builder, replacement):
            return True
    return False


def commit(builder: Builder, replacement: Replacement) -> bool:
    """Replace the builder's root, or else take back what it has built. Returns which."""
    context, root, created = builder.context, builder.root, builder.created
    if isinstance(replacement, Tensor):
        controls = edits.lost_dependencies(context, root, ())
        edits.replace_op(context, root, _constant_like(context, root, replacement), (), controls)
        return True
    listed = [replacement] if isinstance(replacement, Value) else replacement or ()
    values = [builder.const(item) if isinstance(item, Tensor) else item for item in listed]
    fresh = set(created)
    read = (*values, *(value for node in created for value in node.inputs))
    kept = dict.fromkeys(value for value in read if value.node not in fresh)
    # Reading a buffer that gets overwritten at another time, or without a copy, can be seen.
    if not values or any(value.node.taints & Taint.MUTABLE for value in kept):
        context.graph.retract(created, builder.log_start)
        return False

    last = values[0].node
    is_one_node = last in fresh and last.outputs == values
    # Each output depended on all operands, but its replacement may read only some of them.
    controls = edits.lost_dependencies(context, root, kept if is_one_node or not values[1:] else ())
    _constrain(context, root, created, controls, kept)
    if is_one_node and not last.has_readers:
        edits.replace_op(context, root, last.op, last.inputs, list(last.controls) or controls)
        context.graph.remove(last)
    elif not edits.bypass(context, root, values, controls):
        edits.replace_with_identity(context, root, values, controls)
    edits.remove_unused(context, created)
    return True


def _constant_like(context: Context, root: Node, tensor: Tensor) -> Op:
    ops = context.workspace.ops
    if private := edits.inherited_attrs(root.op):
        return ops.get("Const", {**private, "dtype": tensor.dtype, "value": tensor})
    return ops.constant(tensor)


def _constrain(
    context: Context, root: Node, created: list[Node], controls: list[Node], kept: Iterable[Value]
) -> None:
    """Have the new nodes run no earlier than the root did, and in its loop frame."""
    for node in created:
        if node.inputs:
            needed = controls
        elif root.taints & Taint.FRAME:
            needed = controls or [edits.anchor(context, value) for value in list(kept)[:1]]
        else:
            continue
        if needed:
            context.graph.add_controls(node, needed)
        node.taints |= root.taints & Taint.INHERITED
