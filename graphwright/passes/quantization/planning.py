"""Decides which values are held in 8 bits, and on which grids."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from graphwright.analysis import cuts
from graphwright.analysis.calibration import Statistics
from graphwright.analysis.cuts import SINK, SOURCE, Net
from graphwright.analysis.traversal import closure
from graphwright.ir import Array, Node, Value
from graphwright.ir.sizes import nbytes
from graphwright.ops.families import Measurement
from graphwright.passes.quantization import ranges, weights
from graphwright.passes.quantization.importance import importance_of
from graphwright.passes.quantization.layers import Layer, trained_range
from graphwright.passes.quantization.ranges import Demand, Grid
from graphwright.passes.quantization.sites import Sites

_NARROW, _WIDE = SOURCE, SINK
_CONVERSION = 2**80
"""The weight of one conversion, beside which its bytes only settle ties."""
_FEWEST_WEIGHTS, _SLIGHT_SHARE = 2**13, 0.08
_FEWEST_ROWS = 256
"""Fewer say too little of a range, as those of a model's head do."""


class Plan:
    """The layers and the movers that work on levels, and the grid of each of their values."""

    def __init__(self, sites: Sites, layers: list[Layer], rounds_convolutions: bool) -> None:
        self._sites, self._rounds_convolutions = sites, rounds_convolutions
        products = {layer.node for layer in layers if not layer.convolution}
        self.made = {x.result: x for x in layers if x.convolution or self._is_inner(x, products)}
        """The results that layers give in 8 bits."""
        self.layers = [self._fitted(layer) for layer in layers]
        possible, zeros = self._possible_movers()
        self.movers = self._cut(possible)
        self._pinned = self._joined_zeros(zeros)
        if not rounds_convolutions:
            read = {x for operands in self.movers.values() for x in operands}
            read.update(x for layer in layers for x in (layer.x, layer.residual) if x)
            is_needed = (x in read or y.residual or trained_range(x) for x, y in self.made.items())
            self.made = dict(itertools.compress(self.made.items(), is_needed))
            self.layers = [self._fitted(layer) for layer in self.layers]
        self._readers: dict[Value, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            self._readers[layer.x].append(layer)

    def unprofitable(self) -> list[Layer]:
        """List the small layers between floats, if they are a slight part of the weights.

        Converting their values, and starting one of oneDNN's kernels, takes longer than they do.
        """
        narrow = {*self.made, *(node.outputs[0] for node in self.movers)}
        alone = (x for x in self.layers if narrow.isdisjoint((x.x, x.result)))
        small = [x for x in alone if x.is_depthwise or x.weights.size < _FEWEST_WEIGHTS]
        own, whole = (sum(x.weights.size for x in each) for each in (small, self.layers))
        return small if own <= _SLIGHT_SHARE * whole else []

    def statistics(self, value: Value) -> Statistics:
        """Of a value that is held in 8 bits."""
        return self._sites[value]

    def rounded(self, layer: Layer, target: Grid | None) -> weights.Rounded:
        """Round a layer's weights, for a result on this grid or else in floats."""
        mean, covariances = self.statistics(layer.x).mean, self._sites.calibration.covariances
        source, covariance = self.grids[layer.x], covariances.get(layer.weights)
        return weights.round_layer(layer, source, target, mean, covariance)

    def _fitted(self, layer: Layer) -> Layer:
        return layer if layer.result in self.made else layer.in_floats(self.statistics(layer.x))

    @staticmethod
    def _is_inner(layer: Layer, products: set[Node]) -> bool:
        """A product's result stays a float, unless only further products read it."""
        users = layer.result.users
        return bool(users) and products.issuperset(users) and not layer.result.node.role

    def _zero(self, value: Value) -> int | None:
        if trained := trained_range(value):
            return trained.zero
        return 0 if self.statistics(value).extremes()[0].min() >= 0 else None

    def _possible_movers(self) -> tuple[dict[Node, list[Value]], dict[Value, int | None]]:
        """List them, and the zero points of their results.

        A concat's parts share a zero point. A residual's profile cannot follow from parts.
        """
        sites = self._sites
        summed = set(closure(self._residuals(), lambda x: sites.movers.get(x.node, ())))
        found, zeros = {}, dict[Value, int | None]()
        for node, operands in sites.movers.items():
            result = node.outputs[0]
            if not all(map(sites.statistics, (result, *operands))):
                continue
            own = {zeros[x] if x in zeros else self._zero(x) for x in operands}
            if len(operands) == 1 or (len(own) == 1 and result not in summed):
                found[node], zeros[result] = operands, own.pop()
        return found, zeros

    def _joined_zeros(self, zeros: dict[Value, int | None]) -> dict[Value, int]:
        """A concat's parts must keep the zero points on which it was admitted."""
        parts = (x for operands in self.movers.values() if len(operands) > 1 for x in operands)
        sources = closure(parts, lambda x: self.movers.get(x.node, ()))
        own = {x: zeros.get(x, self._zero(x)) for x in sources}
        return {x: ranges.MIDDLE if zero is None else zero for x, zero in own.items()}

    def _residuals(self) -> list[Value]:
        return [layer.residual for layer in self.layers if layer.residual]

    def _cut(self, movers: dict[Node, list[Value]]) -> dict[Node, list[Value]]:
        """Choose the movers that leave the fewest conversions, as mixed precision does."""
        vertices = {node: _NARROW for layer in self.layers for node in layer.nodes}
        vertices |= {node: number for number, node in enumerate(movers, 2)}

        def net(value: Value) -> Net:
            start = _NARROW if value in self.made else _WIDE
            ends = [vertices[value.node] if value.node in movers else start]
            users = (user for user in value.users if not isinstance(user.op, Measurement))
            ends += [vertices.get(user, _WIDE) for user in users] + [_WIDE] * bool(value.node.role)
            return Net(dict.fromkeys(ends), _CONVERSION + nbytes(value.type))

        touched = dict.fromkeys(x for node in movers for x in (*movers[node], node.outputs[0]))
        side = cuts.source_side(len(movers) + 2, list(map(net, touched)))
        return {node: operands for node, operands in movers.items() if vertices[node] in side}

    def _source(self, value: Value) -> Value:
        while len(operands := self.movers.get(value.node, [])) == 1:
            value = operands[0]
        return value

    def _bundles(self) -> Iterator[list[Value]]:
        """Group the values whose grids are to be chosen: those that residual sums connect."""
        linked: dict[Value, list[Value]] = defaultdict(list)
        for layer in (layer for layer in self.layers if layer.residual):
            for other in layer.residual, layer.branch if self._rounds_convolutions else None:
                if other:
                    linked[self._source(other)].append(layer.result)
                    linked[layer.result].append(self._source(other))
        moved = (x for operands in self.movers.values() for x in operands)
        seen = {node.outputs[0] for node in self.movers}
        for value in (*self._readers, *self.made, *moved):
            if value not in seen:
                seen.update(bundle := list(closure([value], lambda x: linked.get(x, ()))))
                yield bundle

    @functools.cached_property
    def grids(self) -> dict[Value, Grid]:
        """Of each value that is held in 8 bits."""
        found: dict[Value, Grid] = {}
        importance = importance_of(self._sites, self.layers, self.made, self.movers)
        for bundle in self._bundles():
            demands = [self._demand(value, importance[value]) for value in bundle]
            first, readers = bundle[0], self._readers.get(bundle[0], ())
            is_made = any(value in self.made for value in bundle)
            is_alone = len(bundle) == 1 and self.movers.keys().isdisjoint(first.users)
            is_for_products = is_alone and not (is_made or any(x.convolution for x in readers))
            grids = ranges.choose(demands, is_made, may_shift=is_for_products)
            statistics, gives_floats = demands[0].statistics, self.made.keys().isdisjoint
            is_free = is_for_products and not grids[0].is_trained and statistics.rows < _FEWEST_ROWS
            if is_free and gives_floats(layer.result for layer in readers):
                grids = [grids[0].dynamic(statistics)]
            found.update(zip(bundle, grids, strict=True))
        for node, operands in self.movers.items():
            found[node.outputs[0]] = Grid.joined([found[x] for x in operands])
        return found

    def _demand(self, value: Value, importance: Array) -> Demand:
        zero = self._pinned.get(value, self._zero(value))
        ceiling = self.made[value].bounds[1] if value in self.made else np.inf
        total, mixing = importance
        return Demand(self.statistics(value), total, mixing, zero, trained_range(value), ceiling)
