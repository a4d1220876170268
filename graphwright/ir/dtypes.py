"""Element types. Each exists once, so they compare by identity."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

_REF_OFFSET = 100


class DType:
    """One of TensorFlow's DataTypes."""

    def __init__(
        self, code: int, name: str, kind: str = "opaque", storage: Any = None, width: int = 1
    ) -> None:
        self.code = code
        self.name = name
        self.kind = kind
        self._storage: np.dtype[Any] | None = None if storage is None else np.dtype(storage)
        self.width = width if self._storage is None else self._storage.itemsize
        """Bytes for each element. Types that are not known count as one."""
        self.is_float, self.is_complex = kind == "float", kind == "complex"
        self.is_inexact = self.is_float or self.is_complex
        """Its arithmetic rounds."""
        self.is_integer = kind in ("int", "uint")
        """A plain integer type, which a quantized one is not."""
        self.is_quantized = kind == "quantized"
        """It is qint8 or the like."""
        self.is_opaque = kind in ("opaque", "quantized")
        """Its values are only passed on. A quantized one means nothing without a range."""
        self.is_ref = code > _REF_OFFSET
        """It is the type of a reference variable's output."""
        self.is_handle = name == "resource" or self.is_ref
        """Its values refer to state: a resource, or a reference variable."""
        self.is_container = name == "variant" or self.is_handle
        """Its values hold tensors, as variables, queues and tensor lists do."""

    def __repr__(self) -> str:
        return self.name

    @property
    def storage(self) -> np.dtype[Any] | None:
        """The NumPy type that holds its bits; None for references, handles and variants."""
        if self._storage is None and self is BFLOAT16:
            import ml_dtypes  # Its import can take longer than optimizing a model.

            self._storage = np.dtype(ml_dtypes.bfloat16)
        return self._storage

    @property
    def numpy(self) -> np.dtype[Any] | None:
        """The NumPy type to compute in; None if the type is opaque."""
        return None if self.is_quantized else self.storage

    @property
    def base(self) -> DType:
        """The type that reading a reference gives."""
        return from_code(self.code - _REF_OFFSET) if self.is_ref else self

    @property
    def ref(self) -> DType:
        """The type of a reference to a variable of this type."""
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
QINT8 = DType(11, "qi8", "quantized", np.int8)
QUINT8 = DType(12, "qu8", "quantized", np.uint8)
QINT32 = DType(13, "qi32", "quantized", np.int32)
BFLOAT16 = DType(14, "bf16", "float", width=2)
QINT16 = DType(15, "qi16", "quantized", np.int16)
QUINT16 = DType(16, "qu16", "quantized", np.uint16)
UINT16 = DType(17, "u16", "uint", np.uint16)
COMPLEX128 = DType(18, "c128", "complex", np.complex128)
FLOAT16 = DType(19, "f16", "float", np.float16)
RESOURCE = DType(20, "resource", width=0)
VARIANT = DType(21, "variant", width=0)
UINT32 = DType(22, "u32", "uint", np.uint32)
UINT64 = DType(23, "u64", "uint", np.uint64)

BY_NAME = {t.name: t for t in list(globals().values()) if isinstance(t, DType)}
_BY_CODE = {t.code: t for t in BY_NAME.values()}
_BY_NUMPY = {t.numpy: t for t in BY_NAME.values() if t is not BFLOAT16 and t.numpy is not None}


@functools.cache
def from_code(code: int) -> DType:
    """Find the type with this DataType number. 8-bit floats and newer types are opaque."""
    if _REF_OFFSET < code < 2 * _REF_OFFSET:
        return DType(code, f"{from_code(code - _REF_OFFSET).name}_ref")
    return _BY_CODE.get(code) or DType(code, f"dtype{code}")


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """Find the type that computes in this NumPy type, or raise KeyError."""
    known = _BY_NUMPY.get(dtype)
    if known is None and dtype.name != "bfloat16":
        raise KeyError(dtype)
    return known or BFLOAT16
