"""The common element-wise kernels on floats, which can write their result over an operand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphwright.ir import Array, Op, ShapeError
from graphwright.ops.bias import BiasAdd
from graphwright.ops.numeric import FULL_FLOAT


def _sigmoid(x: Array, out: Array | None) -> Any:
    y = np.asarray(np.negative(x, out=out))
    np.exp(y, out=y)
    y += 1
    return np.reciprocal(y, out=y)


def _squared_difference(x: Array, y: Array, out: Array | None) -> Any:
    difference = np.asarray(np.subtract(x, y, out=out))
    return np.square(difference, out=difference)


def _bias_add(op: BiasAdd, x: Array, bias: Array, out: Array | None) -> Any:
    if bias.shape != (x.shape[op.channel_axis(x.ndim)],):
        raise ShapeError("the bias must have one element for each channel")
    return np.add(x, bias, out=out)


_KERNELS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "SquaredDifference": _squared_difference,
    "Neg": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Relu": lambda x, out: x.clip(0, np.inf, out=out),
    "Relu6": lambda x, out: x.clip(0, 6, out=out),
}


def in_place_kernel(op: Op) -> Callable[..., Any] | None:
    """Find the op's kernel. It takes as `out` an operand of the result's shape, or None."""
    if op.attr("T") not in FULL_FLOAT:
        return None
    if isinstance(op, BiasAdd) and not op.is_channels_first:
        return functools.partial(_bias_add, op)
    return _KERNELS.get(op.name)
