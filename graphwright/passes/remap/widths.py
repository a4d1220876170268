"""Widens a layer whose rows would fight over the same lines of a CPU's cache.

Where a row of the weights and of the result takes a multiple of 2 KiB, the elements of a column
all fall into a few cache sets, and TensorFlow's kernel takes up to twice as long. A few more
columns of zeros end that, and cutting them off again costs little.
"""

from __future__ import annotations

import numpy as np

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Role, Taint, Value
from graphwright.passes.arithmetic import layers
from graphwright.passes.remap import kernels
from graphwright.rewrite import (
    ROUNDING,
    Builder,
    Context,
    constant,
    declare,
    edits,
)

STAGGER_ROWS = declare("stagger_rows", ROUNDING, "x")
_PERIOD_BYTES, _LINE_BYTES = 2048, 64
_FEWEST_INPUTS = 64
"""With fewer terms in each sum, the copy would cost more than the widening saves."""
_LAYERS = ("MatMul", "Conv2D", "_FusedMatMul", "_FusedConv2D")


def stagger(context: Context) -> None:
    for node in [node for node in context.graph.nodes.values() if node.op.name in _LAYERS]:
        if node.op.signature and kernels.engine(context, node) == "cpu" and _is_aliased(node):
            b = Builder(context, node)
            if layers.own_weights(b, node) and context.allows(STAGGER_ROWS, [node]):
                _widen(b)


def _is_aliased(layer: Node) -> bool:
    weights, image = constant(layer.inputs[1]), layer.inputs[0].type.shape
    if (
        weights is None
        or len(weights.shape) < 2
        or weights.dtype not in layers.FLOATS
        or not weights.size
    ):
        return False
    if layer.role & Role.OPAQUE or layer.taints & Taint.FLOW or reads_mutable(layer):
        return False
    if layer.op.attr("transpose_b") or layers.channel_axis(layer) != -1:
        return False
    is_grouped = "Conv" in layer.op.name and (not image or image[-1] != weights.shape[-2])
    are_vectors = all(
        (x := constant(v)) and x.shape == weights.shape[-1:] for v in layer.inputs[2:]
    )
    is_deep = weights.size // weights.shape[-1] >= _FEWEST_INPUTS
    return (
        not is_grouped
        and are_vectors
        and is_deep
        and not weights.shape[-1] * weights.array.itemsize % _PERIOD_BYTES
    )


def _widen(b: Builder) -> None:
    def wider(value: Value) -> Value:
        array = value.node.op.attr("value").array
        return b.const(
            np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, _LINE_BYTES // array.itemsize)])
        )

    layer = b.root
    shape = layer.inputs[1].node.op.attr("value").shape
    wide = b.apply(layer.op, layer.inputs[0], *map(wider, layer.inputs[1:]))
    b.context.graph.add_controls(wide.node, layer.controls)
    cut = b.Slice(
        wide, b.indices([0] * len(shape)), b.indices([-1] * (len(shape) - 1) + [shape[-1]])
    ).node
    edits.replace_op(b.context, layer, cut.op, cut.inputs, ())
    b.context.graph.remove(cut)
    b.context.record(STAGGER_ROWS, layer)
