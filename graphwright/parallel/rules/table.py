"""From an op to the ways in which it can run on split or partial operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from graphwright.analysis.inference import INFERENCE_ERRORS
from graphwright.ir import Node, Shape, ShapeError, Value, shapes
from graphwright.parallel.forms import SUM, WHOLE, Form, Sizes, Split, Way

Rule: TypeAlias = Callable[[Node], Iterable[Way]]
Labels: TypeAlias = Sequence[Hashable]
"""A name for each axis. None or "." marks one that must stay whole, as do any left off the end."""

RULES: dict[str, Rule] = {}
ELEMENTWISE = ""
"""The key in RULES for element-wise ops that have no rule of their own."""


class NotKnownError(Exception):
    """A rule needs a rank or a constant that the graph does not reveal."""


class ShapeOf(NamedTuple):
    """For an operand that holds the shape of a tensor with these axes."""

    labels: Labels


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names:
            assert name not in RULES, f"{name} has two sharding rules"
            RULES[name] = function
        return function

    return register


def rule_of(node: Node) -> Rule | None:
    op = node.op
    return RULES.get(op.name) or (RULES[ELEMENTWISE] if op.elementwise else None)


def ways_of(node: Node) -> list[Way]:
    """Running whole is always possible, and is not listed."""
    found = rule_of(node)
    try:
        return list(found(node)) if found and _takes_its_operands(node) else []
    except (NotKnownError, ShapeError):
        return []


def _takes_its_operands(node: Node) -> bool:
    """A rule may assume the ranks and axes without which the op would fail."""
    try:
        node.op.infer(*(value.type for value in node.inputs))
    except INFERENCE_ERRORS:
        return False
    return True


def shape(value: Value) -> Shape:
    """Of a handle, the shape of its variable."""
    known = (value.type.held or value.type).shape
    if known is None:
        raise NotKnownError
    return known


def axes(value: Value) -> list[Hashable]:
    """Each axis under its own number."""
    return list(range(len(shape(value))))


def ints(value: Value) -> tuple[int, ...]:
    if (known := value.type.ints) is None:
        raise NotKnownError
    return known


def axis_in(value: Value, rank: int) -> int:
    if len(listed := ints(value)) != 1:
        raise ShapeError("an axis is one integer")
    return shapes.normalize_axis(listed[0], rank)


def but(labels: Labels, *whole: Hashable) -> list[Hashable]:
    return [None if label in whole else label for label in labels]


def along(
    node: Node, operands: Sequence[Labels | ShapeOf], results: Sequence[Labels]
) -> Iterator[Way]:
    """A way for each label, as in an einsum: a result that lacks the label is a partial sum.

    An operand that lacks it is whole, as is one that broadcasts along it.
    """
    padded = [*operands, *[()] * (len(node.inputs) - len(operands))]
    listed = (each.labels if isinstance(each, ShapeOf) else each for each in (*operands, *results))
    for label in dict.fromkeys(label for labels in listed for label in labels):
        if label not in (None, "."):
            takes = [_taken(*pair, label) for pair in zip(node.inputs, padded, strict=True)]
            yield Way(takes, [Split(r.index(label)) if label in r else SUM for r in results])


def _taken(value: Value, labels: Labels | ShapeOf, label: Hashable) -> Form:
    if isinstance(labels, ShapeOf):
        return Sizes(labels.labels.index(label)) if label in labels.labels else WHOLE
    if label not in labels:
        return WHOLE
    axis, known = labels.index(label), (value.type.held or value.type).shape
    return WHOLE if known and known[axis : axis + 1] == (1,) else Split(axis)


def linear(node: Node, count: int = 1) -> Way:
    """The op is linear in its first operands, so partial sums may pass through it."""
    return Way([SUM] * count + [WHOLE] * (len(node.inputs) - count), [SUM] * len(node.outputs))
