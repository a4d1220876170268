"""Which nodes have effects or come after one, and so which dependencies a rewrite must keep."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright.analysis.calls import CallGraph
from graphwright.analysis.reachability import ancestors
from graphwright.analysis.traversal import closure
from graphwright.ir import Effect, Function, Graph, Module, Node, Op, Role, Taint, dtypes
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Enter, Functional, Recv
from graphwright.ops.sources import FunctionBoundary
from graphwright.ops.state import InPlace

_OWN_TAINTS = {
    Effect.NONE: 0,
    Effect.SOURCE: 0,
    Effect.READS: Taint.ORDER,
    Effect.WRITES: Taint.ORDER,
    Effect.FLOW: Taint.ORDER | Taint.BRANCH,
}


class FunctionEffects:
    """The effect of calling each function, taken from its body rather than from its signature."""

    def __init__(self, module: Module) -> None:
        self._effects: dict[str, Effect] = {}
        self._overwriting: set[str] = set()
        ordered, recursive = CallGraph(module).callees_first()
        self.recursive = {function.name for function in recursive}
        for function in ordered:
            self.add(function)
        for graph in (module.main, *(f.body for f in recursive if f.body is not None)):
            for op in {node.op for node in graph.nodes.values()}:
                self.annotate(op)

    def add(self, function: Function) -> None:
        """Work out the effect of a function whose callees are known."""
        if function.body is not None:
            ops = {node.op for node in function.body.nodes.values()}
            inner = (op for op in ops if not isinstance(op, FunctionBoundary))
            effects = (self.annotate(op).effect for op in inner)
            # A source inside a function, such as a variable, may be a new one at each call.
            worst = (e if e in (Effect.NONE, Effect.READS) else Effect.WRITES for e in effects)
            self._effects[function.name] = max(worst, default=Effect.NONE)
            if any(map(self.overwrites, ops)):
                self._overwriting.add(function.name)

    def overwrites(self, op: Op) -> bool:
        """Whether the op, or one in its functions, writes into an operand's buffer."""
        return isinstance(op, InPlace) or not self._overwriting.isdisjoint(op.functions)

    def of(self, function: str) -> Effect:
        """The effect of calling the function of this name."""
        return self._effects.get(function, Effect.WRITES)

    def annotate(self, op: Op) -> Op:
        """Give an op that holds functions their effect. Until then it counts as writing."""
        if isinstance(op, Functional):
            op.effect = max(map(self.of, op.functions), default=Effect.WRITES)
        elif op.functions:
            op.effect = Effect.WRITES
        return op


def taints_of(node: Node) -> int:
    """A node's `Taint` bits, from its op and from those of the nodes before it."""
    op, operands, controls = node.op, 0, 0
    for value in node.inputs:
        operands |= value.node.taints
    for control in node.controls:
        controls |= control.taints
    taints = (operands | controls) & Taint.INHERITED
    if operands & Taint.MUTABLE:
        # When it runs decides what it sees. Many kernels pass their operand's buffer on.
        taints |= Taint.ORDER | Taint.MUTABLE if op.may_alias_operand else Taint.ORDER
    if op.effect:
        taints |= _OWN_TAINTS[op.effect]
        if isinstance(op, Enter):
            taints |= Taint.FRAME
        elif op.is_written_as(Recv):
            taints |= Taint.BRANCH
        if isinstance(op, InPlace) or _may_give_reference(node):
            taints |= Taint.MUTABLE
    return taints


def _may_give_reference(node: Node) -> bool:
    op = node.op
    if op.signature is not None:
        return any(dtype.is_ref for dtype in op.output_dtypes)
    # An unknown op is taken for a variable if it looks like one or is used as one.
    expected = (r.op.signature.inputs for r in node.readers() if r.op.signature is not None)
    is_assigned = any(arg.is_ref for inputs in expected for arg in inputs)
    return is_assigned or not node.inputs or "shared_name" in op.attrs


def mark_taints(graph: Graph, effects: FunctionEffects, arguments: Sequence[Node] = ()) -> None:
    """Work out every node's taints, and pin those whose buffers get overwritten."""
    order = graph.ordered()
    overwritten, ordering = _overwritten(order, effects), _needed_by_effects(order, arguments)
    while True:
        mutable = []
        for node in order:
            taints = taints_of(node)
            if node in overwritten:
                taints |= Taint.MUTABLE
                node.role |= Role.PINNED | Role.FED
            if node in ordering:
                taints |= Taint.ORDER
            if taints & Taint.MUTABLE:
                mutable.append(node)
            node.taints = taints
        # A buffer that comes round a loop reaches nodes that were visited before it.
        merges = (r for node in mutable for r in node.readers() if is_back_edge(node, r))
        if all(merge.taints & Taint.MUTABLE for merge in merges):
            return


def _needed_by_effects(nodes: list[Node], arguments: Sequence[Node]) -> set[Node]:
    """TensorFlow may inline a function. A dependency on an argument then orders an effect after
    whatever the caller did to compute it."""
    if not arguments:
        return set()
    upstream = ancestors([node for node in nodes if node.op.effect >= Effect.READS])
    return {a for a in arguments if a in upstream and a.outputs[0].dtype is not dtypes.RESOURCE}


def _overwritten(nodes: list[Node], effects: FunctionEffects) -> set[Node]:
    """Nodes whose buffer may reach an in-place op: folding or sharing it would leak the write."""
    pending = [node.inputs[0].node for node in nodes if isinstance(node.op, InPlace)]
    calls = [node for node in nodes if node.op.functions and effects.overwrites(node.op)]
    pending += [value.node for call in calls for value in call.inputs]

    def aliased(node: Node) -> list[Node]:
        may_alias = node.op.may_alias_operand or not node.op.elementwise
        return [value.node for value in node.inputs] if may_alias else []

    return set(closure(pending, aliased))


def reads_mutable(node: Node) -> bool:
    """Whether an operand may alias a buffer that some op overwrites."""
    return any(value.node.taints & Taint.MUTABLE for value in node.inputs)


def is_transparent(node: Node) -> bool:
    """Whether a dependency on this node means no more than one on each of its inputs."""
    return not (node.op.effect or node.role & Role.FED or reads_mutable(node))
