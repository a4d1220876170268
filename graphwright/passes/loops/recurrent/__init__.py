"""Speeds up While loops that run a recurrent layer with constant weights over a sequence."""

from __future__ import annotations

from graphwright.ops.control_flow import While
from graphwright.passes.loops.recurrent import blocks, projections
from graphwright.passes.loops.recurrent.loop import Loop
from graphwright.passes.loops.while_invariants import copyable_functions
from graphwright.rewrite import Context


def rewrite(context: Context) -> None:
    """Give each recurrent loop a block kernel, or else hoist its input projection."""
    # Python's gradient of a reloaded While relies on the layout of its loop variables.
    if context.workspace.reloadable and context.may_be_differentiated:
        return
    for node in [node for node in context.graph.ordered() if isinstance(node.op, While)]:
        context.check_time()
        if functions := copyable_functions(context, node):
            loop = Loop(context, node, *functions)
            if not blocks.use_kernel(loop):
                projections.hoist(loop)
