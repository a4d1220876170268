"""Identities of real numbers that floats do not share. They run only when AGGRESSIVE."""

from __future__ import annotations

from graphwright.ir import Tensor, Value
from graphwright.passes.constant_folding.neutral import keeps_shape
from graphwright.rewrite import UNSAFE, Builder, Replacement, algebra, one_of

_ROOTS = {0.5: "Sqrt", -0.5: "Rsqrt", -1.0: "Reciprocal"}
_INCREASING = one_of(having="is_increasing")


@algebra("(RealDiv | Div)(x, once(Sqrt(y)))", UNSAFE)
def divide_by_square_root(b: Builder, x: Value, y: Value) -> Replacement:
    """x / Sqrt(y)  ->  x * Rsqrt(y)"""
    return b.Mul(x, b.Rsqrt(y))


@algebra("Pow(x, const(exponent))", UNSAFE)
def power_as_root(b: Builder, x: Value, exponent: Tensor) -> Replacement:
    """A power of 0.5, -0.5 or -1 becomes Sqrt, Rsqrt or Reciprocal."""
    name = next((name for power, name in _ROOTS.items() if exponent.is_all(power)), None)
    return b.build(name, x) if name and x.dtype.is_float and keeps_shape(x, exponent) else None


@algebra("Log(Add(x, const(one)))", UNSAFE)
def log_of_one_plus(b: Builder, x: Value, one: Tensor) -> Replacement:
    """Log(x + 1)  ->  Log1p(x)"""
    return b.Log1p(x) if one.is_all(1) and keeps_shape(x, one) else None


@algebra("Sub(once(Exp(x)), const(one))", UNSAFE)
def exp_minus_one(b: Builder, x: Value, one: Tensor) -> Replacement:
    """Exp(x) - 1  ->  Expm1(x)"""
    return b.Expm1(x) if one.is_all(1) and keeps_shape(x, one) else None


@algebra("Log(once(Softmax(x)))", UNSAFE)
def log_of_softmax(b: Builder, x: Value) -> Replacement:
    """Log(Softmax(x))  ->  LogSoftmax(x)"""
    return b.LogSoftmax(x)


@algebra(f"(Max | Min)(inner := once({_INCREASING}(x)), axes)", UNSAFE)
def extreme_of_increasing_function(b: Builder, inner: Value, x: Value, axes: Value) -> Replacement:
    """Max(f(x))  ->  f(Max(x)), and Min likewise, for an increasing f.

    Over no elements the result is an infinity, which the function must not be applied to.
    """
    size = x.type.size
    if not isinstance(size, int) or not size:
        return None
    return b.apply(inner.node.op, b.apply(b.root.op, x, axes))
