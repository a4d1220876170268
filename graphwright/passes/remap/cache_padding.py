"""Widens a layer whose rows would fight over the same lines of a CPU's cache.

Where a row of the weights and of the result takes a multiple of 2 KiB, the elements of a column
all fall into a few cache sets, and TensorFlow's kernel takes up to twice as long. A few more
columns of zeros end that, and cutting them off again costs little.
"""

from __future__ import annotations

import numpy as np

from graphwright.ir import Taint, Tensor, Value
from graphwright.passes.arithmetic import layers
from graphwright.passes.remap import kernels
from graphwright.rewrite import ROUNDING, Builder, Feature, Replacement, constant, rule

_PERIOD_BYTES, _LINE_BYTES = 2048, 64
_FEWEST_INPUTS = 64
"""With fewer terms in each sum, the copy would cost more than the widening saves."""


@rule(
    "(MatMul | Conv2D | _FusedMatMul | _FusedConv2D)(x, const(weights), *others)",
    ROUNDING,
    needs=Feature.CPU_KERNELS,
    where=lambda op: not (op.attr("transpose_b") or op.is_channels_first),
)
def stagger_rows(b: Builder, x: Value, weights: Tensor, others: list[Value]) -> Replacement:
    """A layer whose rows take a multiple of 2 KiB gets further columns, which a Slice cuts off."""
    layer = b.root
    if kernels.engine(b.context, layer) != "cpu" or not layers.own_weights(b, layer):
        return None
    *window, inputs, columns = weights.shape
    if columns * weights.array.itemsize % _PERIOD_BYTES or weights.size < _FEWEST_INPUTS * columns:
        return None
    is_grouped = window and (x.type.shape or (None,))[-1] != inputs
    vectors = [t for t in map(constant, others) if t and t.shape == (columns,)]
    if is_grouped or len(vectors) < len(others) or layer.taints & Taint.FLOW:
        return None
    wide = b.apply(layer.op, x, *(b.const(_wider(tensor)) for tensor in (weights, *vectors)))
    leading = len(window) + 1
    return b.Slice(wide, b.indices([0] * (leading + 1)), b.indices([-1] * leading + [columns]))


def _wider(tensor: Tensor) -> Tensor:
    array = tensor.array
    pads = [(0, 0)] * (array.ndim - 1) + [(0, _LINE_BYTES // array.itemsize)]
    return Tensor.of(np.pad(array, pads))
