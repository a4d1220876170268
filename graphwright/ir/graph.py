"""A mutable use-def graph. Every edit goes through `Graph`, which logs the nodes that it affects.

The fields that make up the graph's structure are `Final`, so mypy refuses an assignment to one
anywhere but in this module.
"""
# mypy: disable-error-code="misc"

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from graphwright.ir.attributes import ShapeAttr
from graphwright.ir.dtypes import DType
from graphwright.ir.op import Op
from graphwright.ir.shapes import UNKNOWN_TYPE, TensorType

_MANY_OPERANDS = 32
_PRODUCER = operator.attrgetter("node")


class Role:
    """Bits of `Node.role`: what the world outside the graph expects of a node."""

    KEPT = 1
    """Its name and outputs stay, although its op may change."""
    PINNED = 2
    """It is not rewritten, merged or bypassed."""
    FED = 4
    """Its outputs may be replaced at run time, so nothing is known of them."""
    OPAQUE = PINNED | FED
    """No rewrite may change such a node, or look through it."""


class Taint:
    """Bits of `Node.taints`: why a dependency on a node can matter apart from its value."""

    ORDER = 1
    """It has an effect, or depends on one."""
    BRANCH = 2
    """It may be dead, as it depends on a Switch."""
    FRAME = 4
    """It may be inside a loop frame."""
    MUTABLE = 8
    """Its outputs may alias a buffer that some op overwrites. Not inherited through arithmetic."""
    FLOW = BRANCH | FRAME
    INHERITED = ORDER | FLOW


class Extras(NamedTuple):
    """The parts of a NodeDef that do not affect what it computes, kept to be written back."""

    hint: tuple[ShapeAttr, ...] | None = None
    """`_output_shapes`. Files carry stale ones, so no rewrite believes it."""
    rest: bytes = b""
    """Debug information, full types and unknown fields."""
    ports: tuple[str, ...] = ()
    """For an unknown op in a function: how readers spell each output, such as "z:0"."""
    parameter: object = None
    """For a function's argument or result: its entry in the function's signature."""


class Value:
    """One output of a node. `users` maps each reader to how many of its operands this is."""

    __slots__ = ("index", "node", "type", "users")

    def __init__(self, node: Node, index: int) -> None:
        self.node: Final = node
        self.index: Final = index
        self.users: Final[dict[Node, int]] = {}
        self.type: TensorType = UNKNOWN_TYPE

    def __repr__(self) -> str:
        return f"{self.node.name}:{self.index}"

    @property
    def dtype(self) -> DType:
        """The element type that readers see. For an unknown op, it is what a reader expects."""
        declared = self.node.op.output_dtypes
        return declared[self.index].base if declared else self.type.dtype

    @property
    def is_handle(self) -> bool:
        """Whether it is a resource handle or a reference; `dtype` does not show the latter."""
        declared = self.node.op.output_dtypes
        return (declared[self.index] if declared else self.type.dtype).is_handle

    @property
    def has_one_use(self) -> bool:
        """Whether one operand is all that can observe this value."""
        return len(self.users) == 1 and not self.node.role and sum(self.users.values()) == 1

    @property
    def sole_user(self) -> Node | None:
        """The reader of a value that has one use."""
        return next(iter(self.users)) if self.has_one_use else None


class Node:
    """One application of an op. `role`, `taints` and `stale` are the results of analyses."""

    __slots__ = (
        "alive",
        "control_successors",
        "controls",
        "device",
        "extras",
        "inputs",
        "name",
        "op",
        "outputs",
        "role",
        "stale",
        "taints",
    )

    def __init__(self, name: str, op: Op, device: str = "", extras: Extras | None = None) -> None:
        self.name: Final = name
        self.op: Final = op
        self.device: Final = device
        self.extras: Final = extras
        self.inputs: Final[list[Value]] = []
        self.controls: Final[dict[Node, None]] = {}
        self.control_successors: Final[dict[Node, None]] = {}
        count = len(op.output_dtypes)
        self.outputs: Final = (
            [Value(self, 0)] if count == 1 else [Value(self, i) for i in range(count)]
        )
        self.role = 0
        self.taints = 0
        self.stale = True
        """Whether the outputs' types might be improved by inferring them again."""
        self.alive: Final[bool] = True

    def __repr__(self) -> str:
        return f"{self.name}={self.op.name}"

    @property
    def has_readers(self) -> bool:
        """Whether any output is an operand of some node."""
        for value in self.outputs:  # noqa: SIM110 (hot)
            if value.users:
                return True
        return False

    def readers(self) -> list[Node]:
        """The users of each output in turn."""
        return [user for value in self.outputs for user in value.users]

    def predecessors(self) -> list[Node]:
        """The producers of the operands, and then the control inputs."""
        return [*map(_PRODUCER, self.inputs), *self.controls]

    def output(self, index: int) -> Value:
        """The output of this number. An unknown op has as many as are asked for."""
        outputs = self.outputs
        outputs += [Value(self, i) for i in range(len(outputs), index + 1)]
        return outputs[index]


class CycleError(Exception):
    """The graph has a cycle that is not a loop's back edge."""

    def __init__(self, nodes: list[Node]) -> None:
        names = [node.name for node in nodes]
        shown = names if len(names) <= 8 else [*names[:7], "..."]
        super().__init__(" -> ".join([*shown, names[0]]))


class Graph:
    """Nodes by name, and the primitive edits. `graphwright.rewrite.edits` builds on these."""

    def __init__(self) -> None:
        self.nodes: Final[dict[str, Node]] = {}
        self.log: Final[list[Node]] = []
        """Nodes whose op, operands or readers changed, oldest first. Passes resume from it."""
        self._order: tuple[int, list[Node]] | None = None
        self._suffixes: dict[str, int] = {}
        self._positions: dict[Node, dict[Value, list[int]]] = {}

    def unique_name(self, wanted: str) -> str:
        """The name, with a numeric suffix if it is taken."""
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
        extras: Extras | None = None,
    ) -> Node:
        """Add a node, under a unique name."""
        node = Node(self.unique_name(name), op, device, extras)
        self.nodes[node.name] = node
        self.set_inputs(node, inputs)
        if controls:
            self.set_controls(node, controls)
        return node

    def add_clone(
        self, node: Node, name: str, inputs: Sequence[Value] = (), controls: Iterable[Node] = ()
    ) -> Node:
        """Add a node like one of any graph, on other operands."""
        clone = self.add(name, node.op, inputs, controls, node.device, node.extras)
        clone.role = node.role
        if node.outputs:
            clone.output(len(node.outputs) - 1)
        return clone

    def rename(self, node: Node, name: str) -> None:
        """Give a node a name that is free."""
        del self.nodes[node.name]
        assert name not in self.nodes
        node.name = name
        self.nodes[name] = node

    def set_op(self, node: Node, op: Op, extras: Extras | None = None) -> None:
        """Compute the same outputs another way. Outputs that the new op lacks must be unread."""
        node.op, node.extras, node.stale = op, extras, True
        count = len(op.output_dtypes) if op.signature else len(node.outputs)
        if count != len(node.outputs):
            assert not any(value.users for value in node.outputs[count:])
            del node.outputs[count:]
            node.outputs += [Value(node, index) for index in range(len(node.outputs), count)]
        self.log.append(node)
        for value in node.outputs:
            self.log += value.users

    def set_device(self, node: Node, device: str) -> None:
        """Place a node."""
        node.device = device
        self.log.append(node)

    def set_extras(self, node: Node, extras: Extras | None) -> None:
        """Replace what the file said of a node, such as shapes that no longer hold."""
        node.extras = extras

    def keep_outputs(self, node: Node, outputs: list[Value]) -> None:
        """Renumber a node's outputs, just before it gets an op that has only these."""
        if len(outputs) < len(node.outputs):
            node.extras = None  # Its shape hints go by position.
        node.outputs = list(outputs)
        for index, value in enumerate(outputs):
            value.index = index

    def set_inputs(self, node: Node, inputs: Sequence[Value]) -> None:
        """Replace all operands of a node."""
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

    def replace_input(self, node: Node, old: Value, new: Value) -> None:
        """Have one reader of a value read another."""
        self.set_inputs(node, [new if value is old else value for value in node.inputs])

    def set_controls(self, node: Node, controls: Iterable[Node]) -> None:
        """Replace all control inputs of a node."""
        wanted = dict.fromkeys(controls)
        for control in node.controls:
            if control not in wanted:
                del control.control_successors[node]
                self.log.append(control)
        node.controls = wanted
        for control in wanted:
            control.control_successors[node] = None
        self.log.append(node)

    def add_controls(self, node: Node, controls: Iterable[Node]) -> None:
        """Give a node more control inputs."""
        for control in controls:
            node.controls[control] = control.control_successors[node] = None
        self.log.append(node)

    def swap_control(self, node: Node, old: Node, new: Iterable[Node]) -> None:
        """Replace one control input of a node by any number of others."""
        del node.controls[old], old.control_successors[node]
        self.add_controls(node, new)

    def replace_uses(self, old: Value, new: Value) -> None:
        """Have all readers of a value read another."""
        users = new.users
        retyped = old.type != new.type
        for user, count in old.users.items():
            if len(user.inputs) < _MANY_OPERANDS:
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
        """Delete a node. Whatever depends on it must be deleted or rewired as well."""
        log = self.log
        for value in node.inputs:
            if value.users.pop(node, None):
                log.append(value.node)
        for control in node.controls:
            control.control_successors.pop(node, None)
        log += node.controls
        log.append(node)
        node.alive = False
        del self.nodes[node.name]

    def touch(self, nodes: Iterable[Node]) -> None:
        """Have passes look at these nodes again, as what is known of them has changed."""
        self.log += nodes

    def retract(self, added: Sequence[Node], position: int) -> None:
        """Remove the nodes that are all that was added since the log had this length."""
        for node in reversed(added):
            self.remove(node)
        del self.log[position:]

    def ordered(self) -> list[Node]:
        """All nodes in topological order; a loop's back edges into Merge nodes are exempt."""
        if self._order is None or self._order[0] != len(self.log):
            self._order = len(self.log), topological_order(self.nodes.values())
        return self._order[1]

    def sort(self) -> None:
        """Make `nodes` iterate in topological order, until the next edit."""
        self.nodes = {node.name: node for node in self.ordered()}

    def forget_history(self) -> None:
        """Empty the log, and free the removed nodes that only it holds."""
        _unlink(node for node in set(self.log) if not node.alive)
        self.log, self._order, self._positions = [], None, {}

    def dispose(self) -> None:
        """Free all nodes. The graph cannot be used again."""
        self.forget_history()
        _unlink(self.nodes.values())


def _unlink(nodes: Iterable[Node]) -> None:
    """Cut the cycles between nodes, which frees them far faster than the collector would."""
    for node in nodes:
        del node.inputs, node.outputs, node.controls, node.control_successors


def is_back_edge(source: Node, target: Node) -> bool:
    """Whether an edge between these nodes closes a loop."""
    return target.op.takes_back_edge and source.op.gives_back_edge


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
