"""Changes the element types of nodes, and puts casts on the edges whose ends then disagree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from graphwright.ir import DType, Node, Op, Role, Taint, Tensor, Value
from graphwright.rewrite import Context, Workspace, constant, edits

_COPIED_BYTES = 1024


def is_worth_copying(tensor: Tensor) -> bool:
    """Whether to store it in both types, if both are read. Otherwise it is cast."""
    return tensor.stored_bytes <= _COPIED_BYTES


def is_pinned(workspace: Workspace, node: Node) -> bool:
    """Whether a node's type is fixed. A custom gradient's is only if that gradient was saved."""
    op, role = node.op, node.role | workspace.role_of(node.op)
    if op.name == "IdentityN" and role == Role.PINNED and not workspace.reloadable:
        others = {key: value for key, value in op.attrs.items() if key != "_gradient_op_type"}
        return bool(workspace.role_of(workspace.ops.get(op.name, others)))
    return bool(role & Role.OPAQUE)


def is_no_op_cast(op: Op) -> bool:
    """Whether the op casts a type to itself."""
    return op.name == "Cast" and op.attr("SrcT") is op.attr("DstT")


def retype(context: Context, changes: Mapping[Node, Op]) -> None:
    """Give these nodes new ops, and cast or store anew what no longer fits."""
    outputs = [value for node in changes for value in node.outputs]
    readers = dict.fromkeys((*changes, *(user for value in outputs for user in value.users)))
    # An unknown op says nothing of its types, so these are taken from its neighbours.
    had = {node: node.op.input_dtypes or [v.dtype for v in node.inputs] for node in readers}
    wanted = had | {node: op.input_dtypes for node, op in changes.items()}
    for node, op in changes.items():
        _set_op(context, node, op)
    stored = _store_constants(context, wanted)
    casts = CastCache(context)
    for node in readers:
        inputs = list(node.inputs)
        for position, (value, dtype) in enumerate(zip(inputs, wanted[node], strict=True)):
            is_changed = value.node in changes or value.node in stored
            found = (value.dtype if is_changed else had[node][position]).base
            if found is not dtype.base:
                is_fresh = value.node in changes
                inputs[position] = casts.convert(value, found, dtype, None if is_fresh else node)
        if inputs != node.inputs:
            context.graph.set_inputs(node, inputs)
    casts.remove_unread_constants()


def _set_op(context: Context, node: Node, op: Op) -> None:
    """Replace a node's op, and keep its outputs' shapes."""
    context.graph.set_op(node, op, node.extras)
    for value in node.outputs:
        value.type = value.type._replace(dtype=value.dtype)


def _store_constants(context: Context, wanted: Mapping[Node, Iterable[DType]]) -> set[Node]:
    """Convert in place the constants that are now read in one other type, and return them."""
    asked: dict[Value, set[DType]] = {}
    for node, dtypes in wanted.items():
        for value, dtype in zip(node.inputs, dtypes, strict=True):
            asked.setdefault(value, set()).add(dtype)
    stored = set()
    for value, (dtype, *others) in asked.items():
        tensor, node = constant(value), value.node
        if tensor is None or others or dtype is tensor.dtype or node.role:
            continue
        if all(user in wanted for user in value.users):
            attrs = {**node.op.attrs, "dtype": dtype, "value": _converted(tensor, dtype)}
            _set_op(context, node, context.workspace.ops.get("Const", attrs))
            stored.add(node)
    return stored


def _converted(tensor: Tensor, dtype: DType) -> Tensor:
    """Round or widen a constant."""
    assert tensor.stored is not None
    with np.errstate(all="ignore"):
        return Tensor(dtype, tensor.shape, tensor.stored.astype(dtype.numpy))


class CastCache:
    """Builds each cast of a value once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: dict[tuple[Value, DType, Node | None], Value] = {}
        self._copied: dict[Node, None] = {}

    def remove_unread_constants(self) -> None:
        """Remove the constants whose readers all got converted copies."""
        for node in self._copied:
            if edits.is_unused(node) and not node.control_successors:
                self._context.graph.remove(node)

    def convert(self, value: Value, source: DType, target: DType, reader: Node | None) -> Value:
        """Cast a value. A buffer that gets overwritten is read no earlier than by `reader`."""
        late = reader if value.node.taints & Taint.MUTABLE else None
        if (value, target, late) not in self._made:
            self._made[value, target, late] = self._make(value, source, target, late)
        return self._made[value, target, late]

    def _make(self, value: Value, source: DType, target: DType, late: Node | None) -> Value:
        context, producer = self._context, value.node
        ops, name = context.workspace.ops, f"{producer.name}/to_{target}"
        tensor = constant(value)
        if tensor is not None and is_worth_copying(tensor):
            self._copied[producer] = None
            op = ops.constant(_converted(tensor, target))
            return edits.add(context, name, op, (), producer.controls, producer.device).outputs[0]
        op = ops.get("Cast", {"SrcT": source, "DstT": target})
        controls = edits.controls_for_read(context, late, value) if late else []
        return edits.add(context, name, op, [value], controls, producer.device).outputs[0]


def drop_no_op_casts(context: Context, nodes: Iterable[Node]) -> None:
    """Bypass those of the nodes that now cast a type to itself."""
    for node in nodes:
        if node.alive and is_no_op_cast(node.op):
            edits.replace_with_value(context, node, node.inputs[0])
