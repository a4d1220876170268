"""A TPU compiles for one shape, so the replicas' inputs are padded to a common one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphwright.errors import InputError
from graphwright.ir import ShapeAttr, Value, dtypes
from graphwright.rewrite import Builder

_LEAST = 2
"""XLA takes an axis of size 1 for static."""


def padded(
    b: Builder, each: Sequence[Value], maximum: Sequence[int | None], to_power_of_two: bool
) -> tuple[list[Value], dict[int, list[Value]]]:
    """Pad each replica's input. Returns those, and their real sizes on each axis that varies."""
    declared: ShapeAttr = each[0].node.op.attr("shape")
    dims = declared.dims if declared.dims is not None else (None,) * len(maximum)
    if len(dims) != len(maximum) or any(
        a and m and a > m for a, m in zip(dims, maximum, strict=True)
    ):
        raise InputError(f"{b.root.name!r} of shape {list(dims)} does not fit in {list(maximum)}")
    shapes, zero = [b.Shape(x) for x in each], b.indices(0)
    largest = b.Maximum(b.Max(b.Pack(shapes), zero), b.indices(_LEAST))
    if to_power_of_two:
        logarithm = b.RealDiv(
            b.Log(b.Cast(largest, DstT=dtypes.FLOAT64)), b.const(math.log(2), dtypes.FLOAT64)
        )
        exponent = b.Ceil(b.Sub(logarithm, b.const(1e-12, dtypes.FLOAT64)))
        largest = b.Pow(b.indices(2), b.Cast(exponent, DstT=dtypes.INT32))
    stated = [
        own if own is not None else most or -1 for own, most in zip(dims, maximum, strict=True)
    ]
    target = b.SelectV2(
        b.const([size < 0 for size in stated], dtypes.BOOL), largest, b.indices(stated)
    )
    paddings = (b.Pack([b.ZerosLike(shape), b.Sub(target, shape)], axis=1) for shape in shapes)
    varying = [axis for axis, size in enumerate(dims) if size is None]
    sizes = {
        axis: [b.GatherV2(shape, b.indices(axis), zero) for shape in shapes] for axis in varying
    }
    return [b.Pad(x, padding) for x, padding in zip(each, paddings, strict=True)], sizes
