"""A recurrent loop as TensorFlow 1 writes it: a frame that reads and writes TensorArrays."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from graphwright.analysis.traversal import closure, skip_identities
from graphwright.ir import Node, Role, Taint, Value
from graphwright.ir.shapes import Dim
from graphwright.ops.control_flow import Enter, Exit, Merge, Routing
from graphwright.ops.families import Contraction
from graphwright.ops.runtime import TensorArrayOp
from graphwright.passes.loops import dead_branches, zero_trip
from graphwright.passes.loops.recurrent.loop import (
    Edit,
    Loop,
    SequenceRead,
    Trace,
    is_count,
    length,
    operands,
    tie,
)
from graphwright.rewrite import Builder, Context, constant, edits


class FrameLoop(Loop):
    """The nodes between a frame's Enters and its Exits. A constant Enter is an invariant."""

    def __init__(
        self, context: Context, node: Node, nodes: list[Node], switches: dict[Node, Node]
    ) -> None:
        self.switches = list(switches)
        self.exits = [each for each in nodes if isinstance(each.op, Exit)]
        constants = [each for each in nodes if isinstance(each.op, Enter) and each.op.is_constant]
        self.enters = [*switches.values(), *constants]
        invariants = [enter.outputs[0] for enter in constants]
        positions = {x: i for i, x in enumerate(invariants, len(switches))}
        next_values = []
        for i, (switch, enter) in enumerate(switches.items()):
            positions[switch.inputs[0]] = positions[switch.outputs[1]] = i
            (back,) = (x.node for x in switch.inputs[0].node.inputs if x.node is not enter)
            next_values.append(back.inputs[0])
        initials = [enter.inputs[0] for enter in self.enters]
        body, test = [each for each in nodes if each not in self.exits], node.inputs[0]
        super().__init__(context, node, body, positions, initials, next_values + invariants, test)

    @classmethod
    def of(cls, context: Context, node: Node) -> Loop | None:
        """The loop of a LoopCond, if it holds no other, and the outside sees only its Exits."""
        readers = node.readers()
        switches = {x: enter for x in readers if (enter := zero_trip.enter_of(x))}
        merges = {switch.inputs[0].node for switch in switches}
        if not switches or len(merges) < len(readers) or any(len(x.inputs) != 2 for x in merges):
            return None
        if not all(isinstance(x.node.op, Routing) for merge in merges for x in merge.inputs):
            return None  # A damaged NextIteration, which is read as an unknown op.
        name = next(iter(switches.values())).op.attr("frame_name")
        order = context.graph.ordered()
        enters = [x for x in order if isinstance(x.op, Enter) and x.op.frame_name == name]
        members = set(closure(enters, _successors_in_frame))
        loop = cls(context, node, [x for x in order if x in members], switches)
        return loop if loop._is_plain() else None

    def _is_plain(self) -> bool:
        """Whether its control edges only tie nodes to iterations, and no node is seen outside."""
        enters, exits = set(self.enters), self.exits
        # The condition runs once more than the body, to which edits tie their constants.
        test = closure(
            [self.node], lambda x: () if isinstance(x.op, Merge | Enter) else x.predecessors()
        )
        if any(isinstance(x.op, Contraction) for x in test):
            return False
        if any(x.controls or x.role & Role.OPAQUE for x in exits):
            return False
        for node in self.nodes:
            is_foreign = isinstance(node.op, Enter) and node not in enters
            if node.role or is_foreign or node.taints & Taint.MUTABLE:
                return False
            controls = () if node in enters else node.controls
            if not all(x.outputs and self.variable(x.outputs[0]) is not None for x in controls):
                return False
        return {x.inputs[0] for x in exits} <= {switch.outputs[0] for switch in self.switches}

    def element(self, value: Value) -> SequenceRead | None:
        read = operands(value, "TensorArrayReadV3")
        if read is None:
            return None
        handle, flow = self.invariant(read[0]), self.invariant(read[2])
        if handle is None or flow is None or flow.node.op.name != "TensorArrayScatterV3":
            return None
        array, indices, sequence, _ = flow.node.inputs
        if array is not handle or sequence.type.rank != 3 or sequence.node.taints & Taint.MUTABLE:
            return None
        others = (x for x in _accesses(handle) if x is not flow.node)
        is_read_only = all(x.op.name == "TensorArrayReadV3" for x in others)
        is_whole = _is_range(indices, sequence.type.dims(3)[0]) and not flow.node.role
        is_known = _is_private(handle) and is_read_only and is_whole
        return SequenceRead(read[1], sequence) if is_known else None

    def edit(self, root: Node, edit: Edit) -> bool:
        context, own, first = self.context, set(self.nodes), self.enters[0]
        reads = [node for node in self.nodes if self._is_read(node)]

        @functools.cache
        def inside(value: Value) -> Value:
            if value.node in own:
                return value
            op = context.workspace.op_like(first.op, T=value.dtype, is_constant=True, _class=None)
            return edits.add(context, f"{value.node.name}/Enter", op, [value]).outputs[0]

        b = Builder(context, root)
        replacements = edit(b, inside)
        tie(b, edits.anchor(context, self.switches[0].outputs[1]))
        for old, new in replacements.items():
            context.graph.replace_uses(old, new)
        edits.remove_unused(context, [old.node for old in replacements])
        _remove_unread(context, [*reads, *self.enters[len(self.switches) :]])
        return True

    def _is_read(self, node: Node) -> bool:
        return isinstance(node.op, TensorArrayOp) and any(map(self.element, node.outputs))

    def replace(self, b: Builder, traces: dict[Value, Trace], steps: Dim) -> bool:
        context, graph = self.context, self.context.graph
        finals, writes = {}, {}
        for node in self.exits:
            i = self.switches.index(node.inputs[0].node)
            if final := self.final(b, i, traces, steps):
                finals[node] = final
            elif write := self._write(i, traces):
                writes[node] = i, *write
            else:
                return False
        known = {self.next_values[i].node for i, _, _ in writes.values()}
        effects = (x for x in self.nodes if x.op.effect and not isinstance(x.op, Routing))
        if not all(x in known or self._is_read(x) for x in effects):
            return False
        start = self._start()
        for node in self.made:
            graph.add_controls(node, start)
        for node, (i, handle, history) in writes.items():
            indices = b.Range(b.indices(0), length(b, history), b.indices(1))
            finals[node] = b.TensorArrayScatterV3(handle, indices, history, self.initials[i])
        upstream = [source for enter in self.enters for source in enter.predecessors()]
        for node, final in finals.items():
            graph.set_inputs(node, [final])
        for node in self.nodes:
            graph.remove(node)
        for node, final in finals.items():
            edits.replace_with_identity(context, node, [final], () if node in writes else start)
        for node, (_, handle, history) in writes.items():
            _forward(context, node.outputs[0], handle, history, steps)
        _remove_unread(context, [*upstream, *writes])
        dead_branches.recompute_taints(context)
        for node in graph.ordered():  # The next layer's loop needs this one's shapes.
            if node.stale:
                graph.touch(context.workspace.inference.refresh(node))
        return True

    def _write(self, variable: int, traces: dict[Value, Trace]) -> tuple[Value, Value] | None:
        """Find the array into which each step writes a state, and the history of that state."""
        flow = self.next_values[variable]
        if flow.node.op.name != "TensorArrayWriteV3":
            return None
        entered, index, item, before = map(skip_identities, flow.node.inputs)
        handle, trace = self.invariant(entered), traces.get(item)
        is_chained = self.variable(before) == variable and self.is_counter(index)
        return (handle, trace.history) if handle and trace and is_chained else None

    def _start(self) -> list[Node]:
        """List what the loop waited for, apart from the making of its arrays."""

        def sources(node: Node) -> list[Node]:
            is_passed = node in self.enters or (
                isinstance(node.op, TensorArrayOp) and _is_filling(node)
            )
            return [x.node for x in node.inputs] if is_passed else []

        passed = [node for node in closure(self.enters, sources) if sources(node)]
        values = [x for node in passed for x in node.inputs if x.node not in passed]
        return [
            *(x for node in passed for x in node.controls),
            *edits.anchors(self.context, values),
        ]


def _successors_in_frame(node: Node) -> list[Node]:
    return [] if isinstance(node.op, Exit) else [*node.readers(), *node.control_successors]


def _is_range(indices: Value, steps: Dim) -> bool:
    """Whether the value lists each time step in order."""
    if isinstance(steps, int) and (tensor := constant(indices)):
        return tensor.shape == (steps,) and tensor.array.tolist() == list(range(steps))
    bounds = operands(indices, "Range")
    return bounds is not None and all(map(is_count, bounds, (0, steps, 1)))


def _is_private(handle: Value) -> bool:
    """Whether only the readers of this value can reach its TensorArray."""
    return handle.node.op.name == "TensorArrayV3" and not handle.index and not handle.node.role


def _accesses(handle: Value) -> list[Node]:
    """List the ops that take the handle, in a frame or outside."""
    users = ([*x.readers()] if isinstance(x.op, Enter) else [x] for x in handle.users)
    return [node for each in users for node in each]


def _is_filling(node: Node) -> bool:
    """Whether it makes a private array, or fills one."""
    is_scatter = node.op.name == "TensorArrayScatterV3"
    return _is_private(node.inputs[0] if is_scatter else node.outputs[0]) if node.outputs else False


def _forward(context: Context, flow: Value, handle: Value, history: Value, steps: Dim) -> None:
    """Have each op that stacks the array read the history that it was filled with."""
    for node in list(flow.users):
        is_stack = node.op.name == "TensorArrayGatherV3" and node.inputs[0] is handle
        if is_stack and _is_range(node.inputs[1], steps) and not node.role & Role.OPAQUE:
            edits.replace_with_identity(context, node, [history], node.controls)


def _remove_unread(context: Context, candidates: Iterable[Node]) -> None:
    """Delete reads and Enters that nothing needs, and then the arrays that are only filled."""
    pending = list(candidates)
    while pending:
        node = pending.pop()
        if not node.alive or node.role or node.has_readers or node.control_successors:
            continue
        is_read = node.op.name == "TensorArrayReadV3" or isinstance(node.op, Enter)
        is_last_write = isinstance(node.op, TensorArrayOp) and _is_filling(node)
        if is_last_write and node.op.name == "TensorArrayScatterV3":
            is_last_write = len(node.inputs[0].users) == 1
        if is_read or is_last_write or not node.op.effect:
            context.graph.remove(node)
            pending += node.predecessors()
