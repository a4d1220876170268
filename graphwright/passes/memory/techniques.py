"""Which of scheduling, recomputing and swapping the config allows the memory pass."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.ir import Node, Op
from graphwright.ops.tables import kernels
from graphwright.protos.rewriter_config_pb2 import RewriterConfig as Level
from graphwright.rewrite import EXACT, Context, declare

RECOMPUTE = declare("recompute", EXACT, "A tensor is computed again later, and not kept.")
SWAP = declare("swap", EXACT, "A tensor waits in host memory until it is needed.")
SCHEDULE = declare(
    "schedule", EXACT, "Control dependencies enforce an order that needs less memory."
)
RECOMPUTE_HINT, SWAP_HINT = "_recompute_hint", "_swap_to_host"
_BACKWARD_SCOPES = ("gradients/", "gradient_tape/")


def has_hint(op: Op) -> bool:
    """Whether the graph's author asked for this op to be recomputed, or its operands swapped."""
    return RECOMPUTE_HINT in op.attrs or SWAP_HINT in op.attrs


class Techniques(NamedTuple):
    """What the memory pass may do in one graph."""

    recomputes_hinted: bool
    swaps_hinted: bool
    recomputes: bool
    swaps: bool
    schedules: bool
    has_limit: bool
    """The user gave one, so anything may be recomputed, and no more than it takes."""
    unprompted: bool
    """Whether to lower a peak that fits already."""
    lowers_peak: bool
    scope: str
    device: str | None

    @classmethod
    def of(cls, context: Context) -> Techniques:
        """Read them from the options and the config."""
        workspace = context.workspace
        options, level = workspace.options, workspace.options.config.memory_optimization
        has_limit = options.memory_limit is not None
        # The pass can run under NO_MEM_OPT only because `optimizers` lists it.
        is_default = level in (Level.DEFAULT_MEM_OPT, Level.NO_MEM_OPT)
        is_all = level == Level.HEURISTICS or (is_default and has_limit)
        recomputes = is_all or level == Level.RECOMPUTATION_HEURISTICS
        swaps = is_all or is_default or level == Level.SWAPPING_HEURISTICS
        schedules = is_all or is_default or level == Level.SCHEDULING_HEURISTICS
        is_manual = level == Level.MANUAL
        # A swap has no gradient, and XLA has no kernel for it.
        is_trained = workspace.reloadable and workspace.keep_gradients
        may_swap = not (is_trained or context.is_compiled()) and context.allows(SWAP)
        may_recompute = context.allows(RECOMPUTE)
        knows_device = context.target.is_accelerator or options.hardware is not None
        return cls(
            recomputes_hinted=(recomputes or is_manual) and may_recompute,
            swaps_hinted=(swaps or is_manual) and may_swap,
            recomputes=recomputes and may_recompute,
            swaps=swaps and may_swap,
            schedules=schedules and context.allows(SCHEDULE),
            has_limit=has_limit,
            unprompted=not has_limit and not is_default and (recomputes or schedules),
            lowers_peak=not is_manual and (has_limit or knows_device or not is_default),
            scope=options.config.memory_optimizer_target_node_name_scope,
            device=context.target.device,
        )

    def is_backward(self, node: Node) -> bool:
        """Whether a node's name puts it in the backward pass."""
        scopes = (self.scope,) if self.scope else _BACKWARD_SCOPES
        return any(f"/{scope}" in f"/{node.name}" for scope in scopes)

    def is_on_gpu(self, node: Node) -> bool:
        """Whether a node is sure to run on a GPU."""
        kind = kernels.kind_of(node.device) or self.device
        return kind == "gpu" and self.device != "cpu" and kernels.has_kernel(node.op, "gpu")
