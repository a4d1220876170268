"""When each tensor is in memory, if a graph's nodes run one at a time in a given order."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from graphwright.ir import Effect, Node, Value
from graphwright.ops.sources import SWAP_OUT


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory behind a value and its views, such as reshapes. Positions are inclusive."""

    value: Value
    size: int
    first: int
    last: int


class Liveness:
    """The lifetime of each buffer, and the memory in use at each position of an order.

    Constants, variables and a function's arguments have no buffer: they outlive the run.
    `results` stay to the end. `scratch` is what a node needs while it runs, results included.
    """

    def __init__(
        self,
        order: list[Node],
        sizes: Mapping[Value, int],
        results: Iterable[Node],
        scratch: Mapping[Node, int],
    ) -> None:
        self.order = order
        self.buffers: dict[Value, Buffer] = {}
        for position, node in enumerate(order):
            self._run(node, position, sizes)
        for node in results:
            for value in node.outputs or node.inputs:
                if buffer := self.buffers.get(value):
                    buffer.last = len(order)
        self.profile = self._profile(scratch)
        """The bytes in use while each node runs."""
        self.peak = max(self.profile, default=0)

    def _run(self, node: Node, position: int, sizes: Mapping[Value, int]) -> None:
        buffers, op = self.buffers, node.op
        for value in node.inputs:
            if (buffer := buffers.get(value)) and buffer.last < position:
                buffer.last = position
        if op.is_view and node.inputs:
            for value in node.outputs:
                if buffer := buffers.get(_viewed(value)):
                    buffers[value] = buffer
        elif not op.is_resident and op.name != SWAP_OUT:
            # The caller holds on to what it feeds.
            last = len(self.order) if op.effect is Effect.SOURCE else position
            for value in node.outputs:
                is_reference = op.output_dtypes and op.output_dtypes[value.index].is_ref
                if not is_reference and (value.users or not op.functions):
                    buffers[value] = Buffer(value, sizes[value], position, last)

    def _profile(self, scratch: Mapping[Node, int]) -> list[int]:
        changes = [0] * (len(self.order) + 2)
        for buffer in self.distinct():
            changes[buffer.first] += buffer.size
            changes[buffer.last + 1] -= buffer.size
        profile = list(itertools.accumulate(changes[:-2]))
        for position, node in enumerate(self.order):
            if node in scratch:
                profile[position] += max(0, scratch[node] - self.allocated_by(node))
            elif node.op.may_overwrite_operand:
                size = self.allocated_by(node)
                spent = (self.buffers.get(value) for value in node.inputs)
                if any(b and b.last == position and b.size == size for b in spent):
                    profile[position] -= size
        return profile

    def distinct(self) -> list[Buffer]:
        """List each buffer once, oldest first."""
        return [buffer for value, buffer in self.buffers.items() if buffer.value is value]

    def allocated_by(self, node: Node) -> int:
        """Count the bytes of the buffers that a node creates."""
        return sum(b.size for v in node.outputs if (b := self.buffers.get(v)) and b.value is v)


def _viewed(value: Value) -> Value:
    """Find the operand whose buffer this result of a view shares."""
    node = value.node
    return node.inputs[next(iter(node.op.forwarded_operands(value.index)), 0)]
