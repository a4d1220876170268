"""Imitates rounding errors, to find how far they move each element of a result.

An element that is small because large terms cancelled moves as far as those terms do. One that is
small in its own right, such as a probability, moves little. Nothing else tells them apart.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphwright.ir import Array, Graph, Module, Node, Tensor
from graphwright.ops import OpTable
from graphwright.ops.binary import Add
from graphwright.ops.sources import Const
from graphwright.verification.comparison import is_inexact
from graphwright.verification.tolerances import Precision


class Perturbation:
    """One draw of errors, of the size that this precision makes."""

    def __init__(self, precision: Precision, seed: int) -> None:
        self._precision, self._draw = precision, np.random.default_rng(seed)
        # A sum may be an exponent or a size, which must stay whole, so most draws leave sums alone.
        self._scales_results = seed % 3 == 0

    def arrays(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Perturb feeds or variables."""
        return {name: self._array(x) for name, x in arrays.items()}

    def constants(self, module: Module, ops: OpTable) -> None:
        """Perturb a module's constants, in its functions too."""
        for graph in module.graphs():
            for node in list(graph.nodes.values()):
                if isinstance(node.op, Const):
                    self._constant(graph, node, node.op.value, ops)
                elif self._scales_results and _rounds_beside_a_constant(node):
                    self._result(graph, node, ops)

    def _array(self, x: Array) -> Array:
        # Whole numbers are exact, and may be masks, exponents, sizes or indices.
        if not is_inexact(x) or not x.ndim or np.array_equal(x.real, np.rint(x.real)):
            return x
        errors = self._draw.random(x.shape, np.float32) * 2 - 1
        errors *= self._precision.perturbation
        with np.errstate(all="ignore"):
            is_weight = self._precision.is_fixed_point and x.ndim > 1
            changed = (x + errors * (np.abs(x).max() if is_weight else x)).astype(x.dtype)
        return np.where(np.isfinite(changed), changed, x)

    def _constant(self, graph: Graph, node: Node, value: Tensor, ops: OpTable) -> None:
        if value.is_readable and not value.is_compact:
            array = value.array
            if (changed := self._array(array)) is not array:
                graph.set_op(node, ops.get("Const", {**node.op.attrs, "value": Tensor.of(changed)}))

    def _result(self, graph: Graph, node: Node, ops: OpTable) -> None:
        """Scale what the node's readers see. It shrinks, so that a probability stays one."""
        value = node.outputs[0]
        readers = list(value.users)
        factor = Tensor.of(1 - self._precision.perturbation * self._draw.random(), value.dtype)
        # The control edge keeps the constant in the node's loop frame.
        scale = graph.add(f"{node.name}/error", ops.constant(factor), (), [node], node.device)
        multiply, operands = ops.get("Mul", {"T": value.dtype}), [value, *scale.outputs]
        scaled = graph.add(f"{node.name}/perturbed", multiply, operands, (), node.device).outputs[0]
        for reader in readers:
            graph.replace_input(reader, value, scaled)


def _rounds_beside_a_constant(node: Node) -> bool:
    """Whether a change of `x` does not show the error, as in `1 - sigmoid(x)` and `log(1 + x)`."""
    is_sum = isinstance(node.op, Add) or node.op.name == "Sub"
    has_offset = is_sum and sum(isinstance(x.node.op, Const) for x in node.inputs) == 1
    is_float = bool(node.op.output_dtypes) and node.outputs[0].dtype.is_float
    return is_float and (has_offset or node.op.saturates)
