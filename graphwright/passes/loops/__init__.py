"""Resolves control flow whose outcome is known, and moves invariant work out of loops."""

from graphwright.passes.loops import (
    dead_branches,
    first_test,
    frame_invariants,
    functional,
    idle_frames,
    movable,
    recurrent,
    stacks,
    while_invariants,
)
from graphwright.rewrite import Context


def run(context: Context) -> None:
    names = {op.name for op in {node.op for node in context.graph.nodes.values()}}
    if not names.isdisjoint(("Switch", "RefSwitch")):
        if context.allows(dead_branches.REMOVE_DEAD_BRANCH):
            dead_branches.remove(context)
        if context.allows(first_test.SKIP_LOOP):
            idle_frames.remove(context)
        if context.fired:
            dead_branches.relax_taints(context)
        if context.allows(movable.HOIST_INVARIANT):
            frame_invariants.hoist(context)
    if stacks.PUSH in names and context.allows(stacks.REMOVE_UNPOPPED_PUSH):
        stacks.remove_unpopped_pushes(context)
    if context.workspace.module.functions:
        functional.resolve(context)
        recurrent.rewrite(context)
        if context.allows(movable.HOIST_INVARIANT):
            while_invariants.hoist(context)
