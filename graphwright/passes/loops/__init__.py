"""Resolves control flow whose outcome is known, and moves invariant work out of loops."""

from graphwright.passes.loops import dead_branches, functional, invariants, stacks
from graphwright.rewrite import Context


def run(context: Context) -> None:
    if any(node.op.effect or node.op.functions for node in context.graph.nodes.values()):
        dead_branches.remove(context)
        functional.call_chosen_branches(context)
        functional.skip_idle_loops(context)
        stacks.remove_unpopped_pushes(context)
        invariants.hoist(context)
