"""Element-wise functions of one operand, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphwright.ir import Array, Op, dtypes, traits
from graphwright.ir.traits import CLEAR, DENY, EDGE, INFER, NONE, SMOOTH, THRESHOLD, Conditioning
from graphwright.ops import numeric
from graphwright.ops.elementwise import POLE, ROUNDS, Gradient, Row, Unary
from graphwright.ops.numeric import BOOL, COMPLEX, FLOAT, FULL_FLOAT, INDEX, INTEGER, REAL, SIGNED
from graphwright.ops.registry import derive, register

_ERFC_FIT = (
    *(0.154187677, -0.731044003, 1.274340882, -0.851871247, 0.047516870),
    *(-0.066040031, 0.057252596, 0.381962183, 0.999169039, -1.265473913),
)
"""A least-squares fit of log(erfc(x) / t) + x * x in t = 2 / (2 + x), highest power first."""


def _complement_in_float32(x: Array) -> Any:
    """erfc to about 1e-6 of its value, and far faster than element by element."""
    size = np.abs(x)
    t = 2 / (2 + size)
    exponent = t * _ERFC_FIT[0]
    for coefficient in _ERFC_FIT[1:-1]:
        exponent += coefficient
        exponent *= t
    tail = t * np.exp(exponent + _ERFC_FIT[-1] - size * size)
    return np.where(x < 0, 2 - tail, tail)


def _error_function(function: Callable[[float], float]) -> Callable[[Array], Array]:
    """NumPy lacks these. TensorFlow's double-precision kernel gives NaN for huge operands."""

    def kernel(x: Array) -> Any:
        numeric.require_headroom(x)
        if x.dtype != np.float32:
            return np.fromiter(map(function, x.flat), np.float64, x.size).reshape(x.shape)
        complement = _complement_in_float32(x)
        if function is math.erfc:
            return complement
        series = x * (2 / math.sqrt(math.pi)) * (1 - x * x * (1 / 3 - x * x / 10))
        return np.where(np.abs(x) < 0.125, series, 1 - complement)

    return kernel


def _sign(x: Array) -> Any:
    numeric.require_total_order(x)
    return np.sign(x)


def _round(x: Array) -> Any:
    if dtypes.from_numpy(x.dtype).is_integer:
        return x
    nearest = np.rint(x)
    numeric.require_no_negative_zero(nearest)
    return nearest


def _sqrt_grad(y: Array, dy: Array) -> Any:
    dx = 0.5 * dy / np.conj(y)
    numeric.require_finite(dx)  # Only some kernels take 0 / 0 for 0.
    return np.where(dy == 0, 0, dx)


_SQUASHES: dict[str, Any] = {"precision": INFER, "saturates": True, "is_increasing": True}

# Complex functions with branch cuts or poles are left to TensorFlow. Its vectorized square root
# and reciprocal refine an estimate, so they are not correctly rounded.
# Sin and Cos are thresholds because a large angle has few digits after the point.
Unary.define(
    Neg=Row(np.negative, FLOAT | COMPLEX | SIGNED, REAL, precision=CLEAR, is_involution=True),
    Abs=Row(
        np.abs, FLOAT | SIGNED, REAL, precision=CLEAR, sign=traits.NOT_NEGATIVE, is_idempotent=True
    ),
    Sign=Row(_sign, FLOAT | SIGNED, REAL, conditioning=EDGE, is_idempotent=True),
    Square=Row(np.square, REAL | COMPLEX, REAL, precision=DENY, sign=traits.NOT_NEGATIVE),
    Reciprocal=Row(np.reciprocal, FLOAT | COMPLEX, precision=DENY, sign=traits.INHERITED, **POLE),
    Inv=Row(np.reciprocal, FLOAT | COMPLEX, precision=DENY, sign=traits.INHERITED, **POLE),
    Sqrt=Row(np.sqrt, FLOAT, precision=INFER, sign=traits.INHERITED, **POLE),
    Rsqrt=Row(lambda x: 1 / np.sqrt(x), FLOAT, precision=DENY, sign=traits.INHERITED, **POLE),
    Expm1=Row(np.expm1, FLOAT, precision=DENY, is_increasing=True),
    Log=Row(np.log, FLOAT, precision=DENY, **POLE),
    Log1p=Row(np.log1p, FLOAT, precision=DENY, **POLE),
    Sigmoid=Row(lambda x: 1 / (1 + np.exp(-x)), FLOAT, sign=traits.POSITIVE, **_SQUASHES),
    Erf=Row(_error_function(math.erf), FLOAT, **_SQUASHES),
    Erfc=Row(_error_function(math.erfc), FLOAT, precision=INFER),
    Sin=Row(np.sin, FLOAT, conditioning=THRESHOLD),
    Cos=Row(np.cos, FLOAT, conditioning=THRESHOLD, saturates=True),
    Tan=Row(np.tan, FLOAT, conditioning=EDGE),
    Asin=Row(np.arcsin, FLOAT, conditioning=EDGE),
    Acos=Row(np.arccos, FLOAT, conditioning=EDGE),
    Atan=Row(np.arctan, FLOAT),
    Sinh=Row(np.sinh, FLOAT, precision=DENY),
    Cosh=Row(np.cosh, FLOAT, precision=DENY, sign=traits.POSITIVE),
    Tanh=Row(np.tanh, FLOAT, **_SQUASHES),
    Asinh=Row(np.arcsinh, FLOAT),
    Acosh=Row(np.arccosh, FLOAT, conditioning=EDGE),
    Atanh=Row(np.arctanh, FLOAT, conditioning=EDGE),
    Floor=Row(np.floor, FLOAT, FLOAT, **ROUNDS, is_idempotent=True, is_increasing=True),
    Ceil=Row(np.ceil, FLOAT, FLOAT, **ROUNDS, is_idempotent=True, is_increasing=True),
    Rint=Row(np.rint, FULL_FLOAT, FLOAT, **ROUNDS, is_idempotent=True),
    Round=Row(_round, FLOAT | INDEX, REAL, **ROUNDS),
    IsNan=Row(np.isnan, FLOAT, FLOAT, conditioning=NONE),
    IsInf=Row(np.isinf, FLOAT, FLOAT, conditioning=NONE),
    IsFinite=Row(np.isfinite, FLOAT, FLOAT, conditioning=NONE),
    LogicalNot=Row(np.logical_not, BOOL, BOOL, is_involution=True),
    Invert=Row(np.invert, INTEGER, INTEGER, is_involution=True),
    Real=Row(np.real, COMPLEX, COMPLEX),
    Imag=Row(np.imag, COMPLEX, COMPLEX),
    Conj=Row(np.conj, COMPLEX, COMPLEX, is_involution=True),
    ComplexAbs=Row(np.abs, COMPLEX),
    Angle=Row(np.angle, COMPLEX, conditioning=EDGE),
)

derive(Op, "Erfinv Ndtri Lgamma Digamma", conditioning=EDGE)


@register()
class Exp(Unary):
    row = Row(np.exp, FLOAT | COMPLEX)
    accepts, exact_for = FLOAT | COMPLEX, numeric.NO_TYPE
    precision, sign = DENY, traits.POSITIVE
    saturates = is_increasing = True

    @functools.cached_property
    def conditioning(self) -> Conditioning:
        return THRESHOLD if self.operand_dtype.is_complex else SMOOTH  # As Sin and Cos are.


# Each takes the function's result and the gradient that arrives there.
Gradient.define(
    TanhGrad=Row(lambda y, dy: dy * (1 - y * y), FLOAT),
    SigmoidGrad=Row(lambda y, dy: dy * y * (1 - y), FLOAT),
    SqrtGrad=Row(_sqrt_grad, FLOAT, precision=None),
    RsqrtGrad=Row(
        lambda y, dy: np.where(dy == 0, 0, -0.5 * dy * np.conj(y) ** 3), FLOAT, precision=None
    ),
)


derive(Op, "ReciprocalGrad InvGrad", is_backward=True, conditioning=SMOOTH)
