"""Gives nodes ops of other element types, and mends the edges whose ends then disagree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from graphwright.ir import DType, Node, Op, Role, Taint, Tensor, Value
from graphwright.rewrite import Context, Workspace, constant, edits

_COPIED_BYTES = 1024


def is_worth_copying(tensor: Tensor) -> bool:
    """Whether to store it in both types, if both are read. Otherwise it is cast."""
    return tensor.stored_bytes <= _COPIED_BYTES


def is_held(workspace: Workspace, node: Node) -> bool:
    """A custom gradient's node stays, but its type is fixed only if that gradient was saved."""
    op, role = node.op, node.role | workspace.role_of(node.op)
    if op.name == "IdentityN" and role == Role.PINNED and not workspace.reloadable:
        others = {key: value for key, value in op.attrs.items() if key != "_gradient_op_type"}
        return bool(workspace.role_of(workspace.ops.get(op.name, others)))
    return bool(role & Role.OPAQUE)


def is_idle_cast(op: Op) -> bool:
    return op.name == "Cast" and op.attr("SrcT") is op.attr("DstT")


def retype(context: Context, changes: Mapping[Node, Op]) -> None:
    outputs = [value for node in changes for value in node.outputs]
    readers = dict.fromkeys((*changes, *(user for value in outputs for user in value.users)))
    # An unknown op says nothing of its types, so these are taken from its neighbours.
    had = {node: node.op.input_dtypes or [v.dtype for v in node.inputs] for node in readers}
    wanted = {
        node: changes[node].input_dtypes if node in changes else had[node] for node in readers
    }
    for node, op in changes.items():
        set_op(context, node, op)
    stored = _store_constants(context, wanted)
    converter = Converter(context)
    for node in readers:
        inputs = list(node.inputs)
        for position, (value, dtype) in enumerate(zip(inputs, wanted[node], strict=True)):
            is_changed = value.node in changes or value.node in stored
            found = (value.dtype if is_changed else had[node][position]).base
            if found is not dtype.base:
                is_fresh = value.node in changes
                inputs[position] = converter.convert(
                    value, found, dtype, None if is_fresh else node
                )
        if inputs != node.inputs:
            context.graph.set_inputs(node, inputs)
    converter.remove_unread_constants()


def set_op(context: Context, node: Node, op: Op) -> None:
    context.graph.set_op(node, op, node.extras)
    for value in node.outputs:
        value.type = value.type._replace(dtype=value.dtype)


def _store_constants(context: Context, wanted: Mapping[Node, Iterable[DType]]) -> set[Node]:
    """Those that are now read in one other type change in place."""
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
            attrs = {**node.op.attrs, "dtype": dtype, "value": converted(tensor, dtype)}
            set_op(context, node, context.workspace.ops.get("Const", attrs))
            stored.add(node)
    return stored


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    assert tensor.stored is not None
    with np.errstate(all="ignore"):
        return Tensor(dtype, tensor.shape, tensor.stored.astype(dtype.numpy))


class Converter:
    """Makes each conversion of a value once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: dict[tuple[Value, DType, Node | None], Value] = {}
        self._copied: dict[Node, None] = {}

    def remove_unread_constants(self) -> None:
        for node in self._copied:
            if edits.is_unused(node) and not node.control_successors:
                self._context.graph.remove(node)

    def convert(self, value: Value, source: DType, target: DType, reader: Node | None) -> Value:
        """A buffer that gets overwritten is read no earlier than `reader` would have read it."""
        late = reader if value.node.taints & Taint.MUTABLE else None
        if (value, target, late) not in self._made:
            self._made[value, target, late] = self._make(value, source, target, late)
        return self._made[value, target, late]

    def _make(self, value: Value, source: DType, target: DType, late: Node | None) -> Value:
        context, maker = self._context, value.node
        ops, name = context.workspace.ops, f"{maker.name}/to_{target}"
        tensor = constant(value)
        if tensor is not None and is_worth_copying(tensor):
            self._copied[maker] = None
            op = ops.constant(converted(tensor, target))
            return edits.add(context, name, op, (), maker.controls, maker.device).outputs[0]
        op = ops.get("Cast", {"SrcT": source, "DstT": target})
        waits = edits.controls_for_read(context, late, value) if late else []
        return edits.add(context, name, op, [value], waits, maker.device).outputs[0]


def drop_idle_casts(context: Context, nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.alive and is_idle_cast(node.op):
            edits.replace_with_value(context, node, node.inputs[0])
