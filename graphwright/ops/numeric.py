"""What the arithmetic families share: groups of element types, and reasons to decline."""

from __future__ import annotations

from typing import Any, ClassVar, TypeAlias

import numpy as np

from graphwright.ir import Array, Attrs, DType, Op, Signature, Unsupported, dtypes
from graphwright.ops.strict import is_strict, strict_only

DTypes: TypeAlias = frozenset[DType]

NO_TYPE: DTypes = frozenset()
HALF = frozenset({dtypes.FLOAT16, dtypes.BFLOAT16})
FULL_FLOAT = frozenset({dtypes.FLOAT32, dtypes.FLOAT64})
FLOAT = HALF | FULL_FLOAT
COMPLEX = frozenset({dtypes.COMPLEX64, dtypes.COMPLEX128})
INDEX = frozenset({dtypes.INT32, dtypes.INT64})
SIGNED = INDEX | {dtypes.INT8, dtypes.INT16}
LONG_UNSIGNED = frozenset({dtypes.UINT32, dtypes.UINT64})
INTEGER = SIGNED | LONG_UNSIGNED | {dtypes.UINT8, dtypes.UINT16}
REAL = FLOAT | INTEGER
NUMBER = REAL | COMPLEX
BOOL = frozenset({dtypes.BOOL})
READABLE = NUMBER | BOOL | {dtypes.STRING}

_INEXACT = FLOAT | COMPLEX
_MAX_HALF_TERMS = 16
_MAX_REPEATED_ELEMENTS = 2**24
_MODERATE = 1e9
_HEADROOM = {dtypes.FLOAT16: 15, dtypes.BFLOAT16: 1e9, dtypes.FLOAT32: 1e9, dtypes.FLOAT64: 1e76}


class Numeric(Op):
    """An op whose kernel exists for some element types, and is exact for fewer."""

    accepts: ClassVar[DTypes] = FLOAT
    """The types that TensorFlow's CPU kernel takes and that ours vouches for."""
    exact_for: ClassVar[DTypes] = INTEGER | BOOL

    def __init__(self, name: str, attrs: Attrs, signature: Signature | None = None) -> None:
        super().__init__(name, attrs, signature)
        self.operand_dtype: DType = self.attr("T") or self.attr("Ta") or dtypes.BOOL
        self.exact = self.operand_dtype in self.exact_for

    @strict_only
    def require_kernel(self, *operands: Array) -> None:
        """Decline a type without a kernel, and any of these operands that is a huge splat."""
        if any(x.size > _MAX_REPEATED_ELEMENTS and 0 in x.strides for x in operands):
            raise Unsupported("a huge uniform operand must not become memory")
        if self.operand_dtype not in self.accepts:
            raise Unsupported(f"{self.name} has no kernel for {self.operand_dtype}")

    def working(self, x: Array) -> Array:
        """Convert an operand to the type to compute in: the widest, for an inexact fold."""
        if self.exact or self.operand_dtype not in _INEXACT:
            return x
        if not is_strict():
            return widened(x)
        if self.operand_dtype.is_complex:
            require_moderate(x)
            return x.astype(np.complex128, copy=False)
        return x.astype(np.float64, copy=False)

    def rounded(self, result: Any, output: int = 0) -> Array:
        """Round a result to the type of an output."""
        array = np.asarray(result).astype(self.output_dtypes[output].numpy, copy=False)
        if self.operand_dtype.is_complex and not self.exact:
            require_finite(array)
        return array

    @strict_only
    def require_short_sum(self, terms: int) -> None:
        """Decline a long 16-bit sum: TensorFlow may round each partial sum, and drift far."""
        if terms > _MAX_HALF_TERMS and self.operand_dtype in HALF:
            raise Unsupported("a long 16-bit accumulation depends on its order")


def widened(x: Array) -> Array:
    """Convert 16-bit floats to float32, for which NumPy has fast kernels."""
    return x.astype(np.float32) if x.itemsize == 2 and is_float(x) else x


def namespace(*arrays: Any) -> Any:
    """Return numpy, or jax.numpy if an array is JAX's, so that a kernel serves both executors."""
    foreign = (x for x in arrays if not isinstance(x, np.ndarray | np.generic | int | float))
    return next((x.__array_namespace__() for x in foreign if x is not None), np)


def is_float(x: Array) -> bool:
    """Whether an array holds real floats, bfloat16 included."""
    return dtypes.from_numpy(x.dtype).is_float


@strict_only
def require_finite(*arrays: Array) -> None:
    """Decline NaN and infinity."""
    if not all(np.isfinite(x).all() for x in arrays):
        raise Unsupported("kernels treat NaN and infinity differently")


@strict_only
def require_headroom(*arrays: Array) -> None:
    """Decline numbers of which four could overflow when multiplied in some order."""
    for x in arrays:
        if not (np.abs(x) <= _HEADROOM[dtypes.from_numpy(x.dtype)]).all():
            raise Unsupported("an intermediate result may overflow")


@strict_only
def require_moderate(*arrays: Array) -> None:
    """Decline very large and very small numbers, at which equivalent formulas disagree."""
    for x in arrays:
        size = np.abs(x)
        if not (((size > 1 / _MODERATE) & (size < _MODERATE)) | (size == 0)).all():
            raise Unsupported("an intermediate result may leave the type's range")


@strict_only
def require_no_negative_zero(*arrays: Array) -> None:
    """Decline -0."""
    if any(is_float(x) and (np.signbit(x) & (x == 0)).any() for x in arrays):
        raise Unsupported("the sign of the resulting zero depends on the processor")


@strict_only
def require_no_nan(*arrays: Array) -> None:
    """Decline NaN."""
    if any(is_float(x) and np.isnan(x).any() for x in arrays):
        raise Unsupported("comparing with NaN depends on the processor")


@strict_only
def require_total_order(*arrays: Array) -> None:
    """Decline NaN and -0, on whose order kernels disagree."""
    require_no_nan(*arrays)
    require_no_negative_zero(*arrays)
