"""Identities of element-wise ops that hold for NaN, infinity and signed zeros too."""

from __future__ import annotations

from graphwright.ir import Node, Tensor, Value, dtypes
from graphwright.ops.binary import Comparison, Equality
from graphwright.passes.constant_folding.neutral import keeps_shape
from graphwright.rewrite import EXACT, ROUNDING, UNSAFE, Builder, Replacement, algebra, one_of, rule

_SQUARABLE = (dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64)
_INVOLUTIONS, _IDEMPOTENT = one_of(having="is_involution"), one_of(having="is_idempotent")


@rule(f"{_INVOLUTIONS}(inner := {_INVOLUTIONS}(x))", EXACT)
def cancel_involution(b: Builder, inner: Value, x: Value) -> Replacement:
    """f(f(x))  ->  x, for Neg, LogicalNot and the like."""
    return x if inner.node.op.name == b.root.op.name else None


@rule(f"{_IDEMPOTENT}(inner := {_IDEMPOTENT}(_))", EXACT)
def apply_once(b: Builder, inner: Value) -> Replacement:
    """f(f(x))  ->  f(x), for Relu, Abs and the like."""
    return inner if inner.node.op.name == b.root.op.name else None


@algebra("Add(x, Neg(y))", EXACT)
def add_negation(b: Builder, x: Value, y: Value) -> Replacement:
    """x + -y  ->  x - y"""
    return b.Sub(x, y) if x.dtype in _SQUARABLE else None


@algebra("Sub(x, Neg(y))", EXACT)
def subtract_negation(b: Builder, x: Value, y: Value) -> Replacement:
    """x - -y  ->  x + y"""
    return b.AddV2(x, y) if x.dtype in _SQUARABLE else None


@algebra("Mul(x, x)", EXACT)
def multiply_by_itself(b: Builder, x: Value) -> Replacement:
    """x * x  ->  Square(x)"""
    return b.Square(x) if x.dtype in _SQUARABLE else None


@algebra("Square(once(Sub(x, y)))", EXACT)
def square_of_difference(b: Builder, x: Value, y: Value) -> Replacement:
    """Square(x - y)  ->  SquaredDifference(x, y)

    In half precision the fused kernel may skip the rounding in between.
    """
    is_exact = x.dtype in _SQUARABLE and x.dtype is not dtypes.FLOAT16
    return b.SquaredDifference(x, y) if is_exact else None


def _feeds_tanh(node: Node, depth: int = 0) -> bool:
    """As the cube in a GELU does, whose 1 + tanh shows the last bit in the negative tail."""
    readers = node.readers() if depth < 4 and node.outputs[0].has_one_use else ()
    return any(
        r.op.name == "Tanh" or (r.op.elementwise and _feeds_tanh(r, depth + 1)) for r in readers
    )


@algebra("Pow(x, const(exponent))", EXACT, floats=ROUNDING)
def small_power(b: Builder, x: Value, exponent: Tensor) -> Replacement:
    """A power of 0 to 3 becomes products."""
    if not keeps_shape(x, exponent) or x.dtype not in _SQUARABLE:
        return None
    if exponent.is_all(0):
        return b.OnesLike(x)
    if exponent.is_all(3) and x.dtype is not dtypes.FLOAT16 and not _feeds_tanh(b.root):
        return b.Mul(b.Square(x), x)
    return x if exponent.is_all(1) else b.Square(x) if exponent.is_all(2) else None


@rule(f"LogicalNot(test := once({one_of(Comparison)}(x, y)))", EXACT)
def negate_comparison(b: Builder, test: Value, x: Value, y: Value) -> Replacement:
    """A negated equality, or comparison of integers, becomes the opposite test."""
    op = test.node.op
    is_total = x.dtype.is_integer or isinstance(op, Equality)
    return _opposite(b, test, x, y) if is_total and op.elementwise else None


@rule(f"LogicalNot(test := once({one_of(Comparison)}(x, y)))", UNSAFE)
def negate_float_comparison(b: Builder, test: Value, x: Value, y: Value) -> Replacement:
    """The same for floats, although with NaN "not less" is not "greater or equal"."""
    return None if isinstance(test.node.op, Equality) else _opposite(b, test, x, y)


def _opposite(b: Builder, test: Value, x: Value, y: Value) -> Value:
    assert isinstance(test.node.op, Comparison)
    return b.build(test.node.op.negation, x, y)
