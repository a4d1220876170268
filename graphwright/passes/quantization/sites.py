"""Names the values that may be quantized, so that their statistics can be found again.

A name follows from the weights of the nearest layers, and not from any node's own. So it holds
after further rewrites, and for each signature's copy of a layer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from graphwright.analysis.calibration import Calibration, Statistics
from graphwright.ir import Graph, Node, Value
from graphwright.ops.joining import Concatenation
from graphwright.ops.pooling import AvgPool, Pool
from graphwright.passes.quantization import layers
from graphwright.passes.quantization.layers import Layer
from graphwright.rewrite import constant

_MOST_AVERAGED = 9
"""The mean of more values is too fine for their levels."""


def moved_operands(node: Node) -> list[Value]:
    """List the images that a node pools, pads or joins, if it could do so on their levels."""
    op = node.op
    shape = node.outputs[0].type.shape if node.outputs else None
    if len(shape or ()) != 4 or not shape or not isinstance(shape[-1], int):
        return []
    if not layers.is_free(node) or op.is_channels_first:
        return []
    if op.name == "ConcatV2" and isinstance(op, Concatenation):
        return node.inputs[:-1] if node.inputs[-1].type.ints in ((3,), (-1,)) else []
    if op.name == "Pad":
        pads = constant(node.inputs[1])
        return node.inputs[:1] if pads and not pads.array[-1].any() else []
    if isinstance(op, Pool) and not op.is_backward and op.padding != "EXPLICIT":
        window = op.window()
        is_fine = window and isinstance(op, AvgPool) and window[0] * window[1] > _MOST_AVERAGED
        return node.inputs if window and not is_fine else []
    return []


class Sites:
    """The layers of a graph, the nodes that could move their levels, and the values of both."""

    def __init__(self, graph: Graph, calibration: Calibration) -> None:
        self.calibration = calibration
        self.order = graph.ordered()
        self.layers, self.obstacles = layers.find(graph)
        self.movers: dict[Node, list[Value]] = {}
        self.values: dict[Hashable, list[Value]] = defaultdict(list)
        """By name. Layers that share their weights share their statistics."""
        self._names: dict[Value, list[Hashable]] = defaultdict(list)
        numbers: dict[Value, int] = {}
        for layer in self.layers:
            numbers[layer.result] = number = self._number(layer.weights)
            self._name(number, layer.x, layer.result, layer.residual, layer.branch)
        for node in self.order:
            operands = moved_operands(node)
            if any(x in numbers for x in operands):
                self.movers[node] = operands
                parts = ((numbers.get(x), (x.type.shape or (None,))[-1]) for x in operands)
                number = self._number((node.op.name, *parts))
                numbers[node.outputs[0]] = number
                self._name(number, node.outputs[0], *operands)

    def _number(self, key: Hashable) -> int:
        return self.calibration.numbers.setdefault(key, len(self.calibration.numbers))

    def _name(self, number: int, *values: Value | None) -> None:
        for place, value in enumerate(values):
            if value is not None:
                self.values[number, place].append(value)
                self._names[value].append((number, place))

    def statistics(self, value: Value) -> Statistics | None:
        """Find what the samples have shown of a value, unless nothing, or that it is not finite."""
        found = filter(None, map(self.calibration.statistics.get, self._names[value]))
        return next((each for each in found if each.is_finite), None)

    def __getitem__(self, value: Value) -> Statistics:
        found = self.statistics(value)
        assert found is not None, value
        return found

    def is_calibrated(self, layer: Layer) -> bool:
        """Whether all its values have statistics, which show no channels in groups."""
        values = layer.x, layer.result, layer.residual, layer.branch
        is_complete = all(self.statistics(value) for value in values if value)
        return is_complete and len(self[layer.x].mean) == layer.filters.shape[1]
