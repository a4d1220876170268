"""Estimates how much an error in each channel of a value matters, from its readers backwards.

Squared errors pass through a layer as its squared weights say, and through a Relu as often as it is
active. Where a value becomes a float, they count relative to its variance.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import numpy as np

from graphwright.ir import Array, Node, Value
from graphwright.passes.quantization.layers import Layer
from graphwright.passes.quantization.sites import Sites

_LEAST_ACTIVITY = 0.05
"""Other inputs may wake a channel that the samples leave silent."""
_UNMIXED = np.array([[1], [0]])


def importance_of(
    sites: Sites,
    layers: Sequence[Layer],
    made: Container[Value],
    movers: Mapping[Node, list[Value]],
) -> dict[Value, Array]:
    """Give each value that is held in 8 bits two rows: `Demand.importance` and `Demand.mixing`."""
    found: dict[Value, Array] = {}
    ends = {layer.nodes[-1]: layer for layer in layers}
    narrow = {*movers, *(node for layer in layers for node in layer.nodes)}

    def add(value: Value, amounts: Array) -> None:
        found[value] = found.get(value, 0) + amounts

    def complete(value: Value) -> Array:
        variance = sites[value].variance
        is_read_wide = not value.users or not narrow.issuperset(value.users)
        add(value, _UNMIXED * np.full_like(variance, is_read_wide / (variance.sum() or 1)))
        return found[value]

    for node in reversed(sites.order):
        if operands := movers.get(node):
            cuts = np.cumsum([len(sites[x].mean) for x in operands[:-1]], dtype=int)
            for x, part in zip(operands, np.split(complete(node.outputs[0]), cuts, 1), strict=True):
                add(x, part)
        elif (layer := ends.get(node)) and layer.result in made:
            of_sum = complete(layer.result)[0]
            if layer.bounds[0] == 0:
                of_sum = of_sum * np.maximum(sites[layer.result].share_above_least, _LEAST_ACTIVITY)
            for other in filter(None, (layer.residual, layer.branch)):
                add(other, _UNMIXED * of_sum)
            add(layer.x, _through(layer, of_sum))
        elif layer:
            own = _through(layer, np.ones(1))
            add(layer.x, own / (own[0] @ sites[layer.x].variance or 1))
    return found


def _through(layer: Layer, of_result: Array) -> Array:
    filters = layer.filters
    by_output = np.resize(
        of_result * layer.gain**2, filters.shape[1 if layer.is_depthwise else 2 :]
    )
    spelling, most = "tio,tio,io->i" if layer.is_depthwise else "tio,tio,o->i", by_output.max() or 1
    squares = np.einsum(spelling, filters, filters, (by_output / most).astype(np.float32)) * most
    return np.array([squares, squares * (not layer.is_depthwise)])
