"""GELU, in whatever order a framework multiplies its parts."""

from __future__ import annotations

import math
from typing import Any

from graphwright.ir import Value, dtypes
from graphwright.ops.composites import Gelu
from graphwright.passes.arithmetic import activations, layers
from graphwright.passes.arithmetic.composites.spelling import Found
from graphwright.rewrite import ROUNDING, Builder, Feature, Replacement, algebra

_LAYER = f"layer := once({layers.ANY}(*_))"
LANDMARK = "Erf(_) | Erfc(_) | Tanh(_)"
_CUBIC = "product(cubic, x, x, x) | product(cubic, once(Pow(x, 3)))"
_BY_TANH = f"Tanh(product(slope, once(Add(x, {_CUBIC}))))"
_GATE = f"Erfc(product(falling, x)) | Add(1, once(Erf(product(slope, x)) | {_BY_TANH}))"


def pattern(operand: str) -> str:
    """GELU of a value that matches `operand`."""
    return f"product(factor, x := ({operand}), once({_GATE}))"


def recognize(
    b: Builder, x: Value, factor: float, slope: Any, falling: Any, cubic: float | None
) -> Found[Gelu] | None:
    """The function that the pattern's numbers describe, unless they are far from GELU's."""
    numbers = {"factor": factor, "slope": -falling if slope is None else slope, "cubic": cubic or 0}
    if not all(1e-3 < abs(number) < 1e3 for number in (factor, numbers["slope"], cubic or 1)):
        return None
    if (cubic is not None and min(slope, cubic) <= 0) or not activations.only_feeds(x, b.root):
        return None
    keeps_tail = slope is None and not activations.is_tail_hidden(b.root.outputs[0])
    return Found(Gelu.of(x.dtype, 1, **numbers, keeps_tail=keeps_tail), [x])


@algebra(
    pattern(f"BiasAdd({_LAYER}, const(_)) | (layer := {layers.ANY}(*_))"),
    ROUNDING,
    needs=Feature.CPU_KERNELS,
)
def cheaper_gelu(b: Builder, x: Value, layer: Value, **numbers: Any) -> Replacement:
    """GELU after a layer is computed with Erf or Tanh, and its numbers go into the weights.

    Erfc takes four times as long as Erf, and each multiplication by a number is a pass.
    """
    is_scaled = (numbers["slope"] or numbers["falling"]) in (1, -1) and not numbers["cubic"]
    if is_scaled or x.dtype is not dtypes.FLOAT32 or not layers.trained_weights(b, layer.node):
        return None
    if (found := recognize(b, x, **numbers)) is None:
        return None
    op = found.op
    fuses = b.context.target.has(Feature.ONEDNN) and not b.context.workspace.awaits_quantization
    if op.is_standard and not op.keeps_tail and fuses:
        return None  # It becomes part of the layer's kernel.
    scale = math.cbrt(op.slope * op.cubic) if op.cubic else -op.slope if op.keeps_tail else op.slope
    u = b.Mul(x, b.const(scale))
    if op.cubic:
        inner = b.Tanh(b.Mul(b.AddV2(b.Square(u), b.const(op.slope / scale)), u))
    else:
        inner = b.Erfc(u) if op.keeps_tail else b.Erf(u)
    gate = inner if op.keeps_tail else b.AddV2(inner, b.const(1))
    return b.Mul(b.Mul(gate, u), b.const(op.factor / scale))
