"""Turns a plan into nodes. Each step reads the latest version of its operands."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from graphwright.analysis.effects import mark_taints
from graphwright.ir import Effect, Node, Role, Taint, Value, dtypes
from graphwright.ops.families import Measurement
from graphwright.ops.sources import SWAP_IN, SWAP_OUT, IdentityN
from graphwright.passes.memory.control_edges import ControlEdges
from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.techniques import RECOMPUTE, RECOMPUTE_HINT, SCHEDULE, SWAP
from graphwright.rewrite import Context, edits


class Action(enum.Enum):
    """What a step does with its node."""

    RUN = enum.auto()
    RECOMPUTE = enum.auto()
    SWAP_OUT = enum.auto()
    SWAP_IN = enum.auto()


class MemoryStep(NamedTuple):
    """One step of a plan."""

    action: Action
    node: Node
    values: Sequence[Value] = ()
    """The node's outputs that are swapped, or get a new version."""


def may_recompute(node: Node) -> bool:
    """Whether running a node again gives the same and does nothing else."""
    op = node.op
    return (
        op.effect is Effect.NONE
        and bool(node.inputs)
        and op.name != SWAP_OUT
        and not isinstance(op, IdentityN)
        and dtypes.VARIANT not in op.output_dtypes
        and not node.role & Role.OPAQUE
        and not node.taints & Taint.MUTABLE
    )


def may_swap(value: Value) -> bool:
    """Whether a value is a plain tensor in a GPU's memory. It keeps int32 on the host anyway."""
    is_plain = not (value.dtype.is_opaque or value.dtype in (dtypes.STRING, dtypes.INT32))
    return is_plain and not value.node.taints & Taint.MUTABLE


def apply_plan(
    context: Context, schedule: Schedule, plan: list[MemoryStep], tightly: bool = False
) -> None:
    """Build the steps and order them. With `tightly`, all large allocations are ordered too."""
    builder = _StepBuilder(context)
    order = [builder.take(step) for step in plan]
    heavy, delayed = set(), set(builder.restores)
    for node, step in zip(order, plan, strict=True):
        is_trivial = node.op.is_view or isinstance(node.op, Measurement)
        operands = (builder.originals.get(value, value) for value in node.inputs)
        if not is_trivial and any(value in schedule.large for value in operands):
            heavy.add(node)
        if tightly and not is_trivial and any(v in schedule.large for v in step.node.outputs):
            delayed.add(node)
    controls = ControlEdges(context.graph, builder.restores)
    constrained = controls.enforce(order, heavy, delayed)
    builder.undo_undelayed(constrained)
    function = context.function
    mark_taints(context.graph, context.workspace.effects, function.arguments if function else ())
    made = [node for node in builder.restores if node.alive]
    for rule, nodes in {
        RECOMPUTE: [node for node in made if node.op.name != SWAP_IN],
        SWAP: [node for node in made if node.op.name == SWAP_IN],
        SCHEDULE: [node for node in order if node in constrained and node not in builder.restores],
    }.items():
        if nodes:
            context.record(rule, *nodes)


class _StepBuilder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._latest: dict[Value, Value] = {}
        self._on_host: dict[Value, Value] = {}
        self.originals: dict[Value, Value] = {}
        self.restores: dict[Node, Node] = {}
        """The nodes that restore tensors, each with the node that first made them."""

    def take(self, step: MemoryStep) -> Node:
        context, node, ops = self._context, step.node, self._context.workspace.ops
        if step.action is Action.RUN:
            if (inputs := self._operands(node)) != node.inputs:
                context.graph.set_inputs(node, inputs)
            return node
        if step.action is Action.RECOMPUTE:
            self._snapshot_variables(node)
            op = context.workspace.op_like(node.op, **{RECOMPUTE_HINT: None})
            name, inputs = f"Recomputed/{node.name}", self._operands(node)
            made = edits.add(context, name, op, inputs, node.controls, node.device)
            return self._renew(made, node, {v: made.outputs[v.index] for v in step.values})
        (value,) = step.values
        is_out = step.action is Action.SWAP_OUT
        op = ops.get(SWAP_OUT if is_out else SWAP_IN, {"T": value.dtype})
        source = self._latest.get(value, value) if is_out else self._on_host[value]
        name = f"{node.name}/{step.action.name.lower()}"
        made = edits.add(context, name, op, [source], (), node.device)
        made.outputs[0].type = value.type
        if is_out:
            self._on_host[value] = made.outputs[0]
            return made
        return self._renew(made, node, {value: made.outputs[0]})

    def _operands(self, node: Node) -> list[Value]:
        first = (self.originals.get(value, value) for value in node.inputs)
        return [self._latest.get(value, value) for value in first]

    def _renew(self, made: Node, original: Node, versions: dict[Value, Value]) -> Node:
        self._latest |= versions
        self.originals |= {new: old for old, new in versions.items()}
        self.restores[made] = original
        return made

    def _snapshot_variables(self, node: Node) -> None:
        """Copy the reference variables that a node reads: they may change before it runs again."""
        context, inputs = self._context, list(node.inputs)
        for position, value in enumerate(node.inputs):
            if value.node.taints & Taint.MUTABLE:
                op = context.workspace.ops.get("DeepCopy", {"T": value.dtype})
                controls = edits.controls_for_read(context, node, value)
                copy = edits.add(context, f"{node.name}/frozen", op, [value], controls, node.device)
                copy.taints &= ~Taint.MUTABLE
                inputs[position] = copy.outputs[0]
        if inputs != node.inputs:
            context.graph.set_inputs(node, inputs)

    def undo_undelayed(self, constrained: set[Node]) -> None:
        """Remove the restores that nothing delays. They would run at once, and save nothing."""
        graph, leftovers = self._context.graph, []
        for node, original in self.restores.items():
            if node in constrained or any(value.node in self.restores for value in node.inputs):
                continue
            for value in node.outputs:
                if value in self.originals:
                    graph.replace_uses(value, self.originals[value])
            leftovers.append(node)
            self._context.skip(original, "nothing that its later readers need could delay a copy")
        edits.remove_unused(self._context, [*leftovers, *self.restores.values()])
