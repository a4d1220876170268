"""Proves values positive, as a variance is once it has its epsilon."""

from __future__ import annotations

import enum

from graphwright.ir import Role, Value
from graphwright.ir.traits import ResultSign
from graphwright.ops.sources import constant

_MAX_DEPTH = 6


class _Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


_ANY, _NOT_NEGATIVE, _POSITIVE = _Sign


def is_positive(value: Value) -> bool:
    """Whether every element is above zero in real arithmetic, with no subtraction involved."""
    return value.dtype.is_float and _sign(value, _MAX_DEPTH) is _POSITIVE


def _sign(value: Value, depth: int) -> _Sign:
    node = value.node
    if (tensor := constant(value)) is not None and tensor.dtype.kind in ("float", "int", "uint"):
        return _POSITIVE if tensor.all(lambda x: x > 0) else _Sign(tensor.all(lambda x: x >= 0))
    if not depth or node.role & Role.FED:
        return _ANY
    signs = (_sign(operand, depth - 1) for operand in node.inputs)
    match node.op.sign:
        case ResultSign.POSITIVE:
            return _POSITIVE
        case ResultSign.NOT_NEGATIVE:
            return _NOT_NEGATIVE
        case ResultSign.INHERITED:
            return next(signs)
        case ResultSign.OF_ANY:
            return max(signs)
        case ResultSign.OF_ALL:
            return min(signs)
        case ResultSign.OF_SUM:
            smaller, larger = sorted(signs)
            return smaller and larger
        case ResultSign.OF_LOWER_BOUND:
            return _sign(node.inputs[1], depth - 1)
    return _ANY
