"""Keeps a CPU's fused kernels on the CPU.

Where there is a GPU, TensorFlow puts an unplaced node there, and its kernel refuses most fusions.
"""

from __future__ import annotations

from collections import defaultdict
from typing import cast

from graphwright.ir import Node
from graphwright.ops.fused import Fused
from graphwright.ops.tables.kernels import HOST, host_of, kind_of
from graphwright.rewrite import Context, edits

_PLACED = "_placed_for_kernel"
"""Marks a node whose device was chosen here, so that unfusing can take it back."""


def bound_by_colocation(context: Context) -> set[Node]:
    """The nodes that colocation may take off the target, as it overrides their own device."""
    if bound_by_colocation in context.cache:
        return cast("set[Node]", context.cache[bound_by_colocation])
    nodes, groups = context.graph.nodes, defaultdict[str, list[Node]](list)
    for node in nodes.values():
        for entry in node.op.colocation_groups:
            groups[entry.removeprefix("loc:@")].append(node)
    # An unplaced group goes to a GPU if there is one.
    on_target = ("gpu", None) if context.target.is_accelerator else ("cpu",)
    bound = context.cache[bound_by_colocation] = set[Node]()
    for leader, members in groups.items():
        group = {*members, nodes[leader]} if leader in nodes else set(members)
        if any(kind_of(node.device) not in on_target for node in group):
            bound |= group
    return bound


def place_on_cpu(context: Context) -> None:
    """Gives each fused node that names no kind of device the CPU of its task."""
    workspace = context.workspace
    # Each replica calls a function on a CPU of its own.
    if context.target.is_accelerator or (context.function and workspace.options.replicas > 1):
        return
    for node in list(context.graph.nodes.values()):
        if isinstance(node.op, Fused) and not kind_of(node.device):
            context.graph.set_device(node, host_of(node.device))
            edits.set_attrs(context, node, **{_PLACED: True})


def release(context: Context, fused: Node) -> None:
    """Undoes `place_on_cpu` for one node."""
    if fused.op.attrs.get(_PLACED):
        context.graph.set_device(fused, fused.device.removesuffix(HOST))
        edits.set_attrs(context, fused, **{_PLACED: None})
