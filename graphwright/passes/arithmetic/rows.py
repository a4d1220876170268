"""Keeps activations two-dimensional from one MatMul to the next.

A region is a connected set of ops that treat each row, along the last axis, alone. It runs on
matrices if that leaves fewer Reshapes. A bias and an activation then follow their MatMul directly.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Shape, Taint, Value, shapes
from graphwright.ops.reductions import Reduction
from graphwright.passes.shapes import static_target
from graphwright.rewrite import ROUNDING, Builder, Context, declare, edits

KEEP_ROWS_FLAT = declare(
    "keep_rows_flat", ROUNDING, "Activations stay two-dimensional from one MatMul to the next."
)


def flatten(context: Context) -> None:
    """Run each region on matrices where that saves Reshapes."""
    reshapes = (node for node in context.graph.nodes.values() if node.op.name == "Reshape")
    seen: set[Node] = set()
    for start in list(filter(_is_unflattening, reshapes)):
        for reader in start.readers() if start.alive else ():
            if reader not in seen and reader.alive and _is_unflattening(start):
                region = _Region((start.outputs[0].type.shape or ())[:-1], reader)
                seen.update(region.nodes)
                # Another shape may send a reduction through another kernel.
                rounding = [node for node in region.nodes if not node.op.exact]
                is_worthwhile = region.nodes and region.saving() > 0
                if is_worthwhile and context.allows(KEEP_ROWS_FLAT, rounding):
                    region.flatten(context)
                    context.record(KEEP_ROWS_FLAT, reader)


def _is_unflattening(reshape: Node) -> bool:
    if reshape.op.name != "Reshape":
        return False
    before, after = reshape.inputs[0].type.shape, reshape.outputs[0].type.shape
    return bool(before and after and len(before) == 2 < len(after) and before[-1] == after[-1])


def _is_plain(node: Node) -> bool:
    return not (node.role or node.op.effect or node.taints & (Taint.FLOW | Taint.MUTABLE))


class _Region:
    def __init__(self, leading: Shape, first: Node) -> None:
        self._leading = leading
        self.nodes: dict[Node, None] = {}
        pending = [first] if static_target((*leading, 1)) else []
        for node in pending:
            if node not in self.nodes and self._admits(node):
                self.nodes[node] = None
                full = [value for value in (*node.inputs, *node.outputs) if self._is_full(value)]
                pending += (other for value in full for other in (value.node, *value.users))

    def _is_full(self, value: Value) -> bool:
        shape = value.type.shape
        width = shape[-1] if shape and shape[:-1] == self._leading else None
        return isinstance(width, int) and 0 < width < 2**31

    def _admits(self, node: Node) -> bool:
        op = node.op
        if len(node.outputs) != 1 or not _is_plain(node) or reads_mutable(node):
            return False
        if isinstance(op, Reduction):
            return self._is_full(node.inputs[0]) and self._reduced_axis(node) is not None
        if not op.is_row_wise or not self._is_full(node.outputs[0]):
            return False
        return all(self._is_full(x) or x.type.rank in (0, 1) for x in node.inputs)

    def _reduced_axis(self, node: Node) -> int | None:
        """The axis of the matrix that a reduction would go along."""
        count, keeps = len(self._leading), node.op.attr("keep_dims")
        axes = sorted(axis + (count + 1) * (axis < 0) for axis in node.inputs[1].type.ints or ())
        if keeps:
            return 1 if axes == [count] else None
        return 0 if axes == list(range(count)) else None

    def _entries(self) -> list[Value]:
        operands = (x for node in self.nodes for x in node.inputs if x.node not in self.nodes)
        return [value for value in dict.fromkeys(operands) if self._is_full(value)]

    def _exits(self) -> Iterator[tuple[Value, Node]]:
        for value in (node.outputs[0] for node in self.nodes):
            if self._is_full(value):
                yield from ((value, user) for user in value.users if user not in self.nodes)

    @staticmethod
    def _reshapes(reader: Node, value: Value) -> bool:
        """Beside a 0, the -1 in a target depends on the operand's shape."""
        is_reshape = reader.op.name == "Reshape" and _is_plain(reader)
        target = reader.inputs[1].type.ints if is_reshape else None
        return target is not None and 0 not in target and reader.inputs[0] is value

    def saving(self) -> float:
        """How many Reshapes it saves. On a tie, it is better to follow a MatMul directly."""
        saved = 0.0
        for value in self._entries():
            if _is_plain(value.node) and _is_unflattening(value.node):
                is_product = value.node.inputs[0].node.op.name == "MatMul"
                saved += all(user in self.nodes for user in value.users) * (1 + is_product / 2)
            else:
                saved -= value.node.op.name != "Const"
        exits = list(self._exits())
        saved += sum(self._reshapes(r, x) and r.outputs[0].type.rank == 2 for x, r in exits)
        return saved - len({value for value, user in exits if not self._reshapes(user, value)})

    def flatten(self, context: Context) -> None:
        graph, entries, exits = context.graph, self._entries(), list(self._exits())
        flat: dict[Value, Value] = {}
        for value in entries:
            reader = next(user for user in value.users if user in self.nodes)
            flat[value] = _reshaped(context, reader, value, (None, _width(value)))
        axes = {n: self._reduced_axis(n) for n in self.nodes if isinstance(n.op, Reduction)}
        results = (node.outputs[0] for node in self.nodes)
        originals = {value: value.type.shape for value in results if self._is_full(value)}
        for value in originals:
            value.type = value.type.with_shape((shapes.product(self._leading), _width(value)))
            graph.set_extras(value.node, None)
        for node in self.nodes:
            operands, before = [flat.get(x, x) for x in node.inputs], node.predecessors()
            if node in axes:
                operands[1] = Builder(context, node).const(axes[node] or 0, operands[1].dtype)
            graph.set_inputs(node, operands)
            if node in axes:
                edits.remove_unused(context, before[1:2])
        restored: dict[Value, Value] = {}
        for value, user in exits:
            if self._reshapes(user, value):
                graph.set_inputs(user, user.inputs)
                continue
            if value not in restored:
                restored[value] = _reshaped(context, value.node, value, originals[value])
            graph.replace_input(user, value, restored[value])


def _width(value: Value) -> shapes.Dim:
    return (value.type.shape or (None,))[-1]


def _reshaped(context: Context, near: Node, value: Value, shape: Shape | None) -> Value:
    b = Builder(context, near)
    return b.Reshape(value, b.indices(static_target(shape) or ()))
