"""Element-wise ops. At a kink, the derivative is TensorFlow's rather than JAX's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphwright.executors.xla.table import Site, define, lowers, share
from graphwright.executors.xla.values import Operand, Traced, is_float, is_known
from graphwright.ops.activations import SELU_SCALE, SELU_SCALED_ALPHA


def with_slope_of(
    value: Callable[..., Traced], other: Callable[..., Traced]
) -> Callable[..., Traced]:
    """The first function's values, with the derivative of the second."""
    function = jax.custom_jvp(lambda *operands: value(*operands))
    function.defjvp(lambda at, along: (function(*at), jax.jvp(other, at, along)[1]))
    return lambda *operands: (function if is_float(operands[0]) else value)(*operands)


_maximum = with_slope_of(jnp.maximum, lambda x, y: jnp.where(x >= y, x, y))
_minimum = with_slope_of(jnp.minimum, lambda x, y: jnp.where(x <= y, x, y))


def _unless_zero(function: Callable[..., Traced], position: int) -> Callable[..., Traced]:
    def form(x: Traced, y: Traced) -> Traced:
        is_zero = (x, y)[position] == 0
        return jnp.where(is_zero, 0, function(x, jnp.where(is_zero, 1, y)))

    return form


def _shift(function: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda x, count: function(x, count.clip(0, 8 * x.dtype.itemsize - 1))


# fmt: off
define(
    Neg=jnp.negative, Abs=with_slope_of(jnp.abs, lambda x: x * jnp.sign(x)), Sign=jnp.sign,
    Square=jnp.square, Reciprocal=jnp.reciprocal, Inv=jnp.reciprocal, Sqrt=jnp.sqrt,
    Rsqrt=lax.rsqrt, Exp=jnp.exp, Expm1=jnp.expm1, Log=jnp.log, Log1p=jnp.log1p,
    Sigmoid=lax.logistic, Erf=lax.erf, Erfc=lax.erfc, Lgamma=lax.lgamma, Digamma=lax.digamma,
    Sin=jnp.sin, Cos=jnp.cos, Tan=jnp.tan, Asin=jnp.arcsin, Acos=jnp.arccos, Atan=jnp.arctan,
    Sinh=jnp.sinh, Cosh=jnp.cosh, Tanh=jnp.tanh, Asinh=jnp.arcsinh, Acosh=jnp.arccosh,
    Atanh=jnp.arctanh, Floor=jnp.floor, Ceil=jnp.ceil, Rint=jnp.rint, Round=jnp.round,
    IsNan=jnp.isnan, IsInf=jnp.isinf, IsFinite=jnp.isfinite, LogicalNot=jnp.logical_not,
    Invert=jnp.invert, Real=jnp.real, Imag=jnp.imag, Conj=jnp.conj, ComplexAbs=jnp.abs,
    Angle=jnp.angle,
)
define(
    Pow=jnp.power, Maximum=_maximum, Minimum=_minimum, Atan2=jnp.arctan2,
    SquaredDifference=lambda x, y: (x - y) * jnp.conj(x - y),
    DivNoNan=_unless_zero(jnp.divide, 1), MulNoNan=_unless_zero(jnp.multiply, 1),
    Xdivy=_unless_zero(jnp.divide, 0), Xlogy=_unless_zero(lambda x, y: x * jnp.log(y), 0),
    Xlog1py=_unless_zero(lambda x, y: x * jnp.log1p(y), 0),
    Less=jnp.less, LessEqual=jnp.less_equal, Greater=jnp.greater, GreaterEqual=jnp.greater_equal,
    LogicalAnd=jnp.logical_and, LogicalOr=jnp.logical_or, BitwiseAnd=jnp.bitwise_and,
    BitwiseOr=jnp.bitwise_or, BitwiseXor=jnp.bitwise_xor, LeftShift=_shift(jnp.left_shift),
    RightShift=_shift(jnp.right_shift),
    Complex=lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    SelectV2=jnp.where, ClipByValue=lambda x, low, high: _maximum(_minimum(x, high), low),
)
define(
    Relu=jax.nn.relu, Relu6=lambda x: jax.nn.relu6(x).astype(x.dtype), Elu=jax.nn.elu,
    Selu=jax.nn.selu, Softplus=jax.nn.softplus, Softsign=jax.nn.soft_sign,
    ReluGrad=lambda dy, x: jnp.where(x > 0, dy, 0),
    Relu6Grad=lambda dy, x: jnp.where((x > 0) & (x < 6), dy, 0),
    EluGrad=lambda dy, y: jnp.where(y < 0, dy * (y + 1), dy),
    SeluGrad=lambda dy, y: dy * jnp.where(y < 0, y + SELU_SCALED_ALPHA, SELU_SCALE),
    SoftplusGrad=lambda dy, x: dy * lax.logistic(x),
    SoftsignGrad=lambda dy, x: dy / jnp.square(jnp.abs(x) + 1),
    TanhGrad=lambda y, dy: dy * (1 - y * y), SigmoidGrad=lambda y, dy: dy * y * (1 - y),
    SqrtGrad=lambda y, dy: 0.5 * dy / y, RsqrtGrad=lambda y, dy: -0.5 * dy * y**3,
    ReciprocalGrad=lambda y, dy: -dy * y * y,
)
# fmt: on
share("Bucketize", "UpperBound", "LowerBound")


def _as_written(x: Operand) -> Traced:
    """XLA would regroup the constants of float arithmetic, and drop an added zero."""
    return (
        lax.optimization_barrier(jnp.asarray(x)) if is_known(x) and is_float(x) else jnp.asarray(x)
    )


_ARITHMETIC = {"Add": jnp.add, "AddV2": jnp.add, "Sub": jnp.subtract, "Mul": jnp.multiply}


@lowers(*_ARITHMETIC)
def arithmetic(at: Site, x: Operand, y: Operand) -> Traced:
    return _ARITHMETIC[at.op.name](_as_written(x), _as_written(y))


@lowers("RealDiv", "Div", "TruncateDiv", "FloorDiv", "FloorMod", "Mod", "TruncateMod")
def divide(at: Site, x: Traced, y: Operand) -> Traced:
    if is_float(x) and y.shape != x.shape:  # XLA would multiply by the divisor's reciprocal.
        y = lax.optimization_barrier(jnp.broadcast_arrays(x, y)[1])
    y = _as_written(y)
    is_whole = jnp.issubdtype(x.dtype, jnp.integer)
    if is_whole:
        at.require(y != 0, "integer division by zero")
    if at.op.name.endswith("Mod"):
        return (jnp.mod if at.op.name == "FloorMod" else jnp.fmod)(x, y)
    if at.op.name == "FloorDiv":
        return x // y if is_whole else jnp.floor(x / y)
    quotient = lax.div(*jnp.broadcast_arrays(x, y))
    return quotient if is_whole or at.op.name != "TruncateDiv" else jnp.trunc(quotient)


@lowers("Equal", "NotEqual")
def equal(at: Site, x: Traced, y: Traced) -> Any:
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    if not at["incompatible_shape_error"] and any(a != b and 1 not in (a, b) for a, b in pairs):
        return jnp.asarray(at.op.name == "NotEqual")
    return x == y if at.op.name == "Equal" else x != y


@lowers("Select")
def select(_: Site, choice: Traced, x: Traced, y: Traced) -> Traced:
    return jnp.where(choice.reshape(choice.shape + (1,) * (x.ndim - choice.ndim)), x, y)


@lowers("LeakyRelu", "LeakyReluGrad")
def leak(at: Site, *operands: Traced) -> Traced:
    return jnp.where(operands[-1] > 0, operands[0], operands[0] * at["alpha"])


@lowers("Cast")
def cast(at: Site, x: Traced) -> Traced:
    if at["Truncate"] and (x.dtype, at.dtype()) == (jnp.float32, jnp.bfloat16):
        upper = (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.uint16)
        return jnp.where(jnp.isnan(x), jnp.nan, lax.bitcast_convert_type(upper, jnp.bfloat16))
    is_real = not jnp.issubdtype(at.dtype(), jnp.complexfloating)
    return (x.real if is_real and jnp.iscomplexobj(x) else x).astype(at.dtype())


@lowers("Bitcast")
def bitcast(at: Site, x: Traced) -> Traced:
    return lax.bitcast_convert_type(x, at.dtype())


@lowers("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(at: Site, x: Traced, *bounds: Traced) -> Traced:
    """The gradient passes through the rounding, and stops at the ends of the range."""
    low, high = bounds or (jnp.float32(at["min"]), jnp.float32(at["max"]))
    first, last = float(at["narrow_range"]), 2.0 ** at["num_bits"] - 1
    is_unset = (low == 0) & (high == 0)
    step = lax.stop_gradient(jnp.where(is_unset, 1, high - low) / (last - first))
    zero = lax.stop_gradient(jnp.floor(jnp.clip(first - low / step, first, last) + 0.5))
    bottom, top = (first - zero) * step, (last - zero) * step
    rounded = (jnp.floor((jnp.clip(x, bottom, top) - bottom) / step + 0.5) + first - zero) * step
    passed = jnp.where(x < bottom, low, jnp.where(x > top, high, x))
    return jnp.where(is_unset, 0, lax.stop_gradient(rounded) + (passed - lax.stop_gradient(passed)))
