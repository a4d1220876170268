"""Resolves control flow whose outcome is known, and moves invariant work out of loops."""

from graphwright.passes.loops import (
    dead_branches,
    frame_invariants,
    functional,
    idle_frames,
    stacks,
    while_invariants,
)
from graphwright.rewrite import Context


def run(context: Context) -> None:
    names = {op.name for op in {node.op for node in context.graph.nodes.values()}}
    if not names.isdisjoint(("Switch", "RefSwitch")):
        dead_branches.remove(context)
        idle_frames.remove(context)
        if context.fired:
            dead_branches.relax_guards(context)
        frame_invariants.hoist(context)
    if stacks.PUSH in names:
        stacks.remove_unpopped_pushes(context)
    if context.workspace.module.functions:
        functional.resolve(context)
        while_invariants.hoist(context)
