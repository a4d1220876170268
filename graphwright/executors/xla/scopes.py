"""The values of a graph that is being traced, and the conditions under which they are alive."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from graphwright.executors.xla import staging
from graphwright.executors.xla.arrays import is_static
from graphwright.executors.xla.schedule import TraceSchedule
from graphwright.executors.xla.values import Operand
from graphwright.ir import Graph, Node, Value

Condition: TypeAlias = Mapping[tuple[int, int], Operand]
"""Traced predicates that all hold where a value is alive. The key is the id of a Switch's selector
and one of its outputs. A value that is dead for certain has None for a condition."""


@dataclass(frozen=True)
class Predicated:
    """A result of Switch or Merge, with the condition under which it is alive."""

    value: Operand
    condition: Condition | None


@dataclass
class Scope:
    """The values of one graph that is being traced."""

    graph: Graph | None
    values: dict[Value, Operand]
    outer: Condition
    conditions: dict[Value | Node, Condition | None] = field(default_factory=dict)
    """Only those that differ from `outer`."""

    def condition_of(self, sources: Iterable[Value | Node]) -> Condition | None:
        """Combine the conditions of these values and nodes."""
        condition = dict(self.outer)
        for source in sources if self.conditions else ():
            if (own := self.conditions.get(source, self.outer)) is None:
                return None
            condition.update(own)
        return condition

    def record(self, item: Value | Node, condition: Condition | None) -> None:
        """Note the condition of a value or a node."""
        if condition is None or condition.keys() != self.outer.keys():
            self.conditions[item] = condition


def origins(
    node: Node, needed: list[Operand], values: Mapping[Value, Operand], schedule: TraceSchedule
) -> list[Operand]:
    """Find the parameters and weights that `needed`, or else all operands, derive from."""
    ids, parameters = set(map(id, needed)), set(schedule.parameters)
    pending = [value for value in node.inputs if id(values.get(value)) in ids] or list(node.inputs)
    seen, found = set[Value](), list[Operand]()
    for value in pending:
        x = values.get(value)
        if value not in seen and not is_static(x) and x is not None:
            seen.add(value)
            if value in parameters or not value.node.inputs:
                found += staging.leaves(x)
            else:
                pending += value.node.inputs
    return found
