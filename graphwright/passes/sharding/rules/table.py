"""The table of sharding rules, and the helpers that they are written with."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from graphwright.analysis.inference import INFERENCE_ERRORS
from graphwright.ir import Node, Shape, ShapeError, Value, shapes
from graphwright.passes.sharding import shardings
from graphwright.passes.sharding.shardings import (
    PARTIAL_SUM,
    REPLICATED,
    Sharded,
    ShardShape,
    Strategy,
)

ShardingRule: TypeAlias = Callable[[Node], Iterable[Strategy]]
Labels: TypeAlias = Sequence[Hashable]
"""A name for each axis. None or "." marks one that is not sharded, as do any left off the end."""

RULES: dict[str, ShardingRule] = {}
ELEMENTWISE = ""
"""The key in RULES for element-wise ops that have no rule of their own."""


class NotKnownError(Exception):
    """A rule needs a rank or a constant that the graph does not reveal."""


class ShapeOf(NamedTuple):
    """Labels an operand that holds the shape of a tensor with these axes."""

    labels: Labels


def rule(*names: str) -> Callable[[ShardingRule], ShardingRule]:
    """Register a function that lists the strategies of these ops."""

    def register(function: ShardingRule) -> ShardingRule:
        for name in names:
            assert name not in RULES, f"{name} has two sharding rules"
            RULES[name] = function
        return function

    return register


def rule_of(node: Node) -> ShardingRule | None:
    """Find the sharding rule of a node's op."""
    op = node.op
    return RULES.get(op.name) or (RULES[ELEMENTWISE] if op.elementwise else None)


def strategies_of(node: Node) -> list[Strategy]:
    """List a node's strategies. Running replicated is always possible, and is not listed."""
    found, strategies = rule_of(node), list[Strategy]()
    with contextlib.suppress(NotKnownError, ShapeError):
        strategies += found(node) if found and _takes_its_operands(node) else ()
    return strategies


def _takes_its_operands(node: Node) -> bool:
    """Whether inference accepts the operands, so that a rule may assume their ranks and axes."""
    try:
        node.op.infer(*(value.type for value in node.inputs))
    except INFERENCE_ERRORS:
        return False
    return True


def shape(value: Value) -> Shape:
    """Give the shape of a value, or of a handle's variable. Its rank must be known."""
    known = (value.type.held or value.type).shape
    if known is None:
        raise NotKnownError
    return known


def axes(value: Value) -> list[Hashable]:
    """Label each axis of a value with its own number."""
    return list(range(len(shape(value))))


def ints(value: Value) -> tuple[int, ...]:
    """Give a value's integers, which must be known."""
    if (known := value.type.ints) is None:
        raise NotKnownError
    return known


def axis_in(value: Value, rank: int) -> int:
    """Read an operand that holds one axis."""
    if len(listed := ints(value)) != 1:
        raise ShapeError("an axis is one integer")
    return shapes.normalize_axis(listed[0], rank)


def without(labels: Labels, *whole: Hashable) -> list[Hashable]:
    """Blank out these labels, so that their axes are not sharded."""
    return [None if label in whole else label for label in labels]


def along(
    node: Node, operands: Sequence[Labels | ShapeOf], results: Sequence[Labels]
) -> Iterator[Strategy]:
    """Yield a strategy that shards each label, as in an einsum.

    A result that lacks the label is a partial sum. An operand that lacks it, or that broadcasts
    along it, is replicated.
    """
    padded = [*operands, *[()] * (len(node.inputs) - len(operands))]
    listed = (each.labels if isinstance(each, ShapeOf) else each for each in (*operands, *results))
    for label in dict.fromkeys(label for labels in listed for label in labels):
        if label not in (None, "."):
            takes = [_taken(*pair, label) for pair in zip(node.inputs, padded, strict=True)]
            gives = [Sharded(r.index(label)) if label in r else PARTIAL_SUM for r in results]
            yield Strategy(takes, gives)


def _taken(value: Value, labels: Labels | ShapeOf, label: Hashable) -> shardings.Sharding:
    if isinstance(labels, ShapeOf):
        return ShardShape(labels.labels.index(label)) if label in labels.labels else REPLICATED
    if label not in labels:
        return REPLICATED
    axis, known = labels.index(label), (value.type.held or value.type).shape
    return REPLICATED if known and known[axis : axis + 1] == (1,) else Sharded(axis)


def linear(node: Node, count: int = 1) -> Strategy:
    """Make the strategy by which partial sums pass through an op that is linear in its operands."""
    takes = [PARTIAL_SUM] * count + [REPLICATED] * (len(node.inputs) - count)
    return Strategy(takes, [PARTIAL_SUM] * len(node.outputs))
