"""Resolves control flow whose outcome is known, and moves invariant work out of loops."""

from graphwright.passes.loops import (
    dead_branches,
    frame_invariants,
    functional,
    idle_frames,
    recurrent,
    stacks,
    while_invariants,
)
from graphwright.rewrite import Context


def run(context: Context) -> None:
    names = {op.name for op in {node.op for node in context.graph.nodes.values()}}
    if not names.isdisjoint(("Switch", "RefSwitch")):
        if context.allows("remove_dead_branch"):
            dead_branches.remove(context)
        if context.allows("skip_loop"):
            idle_frames.remove(context)
        if context.fired:
            dead_branches.relax_guards(context)
        if context.allows("hoist_invariant"):
            frame_invariants.hoist(context)
    if stacks.PUSH in names and context.allows("remove_unpopped_push"):
        stacks.remove_unpopped_pushes(context)
    if context.workspace.module.functions:
        functional.resolve(context)
        recurrent.rewrite(context)
        if context.allows("hoist_invariant"):
            while_invariants.hoist(context)
