"""Lowers a graph's peak memory by scheduling, recomputing and swapping to the host.

`ordering` finds a schedule that needs little memory. `driver` or `hints` add the steps that evict
and restore tensors, `steps` builds those, and `control_edges` holds TensorFlow to the schedule.
"""

from __future__ import annotations

from graphwright.ir import Node
from graphwright.ops.sources import Swap
from graphwright.ops.tables import kernels
from graphwright.passes.memory.techniques import Techniques, has_hint
from graphwright.rewrite import EXACT, Context, declare, edits

REMOVE_SWAP = declare("remove_swap", EXACT, "A swap goes on a CPU, which has no kernel for it.")


def run(context: Context) -> None:
    """Remove swaps that cannot run, and lower the peak if hints or the config ask for it."""
    techniques, nodes = Techniques.of(context), context.graph.nodes.values()
    ops = {node.op for node in nodes}
    if any(isinstance(op, Swap) for op in ops):
        _drop_swaps_on_cpu(context, list(nodes))
    has_hints = any(map(has_hint, ops))
    if has_hints or techniques.lowers_peak:
        # By default there is nothing to do, and the imports take longer than the rest of this pass.
        from graphwright.passes.memory.driver import save_memory

        save_memory(context, techniques, has_hints)


def _drop_swaps_on_cpu(context: Context, nodes: list[Node]) -> None:
    for node in nodes:
        is_on_cpu = "cpu" in (context.target.device, kernels.kind_of(node.device))
        if isinstance(node.op, Swap) and is_on_cpu and node.alive and context.allows(REMOVE_SWAP):
            edits.replace_with_value(context, node, node.inputs[0])
            context.record(REMOVE_SWAP, node)
