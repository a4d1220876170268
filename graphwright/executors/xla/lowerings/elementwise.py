"""Element-wise ops. At a kink or a pole, the derivative is TensorFlow's rather than JAX's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphwright.executors.xla import derivatives
from graphwright.executors.xla.arrays import as_traced, is_float, is_inexact, opaque
from graphwright.executors.xla.derivatives import Function, times_unless_zero, with_partials
from graphwright.executors.xla.table import Site, define, lowers, share
from graphwright.executors.xla.values import Operand, Traced
from graphwright.ops.activations import SELU_SCALE, SELU_SCALED_ALPHA


def _unless_zero(function: Function, position: int) -> Function:
    def guarded(x: Traced, y: Traced) -> Traced:
        is_zero = (x, y)[position] == 0
        return jnp.where(is_zero, 0 if position else x, function(x, jnp.where(is_zero, 1, y)))

    return guarded


def _quotient(x: Traced, y: Traced) -> Traced:
    return lax.div(*jnp.broadcast_arrays(x, y))


def _with_slopes(function: Function, *slopes: Function) -> Function:
    """Give a function its derivatives, each a function of the result and the operands."""
    return with_partials(function, *(lambda t, *at, f=f: t * f(*at) for f in slopes))


def _with_pole(function: Function, slope: Function) -> Function:
    """At a pole, or outside the domain, TensorFlow still passes a gradient of 0 on as 0."""
    return with_partials(function, lambda t, y, _: times_unless_zero(slope(y), t))


def _choice(function: Function, is_first: Function) -> Function:
    return with_partials(
        function,
        lambda t, _, x, y: jnp.where(is_first(x, y), t, 0),
        lambda t, _, x, y: jnp.where(is_first(x, y), 0, t),
    )


def _gated(function: Function, is_open: Function) -> Function:
    return with_partials(function, lambda t, _, x: jnp.where(is_open(x), t, 0))


def _log_of_base(x: Traced) -> Traced:
    return jnp.log(jnp.where(x != 0 if jnp.iscomplexobj(x) else x > 0, x, 1))


def _elu_slope(y: Traced) -> Traced:
    return jnp.where(y < 0, y + 1, 1)


def _selu_slope(y: Traced) -> Traced:
    return jnp.where(y >= 0, SELU_SCALE, y + SELU_SCALED_ALPHA)


def _softsign_slope(x: Traced) -> Traced:
    return 1 / jnp.square(_absolute(x) + 1)


def _sqrt_slope(y: Traced) -> Traced:
    return 0.5 / y


def _rsqrt_slope(y: Traced) -> Traced:
    return -0.5 * y**3


def _reciprocal_slope(y: Traced) -> Traced:
    return -y * y


def _digamma(x: Traced) -> Traced:
    return jnp.where(x == 0, -jnp.inf, lax.digamma(x))


def _trigamma(x: Traced) -> Traced:
    return jnp.where(x == jnp.inf, 0, lax.polygamma(jnp.ones_like(x), x))


_absolute = _with_slopes(jnp.abs, lambda _, x: jnp.sign(x))
_divide = with_partials(
    _quotient, lambda t, _, x, y: t / y, lambda t, z, _, y: t * (-opaque(z) / y)
)
_floor_mod = with_partials(jnp.mod, lambda t, *_: t, lambda t, _, x, y: t * -jnp.floor(x / y))
_power = with_partials(
    jnp.power,
    lambda t, _, x, y: t * jnp.power(x, y - 1) * y,
    lambda t, z, x, _: t * _log_of_base(x) * z,
)
_reciprocal = _with_pole(jnp.reciprocal, _reciprocal_slope)
_div_no_nan, _mul_no_nan = _unless_zero(jnp.divide, 1), _unless_zero(jnp.multiply, 1)
_xdivy = _unless_zero(jnp.divide, 0)
_sqrt_grad = _with_slopes(
    lambda y, dy: times_unless_zero(_sqrt_slope(y), dy),
    lambda dx, y, _: -dx / y,
    lambda _, y, dy: _sqrt_slope(y),
)
_clip = with_partials(
    lambda x, low, high: jnp.maximum(jnp.minimum(x, high), low),
    lambda t, _, x, low, high: jnp.where((x < low) | (x > high), 0, t),
    lambda t, _, x, low, high: jnp.where(x < low, t, 0),
    lambda t, _, x, low, high: jnp.where(x > high, t, 0),
)


def _times_log(log: Callable[[Traced], Traced], offset: int) -> Function:
    function = _unless_zero(lambda x, y: x * log(y), 0)
    return _with_slopes(
        function, lambda _, x, y: log(y), lambda _, x, y: _xdivy(x, y + offset if offset else y)
    )


def _shift(function: Function) -> Function:
    return lambda x, count: function(x, count.clip(0, 8 * x.dtype.itemsize - 1))


# fmt: off
define(
    Sign=lambda x: jnp.where(x == 0, 0, jnp.sign(derivatives.constant(x))),
    Square=jnp.square, Reciprocal=_reciprocal, Inv=_reciprocal, Exp=jnp.exp, Log=jnp.log,
    Sqrt=_with_pole(jnp.sqrt, _sqrt_slope), Rsqrt=_with_pole(lax.rsqrt, _rsqrt_slope),
    Expm1=_with_slopes(jnp.expm1, lambda _, x: jnp.exp(x)), Sigmoid=lax.logistic, Erf=lax.erf,
    Erfc=lax.erfc, Lgamma=_with_slopes(lax.lgamma, lambda _, x: _digamma(x)),
    Digamma=_with_slopes(_digamma, lambda _, x: _trigamma(x)),
    Sin=jnp.sin, Cos=jnp.cos, Tan=jnp.tan, Asin=jnp.arcsin, Acos=jnp.arccos, Atan=jnp.arctan,
    Sinh=jnp.sinh, Cosh=jnp.cosh, Tanh=jnp.tanh, Asinh=jnp.arcsinh, Atanh=jnp.arctanh,
    Acosh=_with_slopes(jnp.arccosh, lambda y, _: 1 / jnp.sinh(y)),
    Floor=jnp.floor, Ceil=jnp.ceil, Rint=jnp.rint, Round=jnp.round,
    IsNan=jnp.isnan, IsInf=jnp.isinf, IsFinite=jnp.isfinite, LogicalNot=jnp.logical_not,
    Invert=jnp.invert, Real=jnp.real, Imag=jnp.imag, Conj=jnp.conj, ComplexAbs=jnp.abs,
    Angle=jnp.angle, Log1p=jnp.log1p, Neg=jnp.negative, Abs=_absolute,
)
define(
    Add=jnp.add, AddV2=jnp.add, Sub=jnp.subtract, Mul=jnp.multiply, Atan2=jnp.arctan2,
    Maximum=_choice(jnp.maximum, jnp.greater_equal), Minimum=_choice(jnp.minimum, jnp.less_equal),
    SquaredDifference=_with_slopes(
        lambda x, y: (x - y) * jnp.conj(x - y),
        lambda _, x, y: 2 * jnp.conj(x - y), lambda _, x, y: 2 * jnp.conj(y - x),
    ),
    DivNoNan=with_partials(
        _div_no_nan,
        lambda t, _, x, y: _div_no_nan(t, y), lambda t, z, _, y: t * _div_no_nan(-z, y),
    ),
    MulNoNan=with_partials(
        _mul_no_nan,
        lambda t, _, x, y: _mul_no_nan(t, y),
        lambda t, z, x, _: times_unless_zero(x, jnp.broadcast_to(t, z.shape)),
    ),
    Xdivy=_with_slopes(
        _xdivy, lambda _, x, y: jnp.where(x == 0, 0, 1 / y), lambda _, x, y: _xdivy(-x, y * y)
    ),
    Xlogy=_times_log(jnp.log, 0), Xlog1py=_times_log(jnp.log1p, 1),
    Less=jnp.less, LessEqual=jnp.less_equal, Greater=jnp.greater, GreaterEqual=jnp.greater_equal,
    LogicalAnd=jnp.logical_and, LogicalOr=jnp.logical_or, BitwiseAnd=jnp.bitwise_and,
    BitwiseOr=jnp.bitwise_or, BitwiseXor=jnp.bitwise_xor, LeftShift=_shift(jnp.left_shift),
    RightShift=_shift(jnp.right_shift),
    Complex=lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    SelectV2=jnp.where,
    Select=lambda c, x, y: jnp.where(c.reshape(c.shape + (1,) * (x.ndim - c.ndim)), x, y),
)
define(
    Relu=_gated(lambda x: jnp.maximum(x, 0), lambda x: x > 0),
    Relu6=_gated(lambda x: jnp.clip(x, 0, 6), lambda x: (x > 0) & (x < 6)),
    Elu=_with_slopes(lambda x: jnp.where(x < 0, jnp.expm1(x), x), lambda y, _: _elu_slope(y)),
    Selu=_with_slopes(
        lambda x: jnp.where(x < 0, SELU_SCALED_ALPHA * jnp.expm1(x), SELU_SCALE * x),
        lambda y, _: _selu_slope(y),
    ),
    Softplus=_with_slopes(jax.nn.softplus, lambda _, x: lax.logistic(x)),
    Softsign=_with_slopes(jax.nn.soft_sign, lambda _, x: _softsign_slope(x)),
    ReluGrad=lambda dy, x: jnp.where(x > 0, dy, 0),
    Relu6Grad=lambda dy, x: jnp.where((x > 0) & (x < 6), dy, 0),
    EluGrad=lambda dy, y: dy * _elu_slope(y), SeluGrad=lambda dy, y: dy * _selu_slope(y),
    SoftplusGrad=lambda dy, x: dy * lax.logistic(x),
    SoftsignGrad=lambda dy, x: dy * _softsign_slope(x),
    TanhGrad=lambda y, dy: dy * (1 - y * y), SigmoidGrad=lambda y, dy: dy * y * (1 - y),
    SqrtGrad=lambda y, dy: _sqrt_grad(y.conj(), dy),
    RsqrtGrad=lambda y, dy: times_unless_zero(_rsqrt_slope(y.conj()), dy),
    ReciprocalGrad=lambda y, dy: times_unless_zero(_reciprocal_slope(y.conj()), dy),
)
# fmt: on
share("Bucketize")
lowers("LeakyRelu")(lambda at, x: jnp.where(x > 0, x, x * at["alpha"]))
lowers("LeakyReluGrad")(lambda at, dy, x: jnp.where(x > 0, dy, dy * at["alpha"]))


@lowers("UpperBound", "LowerBound")
def _bound(at: Site, rows: Traced, values: Traced) -> Traced:
    """The op's own kernel loops over the rows."""
    places = jax.vmap(lambda row, wanted: at.op.run(row[None], wanted[None])[0])(rows, values)
    return places.astype(at.dtype())


@lowers("ClipByValue")
def _clip_by_value(_: Site, *operands: Traced) -> Traced:
    if not jnp.iscomplexobj(operands[0]):
        return _clip(*operands)
    return lax.complex(*(_clip(*map(part, operands)) for part in (jnp.real, jnp.imag)))


@lowers("Pow")
def power(at: Site, x: Traced, y: Operand) -> Traced:
    """XLA multiplies instead if it sees a small whole exponent."""
    if jnp.issubdtype(x.dtype, jnp.signedinteger) and x.size:
        at.require(y >= 0, "an integer has a negative exponent")
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return _whole_power(*jnp.broadcast_arrays(x, y))
    if jnp.iscomplexobj(x):  # XLA gives NaN for a power of 0.
        is_zero = (x == 0) & (y.real > 0)
        return jnp.where(is_zero, 0, _power(jnp.where(is_zero, 1, x), as_traced(y)))
    return _power(x, jnp.asarray(y))


def _whole_power(x: Traced, y: Traced) -> Traced:
    """JAX would look at only six bits of the exponent."""

    def step(bit: Traced, carry: tuple[Traced, Traced]) -> tuple[Traced, Traced]:
        result, square = carry
        return jnp.where((y >> bit.astype(y.dtype)) & 1, result * square, result), square * square

    return lax.fori_loop(0, 8 * y.dtype.itemsize, step, (jnp.ones_like(x), x))[0]


def _division(function: Function) -> Function:
    def lowering(at: Site, x: Traced, y: Operand) -> Traced:
        if not is_inexact(x) and x.size:
            at.require(y != 0, "integer division by zero")
        y = as_traced(y)
        if is_float(x) and y.shape != x.shape:  # XLA would multiply by the divisor's reciprocal.
            y = opaque(jnp.broadcast_arrays(x, y)[1])
        return function(x, y)

    return lowering


lowers("RealDiv", "Div")(_division(_divide))
lowers("TruncateDiv")(_division(lambda x, y: jnp.trunc(_divide(x, y))))
lowers("FloorDiv")(_division(lambda x, y: jnp.floor(x / y) if is_inexact(x) else x // y))
lowers("FloorMod")(_division(_floor_mod))
lowers("Mod", "TruncateMod")(_division(jnp.fmod))


@lowers("Equal", "NotEqual")
def _equal(at: Site, x: Traced, y: Traced) -> Any:
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    if not at["incompatible_shape_error"] and any(a != b and 1 not in (a, b) for a, b in pairs):
        return jnp.asarray(at.op.name == "NotEqual")
    return x == y if at.op.name == "Equal" else x != y


@lowers("Cast")
def _cast(at: Site, x: Traced) -> Traced:
    if at.op.truncates:
        x = derivatives.straight_through(at.op.truncated(derivatives.constant(x)), x)
    is_real = not jnp.issubdtype(at.dtype(), jnp.complexfloating)
    y = (x.real if is_real and jnp.iscomplexobj(x) else x).astype(at.dtype())
    # XLA would skip the rounding if a later op widens the result again.
    return opaque(y) if is_float(y) and y.dtype.itemsize < x.dtype.itemsize else y


@lowers("Bitcast")
def _bitcast(at: Site, x: Traced) -> Traced:
    dtype, x = at.dtype(), derivatives.constant(x)
    if dtype.itemsize > x.dtype.itemsize:
        return x.view(dtype).squeeze(-1)
    return (x if dtype.itemsize == x.dtype.itemsize else x[..., None]).view(dtype)
