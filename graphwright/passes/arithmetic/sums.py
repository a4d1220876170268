"""Regrouping sums. That is exact for integers; a user's float additions keep their order."""

from __future__ import annotations

from collections import Counter

from graphwright.ir import Value, dtypes, shapes
from graphwright.rewrite import EXACT, ROUNDING, UNSAFE, Builder, Replacement, algebra, constant

_SUMMABLE = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64)
_MAX_TERMS = 64


def _terms(b: Builder, operands: list[Value], through: tuple[str, ...]) -> list[Value]:
    """The operands, with each sum that only the root reads replaced by its own terms."""
    terms: list[Value] = []
    for value in operands:
        node = value.node
        is_inner = node.op.name in through and value.has_one_use and b.may_look_through(node)
        # A sum of constants alone is on its way to being folded.
        if is_inner and len(node.inputs) < _MAX_TERMS and not all(map(constant, node.inputs)):
            terms += node.inputs
        else:
            terms.append(value)
    return terms


@algebra("AddN(*operands)", EXACT, floats=ROUNDING)
def flatten_sums(b: Builder, operands: list[Value]) -> Replacement:
    terms = _terms(b, operands, ("AddN",))
    return b.AddN(terms) if len(terms) > len(operands) else None


@algebra("AddN(x, *others)", EXACT, floats=ROUNDING)
def repeated_addend(b: Builder, x: Value, others: list[Value]) -> Replacement:
    if len(others) < 2 or len(Counter((x, *others))) > 1 or x.dtype not in _SUMMABLE:
        return None
    return b.Mul(x, b.const(len(others) + 1))


@algebra("(Add | AddV2 | AddN)(*operands)", EXACT, floats=UNSAFE)
def additions_to_sum(b: Builder, operands: list[Value]) -> Replacement:
    terms = _terms(b, operands, ("Add", "AddV2", "AddN"))
    if len(terms) == len(operands) or b.type.dtype not in _SUMMABLE:
        return None
    return b.AddN(terms) if all(shapes.same(t.type.shape, b.type.shape) for t in terms) else None


@algebra("(Add | AddV2)(left := once(Mul(_, _)), right := once(Mul(_, _)))", EXACT, floats=UNSAFE)
def common_factor(b: Builder, left: Value, right: Value) -> Replacement:
    """a * x + a * y  ->  a * (x + y)"""
    for factor, x in (left.node.inputs, left.node.inputs[::-1]):
        for other, y in (right.node.inputs, right.node.inputs[::-1]):
            if factor is other:
                return b.Mul(factor, b.apply(b.root.op, x, y))
    return None


@algebra(
    "(Add | AddV2 | Mul)(inner := once((Add | AddV2 | Mul)(_, _)), late)", EXACT, floats=UNSAFE
)
def scalars_first(b: Builder, inner: Value, late: Value) -> Replacement:
    """(x * s) * t  ->  x * (s * t), so that x is gone over once."""
    op = b.root.op
    if inner.node.op.name != op.name or late.type.shape != ():
        return None
    for x, early in (inner.node.inputs, inner.node.inputs[::-1]):
        if early.type.shape == () and x.type.shape:
            return b.apply(op, x, b.apply(op, early, late))
    return None
