"""How much memory a graph needs, and how much it may use."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.analysis import guesses
from graphwright.analysis.cost import CostModel, Estimate
from graphwright.config.options import Options
from graphwright.ir import TensorType
from graphwright.ir.sizes import MOST, Types
from graphwright.ops.sources import Placeholder
from graphwright.rewrite import Context

_USABLE = 0.8
"""Of a device's memory. The rest goes to kernels' work space and to fragmentation."""
_TYPICAL_SIZE = 64


class _CalleeBudget(NamedTuple):
    """What a function is called with, and the memory that its callers leave it."""

    arguments: Types
    room: int


class Budget:
    """The memory limit of one graph: the user's, the device's, or what its callers leave."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._options: Options = context.workspace.options
        self._callees: dict[str, _CalleeBudget] = context.workspace.cache.setdefault(Budget, {})
        function = context.function
        self._own: _CalleeBudget | None = self._callees.get(function.name) if function else None
        self._model = CostModel(context.workspace.module, context.target.hardware)

    def estimate(self) -> Estimate:
        """Estimate the graph as it now stands."""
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
            arguments = self._own.arguments if self._own else known
            inputs = {n: [known] for n, known in zip(function.arguments, arguments, strict=True)}
        if self._options.memory_limit is None:
            inputs = {node: list(map(_with_typical_sizes, types)) for node, types in inputs.items()}
        return self._model.estimate(graph, results, inputs)

    def limit(self, estimate: Estimate) -> int:
        """Give the bytes that feeds and intermediate results may take."""
        if self._own:
            return self._own.room
        if self._options.memory_limit is not None:
            return self._options.memory_limit
        inputs = self._context.workspace.usage.inputs.values()
        if any(known != _with_typical_sizes(known) for types in inputs for known in types):
            return MOST  # A guess cannot show that the device is too small.
        return int(_USABLE * self._context.target.hardware.memory_bytes - estimate.parameter_bytes)

    def pass_to_callees(self, estimate: Estimate) -> None:
        """Record for each called function its argument types and the memory that is left for it."""
        liveness, limit = estimate.liveness, self.limit(estimate)
        for node, in_use in zip(liveness.order, liveness.profile, strict=True):
            inside = max(estimate.scratch.get(node, 0), liveness.allocated_by(node))
            for name in node.op.functions:
                if (arguments := self._model.arguments.get(name)) is not None:
                    known = self._callees.get(name)
                    room = max(0, min(limit - in_use + inside, known.room if known else MOST))
                    self._callees[name] = _CalleeBudget(arguments, room)


def _with_typical_sizes(known: TensorType) -> TensorType:
    """With a batch of 1, a graph's activations would seem to matter less than its weights."""
    return guesses.with_sizes(known, _TYPICAL_SIZE)
