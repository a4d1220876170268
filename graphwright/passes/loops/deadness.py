"""Propagates deadness from the outputs of a Switch that are not taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from graphwright.ir import Node, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Merge


class DeadRegion:
    """The nodes and values that are dead if some values are. A Merge needs one live operand."""

    def __init__(self, start: Iterable[Value]) -> None:
        self.values = dict.fromkeys(start)
        self.nodes: dict[Node, None] = {}
        self._live_operands: Counter[Node] = Counter()
        pending = [node for value in self.values for node in self._killed_by(value)]
        for node in pending:
            if node in self.nodes:
                continue
            self.nodes[node] = None
            pending += (
                successor
                for successor in node.control_successors
                if not isinstance(successor.op, Merge)
            )
            for value in node.outputs:
                if value not in self.values:
                    self.values[value] = None
                    pending += self._killed_by(value)

    def _killed_by(self, value: Value) -> list[Node]:
        killed, live = [], self._live_operands
        for user, count in value.users.items():
            if isinstance(user.op, Merge):
                if user not in live:
                    live[user] = len(forward_inputs(user))
                live[user] -= 0 if is_back_edge(value.node, user) else count
            if not live[user]:
                killed.append(user)
        return killed

    @property
    def merges(self) -> list[Node]:
        """The live Merge nodes that have a dead operand."""
        return [merge for merge in self._live_operands if merge not in self.nodes]

    @property
    def is_observed(self) -> bool:
        """Whether a node must stay although it is dead: it has a role, or runs even then."""
        return any(node.role or node.op.runs_when_dead for node in self.nodes)


def forward_inputs(merge: Node) -> list[Value]:
    """List a Merge's operands, without a loop's back edges."""
    return [value for value in merge.inputs if not is_back_edge(value.node, merge)]
