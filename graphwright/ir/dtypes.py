"""Element types. Each exists once, so they compare by identity."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

_REF_OFFSET = 100


class DType:
    __slots__ = ("_numpy", "code", "kind", "name")

    def __init__(self, code: int, name: str, kind: str = "opaque", numpy: Any = None) -> None:
        self.code = code
        self.name = name
        self.kind = kind
        self._numpy: np.dtype[Any] | None = None if numpy is None else np.dtype(numpy)

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any] | None:
        """None for types whose values graphwright never looks at."""
        if self._numpy is None and self is BFLOAT16:
            import ml_dtypes  # Its import can take longer than optimizing a model.

            self._numpy = np.dtype(ml_dtypes.bfloat16)
        return self._numpy

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_ref(self) -> bool:
        return self.code > _REF_OFFSET

    @property
    def base(self) -> DType:
        """The type that reading a reference gives."""
        return from_code(self.code - _REF_OFFSET) if self.is_ref else self

    @property
    def ref(self) -> DType:
        return self if self.is_ref else from_code(self.code + _REF_OFFSET)


UNKNOWN = DType(0, "unknown")
FLOAT32 = DType(1, "f32", "float", np.float32)
FLOAT64 = DType(2, "f64", "float", np.float64)
INT32 = DType(3, "i32", "int", np.int32)
UINT8 = DType(4, "u8", "uint", np.uint8)
INT16 = DType(5, "i16", "int", np.int16)
INT8 = DType(6, "i8", "int", np.int8)
STRING = DType(7, "string", "string", object)
COMPLEX64 = DType(8, "c64", "complex", np.complex64)
INT64 = DType(9, "i64", "int", np.int64)
BOOL = DType(10, "bool", "bool", np.bool_)
BFLOAT16 = DType(14, "bf16", "float")
UINT16 = DType(17, "u16", "uint", np.uint16)
COMPLEX128 = DType(18, "c128", "complex", np.complex128)
FLOAT16 = DType(19, "f16", "float", np.float16)
RESOURCE = DType(20, "resource")
VARIANT = DType(21, "variant")
UINT32 = DType(22, "u32", "uint", np.uint32)
UINT64 = DType(23, "u64", "uint", np.uint64)

BY_NAME = {t.name: t for t in list(globals().values()) if isinstance(t, DType)}
_BY_CODE = {t.code: t for t in BY_NAME.values()}
_BY_NUMPY = {t.numpy: t for t in BY_NAME.values() if t is not BFLOAT16 and t.numpy is not None}


@functools.cache
def from_code(code: int) -> DType:
    """The type with this DataType number. Quantized, 8-bit float and newer types are opaque."""
    if code > _REF_OFFSET and code < 2 * _REF_OFFSET:
        return DType(code, f"{from_code(code - _REF_OFFSET).name}_ref")
    return _BY_CODE.get(code) or DType(code, f"dtype{code}")


def from_numpy(dtype: np.dtype[Any]) -> DType:
    known = _BY_NUMPY.get(dtype)
    if known is None and dtype.name != "bfloat16":
        raise KeyError(dtype)
    return known or BFLOAT16
