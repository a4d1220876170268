"""Replaces what spells a composite op by that op, which the back end has a form for."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from graphwright.ir import Value, dtypes
from graphwright.ops.composites import Gelu
from graphwright.passes.arithmetic import layers
from graphwright.passes.arithmetic.composites import attention, gelu, norms
from graphwright.rewrite import (
    ROUNDING,
    Builder,
    Context,
    Feature,
    Replacement,
    RuleSet,
    algebra,
    apply_rules,
    constant,
)

_FEWEST_CHANNELS = 16
_LEAST_BIAS = -2


@algebra(norms.PATTERN, ROUNDING, needs=Feature.ONNX)
def select_norm(b: Builder, **captures: Any) -> Replacement:
    """A layer norm or an RMS norm becomes ONNX's operator, or the form that engines fuse."""
    found = norms.recognize(b, **captures)
    return found and b.apply(found.op, *found.operands)


@algebra(gelu.pattern("_"), ROUNDING, needs=Feature.ONNX)
def select_gelu(b: Builder, x: Value, **numbers: Any) -> Replacement:
    """GELU becomes ONNX's operator, unless the digits of its negative tail could show."""
    if (found := gelu.recognize(b, x, **numbers)) is None:
        return None
    op = found.op
    needs_tail = op.keeps_tail and x.dtype is not dtypes.FLOAT16  # It has no such digits.
    if not op.is_standard or (needs_tail and not _has_live_channels(b, x)):
        return None
    return b.apply(Gelu.of(x.dtype, 1, **{**op.attrs, "keeps_tail": False}), x)


def _has_live_channels(b: Builder, x: Value) -> bool:
    """Whether trained layers sum the tail with other channels, some of which are not in it."""
    result, origins, node = b.root.outputs[0], b.context.origins, x.node
    bias = constant(node.inputs[1]) if node.op.name == "BiasAdd" else None
    source = node.inputs[0].node if bias else node
    if not layers.is_layer(source) or (bias and np.median(bias.array) < _LEAST_BIAS):
        return False
    width = x.type.shape[layers.channel_axis(source)] if x.type.shape else None
    is_wide = isinstance(width, int) and width >= _FEWEST_CHANNELS
    are_summed = all(
        origins.is_trained_layer(user) and not layers.is_depthwise(user) for user in result.users
    )
    return is_wide and are_summed and not b.root.role and origins.is_trained_layer(source)


@algebra(attention.PATTERN, ROUNDING, needs=Feature.ONNX)
def select_attention(b: Builder, scores: Value, values: Value) -> Replacement:
    """Attention becomes ONNX's operator from opset 23, and else the form that engines fuse."""
    found = attention.recognize(b, scores, values)
    return found and b.apply(found.op, *found.operands)


def run(context: Context) -> None:
    """Select the composite ops."""
    apply_rules(context, RuleSet(sys.modules[__name__]), readers_first=True)
