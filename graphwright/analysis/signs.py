"""Proves values positive, as a variance is once it has its epsilon."""

from __future__ import annotations

import enum

from graphwright.ir import Role, Value
from graphwright.ops.sources import constant

_MAX_DEPTH = 6


class _Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


_ANY, _NOT_NEGATIVE, _POSITIVE = _Sign
_ALWAYS = {
    **dict.fromkeys(("Exp", "Sigmoid", "Softmax", "Softplus", "Cosh"), _POSITIVE),
    **dict.fromkeys(("Square", "SquaredDifference", "Abs", "Relu", "Relu6"), _NOT_NEGATIVE),
}
_AS_FIRST_OPERAND = (
    *("Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Cast"),
    *("Sqrt", "Rsqrt", "Reciprocal", "Sum", "Mean", "Max", "Min"),
)


def is_positive(value: Value) -> bool:
    """Whether every element is above zero in real arithmetic, with no subtraction involved."""
    return value.dtype.is_float and _sign(value, _MAX_DEPTH) is _POSITIVE


def _sign(value: Value, depth: int) -> _Sign:
    node, name = value.node, value.node.op.name
    if (tensor := constant(value)) is not None and tensor.dtype.kind in ("float", "int", "uint"):
        return _Sign(tensor.all(lambda x: x >= 0) + tensor.all(lambda x: x > 0))
    if not depth or node.role & Role.FED or node.op.signature is None:
        return _ANY
    signs = (_sign(operand, depth - 1) for operand in node.inputs)
    match name:
        case "Maximum":
            return max(signs)
        case "Mul" | "RealDiv" | "Minimum":
            return min(signs)
        case "Add" | "AddV2":
            smaller, larger = sorted(signs)
            return smaller and larger
        case "ClipByValue":
            return _sign(node.inputs[1], depth - 1)
    return next(signs) if name in _AS_FIRST_OPERAND else _ALWAYS.get(name, _ANY)
