"""Carries a plan out. Each value becomes its dequantized levels, which may then go unread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphwright.ir import Array, Node, Tensor, Value, dtypes
from graphwright.ops.pooling import Pool
from graphwright.ops.tables.kernels import host_of
from graphwright.passes.quantization import weights
from graphwright.passes.quantization.layers import Layer, trained_range
from graphwright.passes.quantization.planning import Plan
from graphwright.passes.quantization.ranges import TINY, TOP, Grid
from graphwright.passes.quantization.scaling import scaled
from graphwright.passes.quantization.spelling import Levels, Scale, Spelling
from graphwright.passes.quantization.weights import Rounded
from graphwright.rewrite import Builder, Context, Feature, edits


class _Table(NamedTuple):
    """Row i of some embeddings is columns[:, i] * scales[i] * gain + offset."""

    columns: Tensor
    scales: Array
    gain: Array
    offset: Array


class Rewriter:
    """Replaces layers, movers and lookups, which it must be given in topological order."""

    def __init__(self, context: Context, plan: Plan, spelling: Spelling) -> None:
        self._context, self._plan, self._spelling = context, plan, spelling
        self._grids = plan.grids  # They are chosen before the graph changes.
        self._levels: dict[Value, Value] = {}
        self._reaches: dict[Value, Value] = {}
        self._narrow = {*plan.movers, *(node for layer in plan.layers for node in layer.nodes)}
        self._tied: dict[Tensor, _Table] = {}

    def layer(self, layer: Layer) -> None:
        """Replace a layer and its steps."""
        b, plan = Builder(self._context, layer.nodes[-1]), self._plan
        source, target = self._grids[layer.x], None
        if layer.result in plan.made:
            target = self._grids[layer.result]
        rounded = plan.rounded(layer, target)
        x = self._read(b, layer.x, is_kept=layer.common is not None)
        if source.is_dynamic:
            y = self._sums(b, layer, x, rounded._replace(bias=rounded.bias * 0), None)
            y = scaled(b, b.Mul(y, self._reaches[layer.x]), np.ones(1), rounded.bias)
        else:
            y = self._sums(b, layer, x, rounded, target)
        if layer.common is not None:
            y = b.AddV2(y, b.MatMul(layer.x, b.const(layer.common)))
        if layer.is_transposed and not target and (layer.gain == 1).all():
            stored = self._spelling.weights(layer, rounded)
            offset = np.zeros(1) if layer.common is None else layer.common.ravel()
            self._tied[layer.weights] = _Table(stored, rounded.scales, 1 / source.profile, offset)
        self._replace(b, layer.nodes, self._clipped(b, y, layer, target) if target else y, target)

    def _sums(
        self, b: Builder, layer: Layer, x: Levels, rounded: Rounded, grid: Grid | None
    ) -> Value:
        """Apply the layer's kernel. A stack of matrices becomes one for that."""
        residual, rank = None, layer.rank or 0
        if layer.residual and layer.branch and grid:
            branch = self._grids.get(layer.branch, grid)
            residual = self._read(b, layer.residual), _scale(branch)
        if layer.convolution or rank == 2:
            return self._spelling.layer(b, layer, x, rounded, grid and _scale(grid), residual)
        rows = x._replace(value=b.Reshape(x.value, b.indices([-1, rounded.levels.shape[1]])))
        y = self._spelling.layer(b, layer, rows, rounded, grid and _scale(grid), None)
        sizes = b.Slice(b.Shape(x.value), b.indices([0]), b.indices([rank - 1]))
        return b.Reshape(y, b.ConcatV2([sizes, b.indices([len(rounded.bias)])], b.indices(0)))

    def _clipped(self, b: Builder, y: Value, layer: Layer, grid: Grid) -> Value:
        """Clip as the layer's activation does, unless saturation has done that."""
        low, high = (np.rint(grid.level_of(bound)).clip(0, TOP) for bound in layer.bounds)
        for name, levels, end in ("Maximum", low, 0), ("Minimum", high, TOP):
            if (levels != end).any():
                y = b.build(name, self._spelling.as_bytes(b, y), b.const(levels, dtypes.UINT8))
        return y

    def mover(self, node: Node, operands: Sequence[Value]) -> None:
        """Have a node pool, pad or join levels."""
        b, grid = Builder(self._context, node), self._grids[node.outputs[0]]
        read = [self._read(b, x) for x in operands]
        if isinstance(node.op, Pool):
            y = self._spelling.pool(b, node, read[0])
        else:
            parts = [self._spelling.as_bytes(b, x.value) for x in read]
            if node.op.name == "Pad":
                y = b.PadV2(parts[0], node.inputs[1], b.const(grid.zero, dtypes.UINT8))
            else:
                y = b.ConcatV2(parts, node.inputs[-1])
        self._replace(b, [node], y, grid)

    def lookup(self, node: Node, table: Tensor) -> None:
        """Have a node read rows of int8. Tied embeddings are the columns of their layer."""
        b, ids = Builder(self._context, node), node.inputs[1]
        if table in self._tied and (rank := ids.type.rank) is not None:
            stored, scales, gain, offset = self._tied[table]
            matrix = b.Reshape(b.const(stored), b.indices(table.shape[::-1]))
            columns = b.GatherV2(matrix, ids, b.indices(1))
            rows = b.Transpose(columns, b.indices([*range(1, rank + 1), 0]))
        else:
            levels, scales = weights.round_table(table.array)
            gain, offset = np.ones(1), np.zeros(1)
            rows = b.GatherV2(b.const(Tensor.of(levels)), ids, b.indices(0))
        factors = b.GatherV2(b.const(scales[:, None]), ids, b.indices(0))
        y = b.Mul(b.Cast(rows, DstT=dtypes.FLOAT32), factors)
        self._replace(b, [node], scaled(b, y, gain, offset), None)

    def _read(self, b: Builder, x: Value, is_kept: bool = False) -> Levels:
        grid = self._grids[x]
        if x not in self._levels:
            is_spent = self._narrow.issuperset(x.users) and not (x.node.role or is_kept)
            source, trained = x, trained_range(x)
            if trained and round((trained.high - trained.low) / trained.scale) == TOP:
                source = x if x.node.controls else x.node.inputs[0]
            gain, offset = 1 / grid.profile, -grid.shift / grid.profile
            source = scaled(b, source, gain, offset, is_spent and not trained)
            if grid.is_dynamic:
                largest = b.Max(b.Abs(source), b.indices(-1), keep_dims=True)
                self._reaches[x] = b.Maximum(largest, b.const(TINY))
                source = b.RealDiv(source, self._reaches[x])
            self._levels[x] = self._spelling.quantize(b, source, _scale(grid))
        return Levels(self._levels[x], _scale(grid))

    def _replace(self, b: Builder, old: Sequence[Node], y: Value, grid: Grid | None) -> None:
        """Compute the last node's result from y, which is levels if it has a grid."""
        context, root = self._context, old[-1]
        if grid:
            self._levels[root.outputs[0]] = y
            y = self._spelling.dequantize(b, Levels(y, _scale(grid)))
            y = scaled(b, y, grid.profile, grid.shift, is_spent=True)
        sources = (*old, *(x.node for node in old for x in node.inputs if not x.node.inputs))
        controls = dict.fromkeys(control for node in sources for control in node.controls)
        for node in (node for node in b.created if node.inputs):
            context.graph.add_controls(node, controls)
        if context.target.has(Feature.ONEDNN):  # No GPU's copy may come between its kernels.
            for node in (root, *b.created):
                context.graph.set_device(node, host_of(node.device))
        edits.replace_op(context, root, y.node.op, y.node.inputs, y.node.controls)
        context.graph.remove(y.node)
        edits.remove_unused(context, b.created)


def _scale(grid: Grid) -> Scale:
    return Scale(grid.scale, grid.zero)
