"""Keeps work on small tensors that are in host memory anyway, such as shapes, on the host."""

from __future__ import annotations

import re

from graphwright.ir import Argument, Effect, Node, Role, Value, dtypes
from graphwright.ops.collectives import ClusterBoundary
from graphwright.ops.runtime import TpuOp
from graphwright.ops.tables import kernels
from graphwright.rewrite import EXACT, Context, declare

PIN_TO_HOST = declare(
    "pin_to_host", EXACT, "Work on small tensors that are in host memory is placed on the CPU."
)
_MAX_ELEMENTS = 64
_SMALL_TYPES = (dtypes.INT32, dtypes.INT64, dtypes.FLOAT32)
_TASK = re.compile(r"/?(?:job|replica|task):[^/]*")


def run(context: Context) -> None:
    """Place on the CPU each small op whose operands are all in host memory."""
    order = context.graph.ordered()
    if not context.allows(PIN_TO_HOST):
        return
    may_have_gpu = context.target.device in (None, "gpu")
    if not may_have_gpu or any(node.op.is_written_as(TpuOp, ClusterBoundary) for node in order):
        context.workspace.warn("pin_to_host_optimization has no effect: it is for GPUs")
        return
    colocated = {group[5:] for node in order for group in node.op.colocation_groups}
    moved: dict[Node, str] = {}
    for node in order:
        if node.name not in colocated and _may_move(node):
            moved[node] = node.device
            context.graph.set_device(node, kernels.host_of(node.device))
    for node in list(moved):
        # A constant that a GPU reads is copied there once, but one on the host at every run.
        if not node.inputs and not _is_wanted_on_host(node):
            context.graph.set_device(node, moved.pop(node))
    if moved:
        context.record(PIN_TO_HOST, *moved)


def _may_move(node: Node) -> bool:
    op = node.op
    if op.effect is not Effect.NONE or op.functions or not node.outputs or "_class" in op.attrs:
        return False
    is_for_gpu = kernels.kind_of(node.device) == "gpu" or not _TASK.sub("", node.device)
    if not is_for_gpu or node.role & Role.OPAQUE or not kernels.has_kernel(op, "cpu"):
        return False
    return all(map(_is_small, (*node.inputs, *node.outputs))) and all(map(_is_on_host, node.inputs))


def _is_small(value: Value) -> bool:
    size = value.type.size
    is_short = value.dtype in _SMALL_TYPES and isinstance(size, int) and size <= _MAX_ELEMENTS
    return is_short or value.dtype is dtypes.STRING


def _is_on_host(value: Value) -> bool:
    signature = value.node.op.signature
    return signature is not None and _host_ports(value.node, signature.outputs)[value.index]


def _is_wanted_on_host(constant: Node) -> bool:
    return all(
        user.op.signature is not None and _host_ports(user, user.op.signature.inputs)[position]
        for user in constant.readers()
        for position, value in enumerate(user.inputs)
        if value.node is constant
    )


def _host_ports(node: Node, arguments: tuple[Argument, ...]) -> list[bool]:
    """Say for each input or output of a node whether it is in host memory."""
    op = node.op
    assert op.signature is not None
    kernel = None if kernels.kind_of(node.device) == "cpu" else kernels.kernel(op, "gpu")
    attrs = {**op.signature.defaults, **op.attrs}
    # Without a GPU kernel, a node runs on the CPU. A call runs wherever its function does.
    return [
        not op.functions and (kernel is None or argument.name in kernel.host_arguments)
        for argument in arguments
        for _ in range(argument.count(attrs))
    ]
