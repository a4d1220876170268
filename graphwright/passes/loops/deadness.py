"""How deadness spreads from the side of a Switch that is not taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from graphwright.ir import Node, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Merge

_RUN_WHEN_DEAD = frozenset(("ControlTrigger", "_Send", "_HostSend"))


class DeadRegion:
    """All that is dead if some values are. A Merge lives while any of its operands does."""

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
                after for after in node.control_successors if not isinstance(after.op, Merge)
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
                    live[user] = len(entries(user))
                live[user] -= 0 if is_back_edge(value.node, user) else count
            if not live[user]:
                killed.append(user)
        return killed

    @property
    def merges(self) -> list[Node]:
        """The Merge nodes that lose an operand and live on."""
        return [merge for merge in self._live_operands if merge not in self.nodes]

    @property
    def is_observed(self) -> bool:
        """Whether something outside the graph's own data flow could miss one of the nodes."""
        return any(node.role or node.op.written_name in _RUN_WHEN_DEAD for node in self.nodes)


def entries(merge: Node) -> list[Value]:
    """A Merge's operands, without a loop's back edges."""
    return [value for value in merge.inputs if not is_back_edge(value.node, merge)]
