"""Stores large float32 constants in fewer bits, with ops that convert them back to float32."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphwright.analysis.calibration import Choice
from graphwright.ir import Array, Node, Role, Tensor, dtypes
from graphwright.ops.sources import Const
from graphwright.ops.state import Variable
from graphwright.passes.remap import filters
from graphwright.rewrite import LOSSY, Builder, Context, commit, declare

STORE_WEIGHT = declare(
    "store_weight", LOSSY, "A large float32 constant is stored as float16 or int8."
)
_FEWEST_ELEMENTS = 1024
_FEWEST_PER_SCALE = 8


class _Stored(NamedTuple):
    values: Array
    scales: Array | None
    error: float
    """The norm of the rounding error, relative to the weight's norm."""


def run(context: Context) -> None:
    """Compress each weight to the form that `--store-weights` names, and record its error."""
    workspace, nodes = context.workspace, list(context.graph.nodes.values())
    if not workspace.options.freeze and any(isinstance(node.op, Variable) for node in nodes):
        workspace.warn("--store-weights leaves variables as they are; add --freeze")
    if not context.allows(STORE_WEIGHT):
        return
    form = workspace.options.store_weights
    for node in filter(_is_weight, nodes):
        context.check_time()
        assert isinstance(node.op, Const)
        if (
            workspace.calibration
            and Choice(node.op.value, dtypes.INT8) in workspace.calibration.offered
        ):
            continue  # It is still to be quantized for ONNX.
        weight = node.op.value.array
        with np.errstate(all="ignore"):
            stored = _as_int8(weight) if form == "int8" else _as_float16(weight)
        if not np.isfinite(stored.error):
            context.skip(node, f"{form} cannot hold its values")
            continue
        _replace(context, node, stored)
        errors = workspace.weight_errors
        errors[node.name] = max(stored.error, errors.get(node.name, 0))
        context.record(STORE_WEIGHT, node)
    filters.state_constant(context)


def _is_weight(node: Node) -> bool:
    """Whether it is a large float32 matrix. Vectors are small, and suffer most from rounding."""
    if not isinstance(node.op, Const) or node.role & Role.OPAQUE:
        return False
    value = node.op.value
    is_large = value.stored_bytes >= 4 * _FEWEST_ELEMENTS and value.is_readable
    return value.dtype is dtypes.FLOAT32 and is_large and sum(n > 1 for n in value.shape) > 1


def _measured(weight: Array, values: Array, scales: Array | None = None) -> _Stored:
    restored = values.astype(np.float32) if scales is None else values * scales
    change, size = (
        np.sqrt(np.sum(np.square(x, dtype=np.float64))) for x in (restored - weight, weight)
    )
    return _Stored(values, scales, float(change and change / size))


def _as_float16(weight: Array) -> _Stored:
    return _measured(weight, weight.astype(np.float16))


def _as_int8(weight: Array) -> _Stored:
    """Quantize symmetrically, with per-channel scales along the axis that gives the least error."""
    most = weight.size // _FEWEST_PER_SCALE
    axes: list[int | None] = [axis for axis, size in enumerate(weight.shape) if 1 < size <= most]
    candidates = (_scaled_along(weight, axis) for axis in axes or [None])
    return min(candidates, key=lambda each: each.error)


def _scaled_along(weight: Array, axis: int | None) -> _Stored:
    others = tuple(other for other in range(weight.ndim) if other != axis)
    scales = np.abs(weight).max(others, keepdims=True) / np.float32(127)
    scales[scales == 0] = 1
    return _measured(weight, np.rint(weight / scales).clip(-127, 127).astype(np.int8), scales)


def _replace(context: Context, node: Node, stored: _Stored) -> None:
    b = Builder(context, node)
    result = b.Cast(b.const(Tensor.of(stored.values)), DstT=dtypes.FLOAT32)
    if stored.scales is not None:
        result = b.Mul(result, b.const(Tensor.of(stored.scales)))
    commit(b, result)
