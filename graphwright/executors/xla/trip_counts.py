"""Finds how often a While runs, by running its counters alone on values that are known."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from graphwright.analysis.traversal import closure
from graphwright.executors.xla.schedule import Schedules, TraceSchedule
from graphwright.executors.xla.values import Operand, is_static
from graphwright.ir import Array, Effect, Unsupported, Value
from graphwright.ops.control_flow import While

_MAX_ITERATIONS = 20_000


class TripCount(NamedTuple):
    """How often a loop runs."""

    iterations: int
    final: dict[int, Array]
    """The counters after the loop, by position."""


class _Slice:
    """The backward slice of some results of a function."""

    def __init__(self, schedule: TraceSchedule, wanted: Iterable[int]) -> None:
        self._schedule, self._wanted = schedule, list(wanted)
        results = (schedule.results[position] for position in self._wanted)
        values = set(closure(results, lambda value: value.node.inputs))
        self.arguments = {i for i, value in enumerate(schedule.parameters) if value in values}
        needed = {value.node for value in values.difference(schedule.parameters)}
        self._nodes = [node for node in schedule.order if node in needed]

    def run(self, arguments: Mapping[int, Array]) -> dict[int, Array]:
        values: dict[Value, Array] = {self._schedule.parameters[i]: x for i, x in arguments.items()}
        for node in self._nodes:
            op, operands = node.op, (values[value] for value in node.inputs)
            results = [op.attr("value").array] if op.name == "Const" else op.outputs_for(*operands)
            values.update(zip(node.outputs, results, strict=True))
        return {position: values[self._schedule.results[position]] for position in self._wanted}


def count(schedules: Schedules, op: While, operands: Sequence[Operand]) -> TripCount | None:
    """Find a loop's trip count, unless it depends on traced values or is too large."""
    cond, body = schedules.of_call(op, op.cond), schedules.of_call(op, op.body)
    if any(node.op.effect is Effect.WRITES for node in cond.order):
        return None
    test = _Slice(cond, [0])
    counters = set(test.arguments)
    while not (advance := _Slice(body, counters)).arguments <= counters:
        counters |= advance.arguments
    values = {position: operands[position] for position in counters}
    if not all(map(is_static, values.values())):
        return None
    try:
        for iterations in range(_MAX_ITERATIONS):
            if not test.run(values)[0].item():
                return TripCount(iterations, values)
            values = advance.run(values)
    except (Unsupported, ValueError, IndexError, ArithmeticError):
        pass
    return None
