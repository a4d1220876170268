"""A mutable use-def graph. Every edit goes through `Graph`, which logs what it affects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from graphwright.ir.dtypes import DType
from graphwright.ir.op import Op
from graphwright.ir.shapes import UNKNOWN_TYPE, TensorType

_WIDE = 32


class Role:
    """Bits of `Node.role`: what the world outside the graph expects of a node."""

    KEPT = 1
    """Its name and outputs stay, although its op may change."""
    PINNED = 2
    """It is not rewritten, merged or bypassed."""
    FED = 4
    """Its outputs may be replaced at run time, so nothing is known of them."""


class Guard:
    """Bits of `Node.guards`: why waiting for a node can matter apart from its value."""

    ORDER = 1
    """It has an effect, or comes after one."""
    BRANCH = 2
    """It may be dead: it comes after a Switch."""
    FRAME = 4
    """It may be inside a loop frame."""
    MUTABLE = 8
    """Its outputs may share a buffer that some op overwrites. Not inherited through arithmetic."""
    FLOW = BRANCH | FRAME
    INHERITED = ORDER | FLOW


class Value:
    """One output of a node. `users` maps each reader to how many of its operands this is."""

    __slots__ = ("index", "node", "type", "users")

    def __init__(self, node: Node, index: int) -> None:
        self.node = node
        self.index = index
        self.users: dict[Node, int] = {}
        self.type: TensorType = UNKNOWN_TYPE

    def __repr__(self) -> str:
        return f"{self.node.name}:{self.index}"

    @property
    def dtype(self) -> DType:
        """The element type that readers see. For an unknown op, it is what a reader expects."""
        declared = self.node.op.output_dtypes
        return declared[self.index].base if declared else self.type.dtype

    @property
    def has_one_use(self) -> bool:
        """Whether one operand is all that can observe this value."""
        return len(self.users) == 1 and not self.node.role and sum(self.users.values()) == 1


class Node:
    __slots__ = (
        "alive",
        "controls",
        "device",
        "extras",
        "followers",
        "guards",
        "inputs",
        "name",
        "op",
        "outputs",
        "role",
        "stale",
    )

    def __init__(self, name: str, op: Op, device: str = "", extras: Any = None) -> None:
        self.name = name
        self.op = op
        self.device = device
        self.extras = extras
        """What the file said of this node besides its meaning; only graphwright.formats looks."""
        self.inputs: list[Value] = []
        self.controls: dict[Node, None] = {}
        self.followers: dict[Node, None] = {}
        """The nodes that have this one as a control input."""
        count = len(op.output_dtypes)
        self.outputs = [Value(self, 0)] if count == 1 else [Value(self, i) for i in range(count)]
        self.role = 0
        self.guards = 0
        self.stale = True
        """Whether the outputs' types might be improved by inferring them again."""
        self.alive = True

    def __repr__(self) -> str:
        return f"{self.name}={self.op.name}"

    @property
    def has_readers(self) -> bool:
        for value in self.outputs:  # noqa: SIM110 (hot)
            if value.users:
                return True
        return False

    def readers(self) -> list[Node]:
        return [user for value in self.outputs for user in value.users]

    def predecessors(self) -> list[Node]:
        return [*[value.node for value in self.inputs], *self.controls]


class CycleError(Exception):
    def __init__(self, nodes: list[Node]) -> None:
        names = [node.name for node in nodes]
        shown = names if len(names) <= 8 else [*names[:7], "..."]
        super().__init__(" -> ".join([*shown, names[0]]))


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.log: list[Node] = []
        """Nodes whose op, operands or readers changed, oldest first. Passes resume from it."""
        self._order: tuple[int, list[Node]] | None = None
        self._suffixes: dict[str, int] = {}
        self._positions: dict[Node, dict[Value, list[int]]] = {}

    def unique_name(self, wanted: str) -> str:
        name = wanted
        while name in self.nodes:
            self._suffixes[wanted] = suffix = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{suffix}"
        return name

    def add(
        self,
        name: str,
        op: Op,
        inputs: Sequence[Value] = (),
        controls: Iterable[Node] = (),
        device: str = "",
    ) -> Node:
        """Add a node; its name gets a suffix if it is taken."""
        node = Node(self.unique_name(name), op, device)
        self.nodes[node.name] = node
        self.set_inputs(node, inputs)
        if controls:
            self.set_controls(node, controls)
        return node

    def rename(self, node: Node, name: str) -> None:
        del self.nodes[node.name]
        assert name not in self.nodes
        node.name = name
        self.nodes[name] = node

    def set_op(self, node: Node, op: Op) -> None:
        """Compute the same outputs another way. Outputs that the new op lacks must be unread."""
        node.op = op
        node.extras = None
        node.stale = True
        count = len(op.output_dtypes)
        assert not any(value.users for value in node.outputs[count:])
        del node.outputs[count:]
        node.outputs += [Value(node, index) for index in range(len(node.outputs), count)]
        self.log.append(node)
        for value in node.outputs:
            self.log += value.users

    def set_inputs(self, node: Node, inputs: Sequence[Value]) -> None:
        log = self.log
        for value in node.inputs:
            if value.users.pop(node, None):
                log.append(value.node)
        node.inputs = list(inputs)
        self._positions.pop(node, None)
        for value in inputs:
            value.users[node] = value.users.get(node, 0) + 1
        node.stale = True
        log.append(node)

    def set_controls(self, node: Node, controls: Iterable[Node]) -> None:
        wanted = dict.fromkeys(controls)
        for control in node.controls:
            if control not in wanted:
                del control.followers[node]
                self.log.append(control)
        node.controls = wanted
        for control in wanted:
            control.followers[node] = None
        self.log.append(node)

    def add_controls(self, node: Node, controls: Iterable[Node]) -> None:
        for control in controls:
            node.controls[control] = control.followers[node] = None
        self.log.append(node)

    def swap_control(self, node: Node, old: Node, new: Iterable[Node]) -> None:
        del node.controls[old], old.followers[node]
        self.add_controls(node, new)

    def replace_uses(self, old: Value, new: Value) -> None:
        users = new.users
        retyped = old.type != new.type
        for user, count in old.users.items():
            if len(user.inputs) < _WIDE:
                user.inputs = [new if value is old else value for value in user.inputs]
            else:
                self._replace_among_many(user, old, new)
            users[user] = users.get(user, 0) + count
            if retyped:
                user.stale = True
        self.log += old.users
        old.users = {}

    def _replace_among_many(self, user: Node, old: Value, new: Value) -> None:
        """Without an index, rewriting each operand of a wide node would take quadratic time."""
        positions = self._positions.get(user)
        if positions is None:
            positions = self._positions[user] = {}
            for position, value in enumerate(user.inputs):
                positions.setdefault(value, []).append(position)
        moved = positions.pop(old)
        for position in moved:
            user.inputs[position] = new
        positions.setdefault(new, []).extend(moved)

    def remove(self, node: Node) -> None:
        """Delete a node. Whatever reads or follows it must be deleted or rewired as well."""
        log = self.log
        for value in node.inputs:
            if value.users.pop(node, None):
                log.append(value.node)
        for control in node.controls:
            control.followers.pop(node, None)
        log += node.controls
        log.append(node)
        node.alive = False
        del self.nodes[node.name]

    def ordered(self) -> list[Node]:
        """All nodes, each after its inputs; a loop's back edges into Merge nodes are exempt."""
        if self._order is None or self._order[0] != len(self.log):
            self._order = len(self.log), topological_order(self.nodes.values())
        return self._order[1]

    def dispose(self) -> None:
        """Cut the cycles between nodes, which frees them far faster than the collector would."""
        for node in {*self.nodes.values(), *self.log}:
            del node.inputs, node.outputs, node.controls, node.followers

    def sort(self) -> None:
        """Make `nodes` iterate in topological order, until the next edit."""
        self.nodes = {node.name: node for node in self.ordered()}


def is_back_edge(source: Node, target: Node) -> bool:
    is_merge = target.op.written_name in ("Merge", "RefMerge")
    return is_merge and source.op.written_name.endswith("NextIteration")


def topological_order(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, depth first."""
    done: dict[Node, None] = {}
    for root in nodes:
        # Most graphs are nearly in order already.
        for value in root.inputs:
            if value.node not in done:
                break
        else:
            if not root.controls:
                done[root] = None
                continue
        if root not in done:
            _sort_from(root, done)
    return list(done)


def _sort_from(root: Node, done: dict[Node, None]) -> None:
    path = {root: None}
    stack = [(root, iter(root.predecessors()))]
    while stack:
        node, pending = stack[-1]
        for source in pending:
            if source in done or is_back_edge(source, node):
                continue
            if source in path:
                trail = list(path)
                raise CycleError(trail[trail.index(source) :][::-1])
            path[source] = None
            stack.append((source, iter(source.predecessors())))
            break
        else:
            stack.pop()
            del path[node]
            done[node] = None
