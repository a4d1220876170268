"""Element-wise functions of two broadcast operands, and the sum of many."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from graphwright.ir import Array, Attrs, dtypes, shapes, traits
from graphwright.ir.op import Computed, Inferred, Op, Signature, Unsupported
from graphwright.ir.shapes import Dim, ShapeError, TensorType
from graphwright.ir.sizes import Types, elements
from graphwright.ir.symbols import Symbolic
from graphwright.ir.traits import CLEAR, DENY, DIVISOR, EDGE, INFER, SMOOTH, STEP, THRESHOLD, Ports
from graphwright.ops import numeric
from graphwright.ops.elementwise import POLE, Binary, Row, overflowing
from graphwright.ops.families import KeepsShape, Summation
from graphwright.ops.numeric import (
    BOOL,
    COMPLEX,
    FLOAT,
    FULL_FLOAT,
    INDEX,
    INTEGER,
    NUMBER,
    READABLE,
    REAL,
    SIGNED,
    Numeric,
    is_float,
)
from graphwright.ops.registry import derive, interchangeable, register
from graphwright.ops.strict import decline, is_strict

Kernel = Callable[[Array, Array], Any]

_SMALLEST_NORMAL = {2: 2.0**-126, 4: 2.0**-126, 8: 2.0**-1022}
"""By item size. 16-bit types are computed in 32 bits."""


def _require_divisible(x: Array, y: Array) -> None:
    if not (x.size and y.size):
        return
    if not y.all():
        raise ZeroDivisionError("integer division by zero")
    if x.dtype.kind == "i" and ((x == np.iinfo(x.dtype).min) & (y == -1)).any():
        decline("the quotient overflows")


def _divide(x: Array, y: Array) -> Any:
    return (x - _truncate_mod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _truncate_divide(x: Array, y: Array) -> Any:
    return np.trunc(x / y) if is_float(x) else _divide(x, y)


def _floor_divide(x: Array, y: Array) -> Any:
    if not is_float(x):
        _require_divisible(x, y)
        return x // y
    quotient = x / y
    size = np.abs(quotient.astype(np.float64))
    if (is_denormal := (size > 0) & (size < _SMALLEST_NORMAL[x.itemsize])).any():
        decline("a denormal quotient may be flushed to zero before it is rounded down")
        quotient = np.where(is_denormal, np.copysign(np.zeros_like(quotient), quotient), quotient)
    return np.floor(quotient)


def _truncate_mod(x: Array, y: Array) -> Any:
    if not is_float(x):
        _require_divisible(x, y)
    return np.fmod(x, y)


def _floor_mod(x: Array, y: Array) -> Any:
    """Unlike NumPy's, a zero remainder keeps the sign of `x`."""
    rest = _truncate_mod(x, y)
    return np.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _extreme(choose: Kernel) -> Kernel:
    def kernel(x: Array, y: Array) -> Any:
        if is_strict() and is_float(x) and ((x == y) & (np.signbit(x) != np.signbit(y))).any():
            raise Unsupported("which of 0 and -0 is chosen depends on the processor")
        return choose(x, y)

    return kernel


def _power(x: Array, y: Array) -> Any:
    if y.size == 1 and is_float(y) and y == 0.5:  # NumPy takes the root, which differs at these.
        x = np.where((x == 0) | (x == -np.inf), np.abs(x), x)
    return np.power(x, y)


def _squared_difference(x: Array, y: Array) -> Any:
    difference = x - y
    return difference * (np.conj(difference) if x.dtype.kind == "c" else difference)


def _zero_where_left_is(function: Kernel) -> Kernel:
    def kernel(x: Array, y: Array) -> Any:
        numeric.require_no_negative_zero(x)
        return np.where(x == 0, x, function(x, y))

    return kernel


def _zero_where_right_is(function: Kernel) -> Kernel:
    return lambda x, y: np.where(y == 0, np.zeros((), y.dtype), function(x, y))


def _shift(function: Kernel) -> Kernel:
    def kernel(x: Array, y: Array) -> Any:
        if ((y < 0) | (y >= 8 * x.itemsize)).any():
            decline("shifting by the type's width or more is implementation-defined")
            y = np.clip(y, 0, 8 * x.itemsize - 1)
        return function(x, y)

    return kernel


def _complex(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), f"c{2 * real.itemsize}")
    result.real, result.imag = real, imag
    return result


def _size_sum(*sizes: Dim) -> Dim:
    return overflowing(shapes.total(sizes), sizes)


def _size_product(*sizes: Dim) -> Dim:
    return overflowing(shapes.product(sizes), sizes)


def _size_difference(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a - b
    if isinstance(a, Symbolic) and isinstance(b, Symbolic) and a.symbols == b.symbols:
        unit = Symbolic(1, a.symbols, a.may_wrap or b.may_wrap)
        return shapes.product((a.factor - b.factor, unit))
    return a if b == 0 else None


def _size_quotient(a: Dim, b: Dim) -> Dim:
    """Where rounding down and rounding towards zero agree."""
    if not isinstance(b, int) or b <= 0:
        return None
    return a // b if isinstance(a, int) and a >= 0 else shapes.quotient(a, b)


def _size_remainder(a: Dim, b: Dim) -> Dim:
    if a is None or not isinstance(b, int) or b == 0:
        return None
    if isinstance(a, int):
        return a % b
    return None if a.factor % b or a.may_wrap else 0


def _size_maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    if isinstance(a, int):
        a, b = b, a
    return a if a == b or (isinstance(b, int) and b <= 0 and not shapes.may_wrap(a)) else None


_CLAMPS: dict[str, Any] = {"precision": CLEAR, "clamps": True, "zero_sign_varies": True}

# Sub is a threshold because the difference of close numbers has few digits.
Binary.define(
    Sub=Row(np.subtract, NUMBER, NUMBER, _size_difference, precision=INFER, conditioning=THRESHOLD),
    Mul=Row(
        np.multiply,
        NUMBER,
        REAL,
        _size_product,
        commutative=True,
        precision=INFER,
        sign=traits.OF_ALL,
    ),
    Maximum=Row(_extreme(np.maximum), REAL, REAL, _size_maximum, sign=traits.OF_ANY, **_CLAMPS),
    Minimum=Row(_extreme(np.minimum), REAL, REAL, sign=traits.OF_ALL, **_CLAMPS),
    Pow=Row(_power, FLOAT | SIGNED, SIGNED, precision=DENY, critical_operands=(0,), **POLE),
    SquaredDifference=Row(
        _squared_difference,
        FLOAT | COMPLEX | INDEX,
        REAL,
        commutative=True,
        precision=DENY,
        conditioning=THRESHOLD,
        sign=traits.NOT_NEGATIVE,
    ),
    Atan2=Row(np.arctan2, FLOAT, conditioning=EDGE),
    MulNoNan=Row(_zero_where_right_is(np.multiply), FLOAT, FLOAT),
    Xlogy=Row(
        _zero_where_left_is(lambda x, y: x * np.log(y)), FLOAT, critical_operands=(1,), **POLE
    ),
    LogicalAnd=Row(np.logical_and, BOOL, BOOL, commutative=True),
    LogicalOr=Row(np.logical_or, BOOL, BOOL, commutative=True),
    BitwiseAnd=Row(np.bitwise_and, INTEGER, INTEGER, commutative=True),
    BitwiseOr=Row(np.bitwise_or, INTEGER, INTEGER, commutative=True),
    BitwiseXor=Row(np.bitwise_xor, INTEGER, INTEGER, commutative=True),
    LeftShift=Row(_shift(np.left_shift), INTEGER, INTEGER),
    RightShift=Row(_shift(np.right_shift), INTEGER, INTEGER),
    Complex=Row(_complex, FULL_FLOAT, FULL_FLOAT),
)


derive(Op, "Xlog1py", critical_operands=(1,), **POLE)


class Division(Binary):
    """A quotient or a remainder."""

    @property
    def checks_values(self) -> bool:
        return self.operand_dtype.is_integer


class _Quotient(Division):
    conditioning, critical_operands, defined_for_positives = DIVISOR, (1,), True


class _WholeDivision(Division):
    conditioning = STEP


_Quotient.define(
    RealDiv=Row(np.divide, FLOAT | COMPLEX, FLOAT, precision=INFER, sign=traits.OF_ALL),
    Div=Row(_divide, NUMBER, REAL, _size_quotient),
    DivNoNan=Row(_zero_where_right_is(np.divide), FLOAT, FLOAT),
    Xdivy=Row(_zero_where_left_is(np.divide), FLOAT, FLOAT, zero_sign_varies=True),
)
_WholeDivision.define(
    TruncateDiv=Row(_truncate_divide, REAL, REAL),
    FloorDiv=Row(_floor_divide, REAL, REAL, _size_quotient, stops_gradient=True),
    FloorMod=Row(_floor_mod, REAL, REAL, _size_remainder),
    Mod=Row(_truncate_mod, FULL_FLOAT | INDEX, REAL),
    TruncateMod=Row(_truncate_mod, FULL_FLOAT | INDEX, REAL),
)


class Add(Summation, Binary):
    """The sum of two broadcast operands. The first version also joins strings."""

    commutative = True
    sign = traits.OF_SUM

    def __init__(self, name: str, attrs: Attrs, signature: Signature | None = None) -> None:
        super().__init__(name, attrs, signature)
        self.commutative = self.operand_dtype is not dtypes.STRING

    def rounded(self, result: Any, output: int = 0) -> Array:
        # Without the type, NumPy would strip the trailing zero bytes of a lone string.
        return np.asarray(result, self.operand_dtype.numpy)


_FIRST_ADDS = FLOAT | COMPLEX | SIGNED | {dtypes.UINT8, dtypes.STRING}
Add.define(
    Add=Row(np.add, _FIRST_ADDS, _FIRST_ADDS, _size_sum),
    AddV2=Row(np.add, NUMBER, NUMBER, _size_sum),
)
interchangeable("Add", "AddV2")


class Comparison(Binary):
    """A test of two operands' order or equality."""

    negation: ClassVar[str] = ""
    """The op with the opposite result, as long as no ordered operand is NaN."""


Comparison.define(
    Less=Row(np.less, REAL, REAL, negation="GreaterEqual"),
    LessEqual=Row(np.less_equal, REAL, REAL, negation="Greater"),
    Greater=Row(np.greater, REAL, REAL, negation="LessEqual"),
    GreaterEqual=Row(np.greater_equal, REAL, REAL, negation="Less"),
)


class Equality(Comparison):
    """Without `incompatible_shape_error`, shapes that do not broadcast give one scalar."""

    conditioning = STEP

    incompatible_shape_error: bool

    def __init__(self, name: str, attrs: Attrs, signature: Signature | None = None) -> None:
        super().__init__(name, attrs, signature)
        self.elementwise = self.incompatible_shape_error

    def infer(self, x: TensorType, y: TensorType) -> Inferred:
        if self.elementwise or x.shape == () or y.shape == () or shapes.same(x.shape, y.shape):
            return super().infer(x, y)
        if shapes.all_ints(x.shape) is None or shapes.all_ints(y.shape) is None:
            return None
        try:
            return super().infer(x, y)
        except ShapeError:
            return TensorType(dtypes.BOOL, ())

    def compute(self, *operands: Array) -> Computed:
        self.require_kernel()
        if not self.elementwise:
            try:
                shapes.broadcast(*(x.shape for x in operands))
            except ShapeError:
                return np.array(self.name == "NotEqual")
        return super().compute(*operands)


Equality.define(
    Equal=Row(np.equal, READABLE, READABLE, commutative=True, negation="NotEqual"),
    NotEqual=Row(np.not_equal, READABLE, READABLE, commutative=True, negation="Equal"),
)


@register()
class AccumulateNV2(KeepsShape):
    """An AddN that TensorFlow rewrites before it runs a graph."""

    conditioning = SMOOTH

    def run(self, *terms: Array) -> Computed:
        functools.reduce(shapes.merge_shapes, [x.shape for x in terms], self.attr("shape").dims)
        return functools.reduce(operator.add, terms)


@register()
class AddN(Summation, Numeric):
    accepts = NUMBER
    conditioning = SMOOTH
    may_overwrite_operand = is_row_wise = True
    ports = Ports(None)

    def __init__(self, name: str, attrs: Attrs, signature: Signature | None = None) -> None:
        super().__init__(name, attrs, signature)
        # TensorFlow starts with whichever operand it can overwrite.
        self.exact |= self.attr("N") <= 2

    def infer(self, *terms: TensorType) -> Inferred:
        shape = functools.reduce(shapes.merge_shapes, [term.shape for term in terms], None)
        return TensorType(self.operand_dtype, shape)

    def compute(self, *terms: Array) -> Computed:
        self.require_kernel()
        self.require_short_sum(len(terms))
        if len({term.shape for term in terms}) != 1:
            raise ShapeError("the terms must have one shape")
        return self.rounded(functools.reduce(np.add, map(self.working, terms)))

    def flops(self, inputs: Types, outputs: Types) -> int:
        return elements(outputs[0]) * (len(inputs) - 1)
