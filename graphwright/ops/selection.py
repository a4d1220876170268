"""Choosing each element from one operand or another."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, ShapeError, TensorType, shapes
from graphwright.ir.traits import CLEAR, OF_LOWER_BOUND, SMOOTH, Ports
from graphwright.ops.elementwise import require_broadcastable
from graphwright.ops.families import DataMovement, KeepsShape
from graphwright.ops.numeric import LONG_UNSIGNED, REAL, Numeric, require_total_order
from graphwright.ops.registry import register
from graphwright.ops.strict import decline


@register()
class Select(DataMovement):
    """The condition is a scalar, has one element for each row, or has the branches' shape."""

    may_overwrite_operand = True
    ports = Ports(None)

    def infer(self, condition: TensorType, x: TensorType, y: TensorType) -> Inferred:
        shape = shapes.merge_shapes(x.shape, y.shape)
        if condition.shape is not None and len(condition.shape) > 1:
            shape = shapes.merge_shapes(shape, condition.shape)
        return x.with_shape(shape)

    def compute(self, condition: Array, x: Array, y: Array) -> Computed:
        if x.shape != y.shape or condition.shape not in ((), x.shape[:1], x.shape):
            raise ShapeError("Select does not broadcast")
        trailing = (1,) * (x.ndim - condition.ndim)
        return np.where(condition.reshape(condition.shape + trailing), x, y)


@register()
class SelectV2(DataMovement):
    elementwise = True

    def infer(self, condition: TensorType, x: TensorType, y: TensorType) -> Inferred:
        return x.with_shape(shapes.broadcast(shapes.broadcast(x.shape, y.shape), condition.shape))

    def compute(self, condition: Array, x: Array, y: Array) -> Computed:
        require_broadcastable(condition, x, y)
        return np.where(condition, x, y)


@register()
class ClipByValue(Numeric, KeepsShape):
    """Each bound is a scalar or has the operand's shape."""

    accepts = REAL - LONG_UNSIGNED
    exact_for = REAL
    precision, conditioning, clamps, sign = CLEAR, SMOOTH, True, OF_LOWER_BOUND
    ports = Ports(None)
    broadcasts = True

    def compute(self, x: Array, low: Array, high: Array) -> Computed:
        self.require_kernel()
        if not {low.shape, high.shape} <= {(), x.shape}:
            raise ShapeError("ClipByValue does not broadcast")
        require_total_order(x, low, high)
        if (low > high).any():
            decline("kernels apply crossed bounds in different orders")
        if x.dtype.kind == "c":
            real, imag = (_clip(*map(part, (x, low, high))) for part in (np.real, np.imag))
            return self.rounded(real + 1j * imag)
        return self.rounded(_clip(x, low, high))


def _clip(x: Any, low: Any, high: Any) -> Any:
    return np.maximum(np.minimum(x, high), low)
