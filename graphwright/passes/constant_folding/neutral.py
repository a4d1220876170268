"""Arithmetic with 0, 1 and other special constants. Constants are compared exactly."""

from __future__ import annotations

import math

import numpy as np

from graphwright.ir import Tensor, Value, dtypes, shapes
from graphwright.ops.generators import Splat
from graphwright.rewrite import EXACT, UNSAFE, Builder, Replacement, algebra, one_of, rule

_MAX_UNIFORM_ELEMENTS = 2**22


def keeps_shape(x: Value, c: Tensor) -> bool:
    """Whether broadcasting against `c` certainly leaves the shape of `x` as it is."""
    shape = x.type.shape
    if not c.shape or shape is None or len(shape) < len(c.shape):
        return not c.shape
    return all(size in (1, dim) for size, dim in zip(c.shape[::-1], shape[::-1], strict=False))


def is_signed_zero(c: Tensor, *, negative: bool) -> bool:
    """Whether all elements are zeros of this sign. An integer zero has both."""
    if c.dtype.is_float:
        return c.is_all(0) and c.all(lambda x: np.signbit(x) == negative)
    return c.dtype.is_integer and c.is_all(0)


@algebra("(Mul | RealDiv | Div)(x, const(c))", EXACT)
def times_one(b: Builder, x: Value, c: Tensor) -> Replacement:
    """x * 1 and x / 1  ->  x"""
    return x if c.is_all(1) and keeps_shape(x, c) else None


@algebra("Add(x, const(c))", EXACT)
def plus_nothing(b: Builder, x: Value, c: Tensor) -> Replacement:
    """x + -0.0  ->  x. Among floats only that adds nothing, as -0.0 + 0.0 is 0.0."""
    return x if is_signed_zero(c, negative=True) and keeps_shape(x, c) else None


@algebra("Sub(x, const(c))", EXACT)
def minus_zero(b: Builder, x: Value, c: Tensor) -> Replacement:
    """x - 0  ->  x"""
    return x if is_signed_zero(c, negative=False) and keeps_shape(x, c) else None


@algebra("(Add | Sub | BiasAdd)(x, const(c))", EXACT, floats=UNSAFE)
def plus_zero(b: Builder, x: Value, c: Tensor) -> Replacement:
    """x + 0  ->  x, for a zero of either sign."""
    return x if c.is_all(0) and (b.root.op.name == "BiasAdd" or keeps_shape(x, c)) else None


@algebra("Sub(const(c), x)", EXACT, floats=UNSAFE)
def zero_minus(b: Builder, x: Value, c: Tensor) -> Replacement:
    """0 - x  ->  -x"""
    return b.Neg(x) if c.is_all(0) and keeps_shape(x, c) and c.dtype.kind != "uint" else None


@algebra("Mul(_, const(c))", EXACT, floats=UNSAFE)
def times_zero(b: Builder, c: Tensor) -> Replacement:
    """x * 0  ->  0"""
    return _uniform_result(b, 0) if c.is_all(0) else None


def _uniform_result(b: Builder, element: int) -> Tensor | None:
    shape = shapes.all_ints(b.type.shape)
    if shape is None or math.prod(shape) > _MAX_UNIFORM_ELEMENTS:
        return None
    return Tensor.full(shape, element, b.type.dtype)


@algebra(f"(Add | Sub | Mul | RealDiv)(x, filled := {one_of(Splat)}(*operands))", EXACT)
def scalar_for_filled(b: Builder, x: Value, filled: Value, operands: list[Value]) -> Replacement:
    """A Fill, ZerosLike or OnesLike in arithmetic gives way to its scalar."""
    name = filled.node.op.name
    is_like_x = name != "Fill" and operands[0] is x
    if not (is_like_x or shapes.same(x.type.shape, b.type.shape)):
        return None
    if name != "Fill":
        return b.apply(b.root.op, x, b.const(int(name == "OnesLike")))
    return b.apply(b.root.op, x, operands[1]) if operands[1].type.shape == () else None


@algebra("(RealDiv | Div)(x, const(c))", EXACT)
def divide_by_power_of_two(b: Builder, x: Value, c: Tensor) -> Replacement:
    """x / c  ->  x * (1 / c), where 1 / c is exact."""
    if c.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    exact = c.all(lambda v: (np.abs(np.frexp(v)[0]) == 0.5) & (np.abs(np.frexp(v)[1]) < 100))
    return _times_reciprocal(b, x, c) if exact else None


@algebra("(RealDiv | Div)(x, const(c))", UNSAFE)
def divide_by_constant(b: Builder, x: Value, c: Tensor) -> Replacement:
    """x / c  ->  x * (1 / c)"""
    moderate = c.dtype.is_float and c.all(lambda v: (np.abs(v) > 1e-4) & (np.abs(v) < 1e4))
    return _times_reciprocal(b, x, c) if moderate else None


def _times_reciprocal(b: Builder, x: Value, c: Tensor) -> Replacement:
    assert c.stored is not None
    is_shared = not b.root.inputs[1].has_one_use
    if is_shared and c.stored_bytes >= b.context.workspace.options.fold_limit:
        return None
    return b.Mul(x, b.const(Tensor(c.dtype, c.shape, np.reciprocal(c.stored))))


@rule("(LogicalAnd | LogicalOr)(x, const(c))", EXACT)
def neutral_truth_value(b: Builder, x: Value, c: Tensor) -> Replacement:
    """x and True, x or False  ->  x"""
    return x if c.is_all(b.root.op.name == "LogicalAnd") and keeps_shape(x, c) else None


@rule("(LogicalAnd | LogicalOr)(_, const(c))", EXACT)
def deciding_truth_value(b: Builder, c: Tensor) -> Replacement:
    """x and False, x or True  ->  that constant"""
    deciding = b.root.op.name == "LogicalOr"
    return _uniform_result(b, deciding) if c.is_all(deciding) else None
