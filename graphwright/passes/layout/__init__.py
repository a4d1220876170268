"""Gives convolutions the data format that their device needs, with the fewest transposes.

`policy` says what each op wants, `moves` how a node works in the other layout, `regions` which
nodes will, and `rewriting` makes it so. That happens once for each direction and rank.
"""

from __future__ import annotations

from graphwright.passes.layout.policy import Policy
from graphwright.rewrite import Context


def run(context: Context) -> None:
    """Convert the graph, if any node is in the wrong layout or is a layout's Transpose."""
    policy = Policy(context.workspace)
    if any(candidates := policy.candidates(context.graph)):
        # Most graphs have none, and the imports take longer than the rest of this pass.
        from graphwright.passes.layout.driver import convert

        convert(context, policy, *candidates)
