"""What the memory pass aims for, and what the config lets it do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from graphwright.analysis import guesses
from graphwright.analysis.cost import CostModel, Estimate
from graphwright.ir import Node, TensorType
from graphwright.ops.sources import Placeholder
from graphwright.ops.traits import kernels
from graphwright.ops.traits.costs import MOST, Types
from graphwright.options import Options
from graphwright.passes.memory import steps
from graphwright.protos.rewriter_config_pb2 import RewriterConfig as Level
from graphwright.rewrite import Context

_USABLE = 0.8
"""Of a device's memory. The rest goes to kernels' work space and to fragmentation."""
_TYPICAL_SIZE = 64
_BACKWARD_SCOPES = ("gradients/", "gradient_tape/")


@dataclass(frozen=True)
class Means:
    recomputes_hinted: bool
    swaps_marked: bool
    recomputes: bool
    swaps: bool
    schedules: bool
    has_limit: bool
    """The user gave one, so anything may be recomputed, and no more than it takes."""
    unprompted: bool
    """Whether to lower a peak that fits already."""
    looks_at_the_peak: bool
    scope: str
    device: str | None

    @classmethod
    def of(cls, context: Context) -> Means:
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
        may_swap = not (is_trained or context.is_compiled()) and context.allows(steps.SWAP)
        may_recompute = context.allows(steps.RECOMPUTE)
        knows_device = context.target.is_accelerator or options.hardware is not None
        return cls(
            recomputes_hinted=(recomputes or is_manual) and may_recompute,
            swaps_marked=(swaps or is_manual) and may_swap,
            recomputes=recomputes and may_recompute,
            swaps=swaps and may_swap,
            schedules=schedules and context.allows(steps.SCHEDULE),
            has_limit=has_limit,
            unprompted=not has_limit and not is_default and (recomputes or schedules),
            looks_at_the_peak=not is_manual and (has_limit or knows_device or not is_default),
            scope=options.config.memory_optimizer_target_node_name_scope,
            device=context.target.device,
        )

    def is_backward(self, node: Node) -> bool:
        scopes = (self.scope,) if self.scope else _BACKWARD_SCOPES
        return any(f"/{scope}" in f"/{node.name}" for scope in scopes)

    def is_on_gpu(self, node: Node) -> bool:
        kind = kernels.kind_of(node.device) or self.device
        return kind == "gpu" and self.device != "cpu" and kernels.has_kernel(node.op, "gpu")


class _Share(NamedTuple):
    """What a function is called with, and the memory that its callers leave it."""

    arguments: Types
    room: int


class Goal:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._options: Options = context.workspace.options
        self._shares: dict[str, _Share] = context.workspace.cache.setdefault(Goal, {})
        self._share: _Share | None = (
            self._shares.get(context.function.name) if context.function else None
        )
        self._model = CostModel(context.workspace.module, context.target.hardware)

    def estimate(self) -> Estimate:
        graph, function = self._context.graph, self._context.function
        if function is None:
            usage = self._context.workspace.usage
            results = [graph.nodes[name] for name in usage.results if name in graph.nodes]
            # A fed inner node counts as computed, so that the order holds all that it follows.
            given = {graph.nodes.get(name): types for name, types in usage.inputs.items()}
            inputs = {n: types for n, types in given.items() if n and isinstance(n.op, Placeholder)}
        else:
            results = [*function.results, *function.control_results]
            known = [node.outputs[0].type for node in function.arguments]
            pairs = zip(
                function.arguments, self._share.arguments if self._share else known, strict=True
            )
            inputs = {node: [argument] for node, argument in pairs}
        if self._options.memory_limit is None:
            inputs = {node: list(map(_with_typical_sizes, types)) for node, types in inputs.items()}
        return self._model.estimate(graph, results, inputs)

    def limit(self, estimate: Estimate) -> int:
        if self._share:
            return self._share.room
        if self._options.memory_limit is not None:
            return self._options.memory_limit
        inputs = self._context.workspace.usage.inputs.values()
        if any(known != _with_typical_sizes(known) for types in inputs for known in types):
            return MOST  # A guess cannot show that the device is too small.
        return int(_USABLE * self._context.target.hardware.memory_bytes - estimate.parameter_bytes)

    def share_with_functions(self, estimate: Estimate) -> None:
        liveness, limit = estimate.liveness, self.limit(estimate)
        for node, in_use in zip(liveness.order, liveness.profile, strict=True):
            inside = max(estimate.scratch.get(node, 0), liveness.allocated_by(node))
            for name in node.op.functions:
                if (arguments := self._model.arguments.get(name)) is not None:
                    known = self._shares.get(name)
                    room = max(0, min(limit - in_use + inside, known.room if known else MOST))
                    self._shares[name] = _Share(arguments, room)


def _with_typical_sizes(known: TensorType) -> TensorType:
    """With a batch of 1, a graph's activations would seem to matter less than its weights."""
    return guesses.with_sizes(known, _TYPICAL_SIZE)
