"""Makes all devices start their collectives in one order, as NCCL requires."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright.analysis import collectives
from graphwright.analysis.reachability import needed_by
from graphwright.ir import Node
from graphwright.ops.collectives import Collective
from graphwright.rewrite import Context, edits

_CHAINED = "_graphwright_chained"
"""On a collective whose control inputs from other collectives only set this order."""


def chain(context: Context) -> None:
    """Chain collectives with control edges: only those of the same fetches, so none runs more."""
    graph = context.graph
    order = graph.ordered()
    found, fetches = collectives.instances(order), needed_by(order)
    position = {node: i for i, node in enumerate(collectives.Contracted(order, found).order)}
    last: dict[int, list[Node]] = {}
    for instance in sorted(found, key=lambda instance: position[instance.members[0]]):
        members = instance.members
        for node, previous in zip(members, last.get(fetches[members[0]], ()), strict=False):
            if not any(isinstance(control.op, Collective) for control in node.controls):
                edits.set_attrs(context, node, **{_CHAINED: True})
                graph.add_controls(node, [previous])
        last[fetches[members[0]]] = members


def unchain(context: Context, nodes: Iterable[Node]) -> bool:
    """Undo `chain`, and say whether there was anything to undo."""
    chained = [node for node in nodes if node.op.attrs.get(_CHAINED)]
    for node in chained:
        edits.set_attrs(context, node, **{_CHAINED: None})
        others = [control for control in node.controls if not isinstance(control.op, Collective)]
        context.graph.set_controls(node, others)
    return bool(chained)
