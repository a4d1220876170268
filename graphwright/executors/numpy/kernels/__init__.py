"""Finds the kernel of a node: in this package's table, or else in the op itself."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from typing import Any

import numpy as np

from graphwright.errors import InputError
from graphwright.executors.numpy.kernels.overwriting import overwriting
from graphwright.executors.numpy.kernels.table import KERNELS, Kernel
from graphwright.executors.numpy.memory import read_only
from graphwright.executors.numpy.state import Site
from graphwright.executors.numpy.steps import Step
from graphwright.ir import Array, DType, FunctionRef, Op, Tensor
from graphwright.ops.control_flow import Call, Conditional, DirectCall, While
from graphwright.ops.strings import as_bytes
from graphwright.protos.tensor_pb2 import TensorProto

_QUANTIZED = {11: np.int8, 12: np.uint8, 13: np.int32, 15: np.int16, 16: np.uint16}
"""By DataType number."""
_FORWARDING = ("Identity", "Switch", "_SwitchN", "Merge", "Enter", "Exit", "NextIteration")
"""Whatever their type says, they may pass on a reference or a dead value."""


def storage(dtype: DType) -> np.dtype[Any] | None:
    """How arrays of this type are held; None for references, handles and variants."""
    return np.dtype(_QUANTIZED[dtype.code]) if dtype.code in _QUANTIZED else dtype.numpy


def as_operand(value: Any) -> Array:
    """A read-only view of a caller's array, from any library that has DLPack."""
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        # NumPy refuses bfloat16, strings and the memory of other devices: those are copied.
        with contextlib.suppress(Exception):
            value = np.from_dlpack(value)
    array = np.asarray(value, object if isinstance(value, (bytes, str)) else None)
    if array.dtype.kind in "SUO":
        array = as_bytes(array)
        if not all(isinstance(item, bytes) for item in array.flat):
            raise InputError("an array of objects must hold strings")
    view: Array = read_only(array)
    return view


def constant(op: Op) -> Array:
    tensor: Tensor = op.attr("value")
    if tensor.stored is None:
        proto, dtype = TensorProto.FromString(bytes(tensor.encoded or b"")), storage(tensor.dtype)
        values = np.frombuffer(proto.tensor_content, dtype)
        listed = values if len(values) else np.array(proto.int_val or [0], dtype)[: tensor.size]
        tensor = Tensor(tensor.dtype, tensor.shape, listed)
    # Weights lie at any offset of the file, and BLAS and SIMD loops take aligned memory only.
    view: Array = read_only(np.require(tensor.array, requirements="A"))
    return view


def _listed(op: Op) -> Kernel | None:
    found = KERNELS.get("PartitionedCall" if isinstance(op, DirectCall) else op.name)
    return found if found and found.applies(op) else None


def has_kernel(op: Op) -> bool:
    if op.signature is None:
        return False
    if op.name == "Const":
        return storage(op.output_dtypes[0]) is not None
    return op.name in ("Placeholder", "PlaceholderV2") or op.can_run or _listed(op) is not None


def callees(op: Op) -> tuple[FunctionRef, ...]:
    if isinstance(op, Call):
        return (op.callee,)
    if isinstance(op, While):
        return op.cond, op.body
    return op.alternatives if isinstance(op, Conditional) else ()


def bind(site: Site, label: str) -> Step:
    """A step that knows its kernel, but no slots yet."""
    op = site.node.op
    dtypes = [None if op.name in _FORWARDING else storage(dtype) for dtype in op.output_dtypes]
    if op.name == "Const":
        value = constant(op)
        return Step(label, lambda: value, dtypes)
    if listed := _listed(op):
        function = functools.partial(listed.function, site if listed.takes_site else op)
        return Step(label, function, dtypes, suspends=listed.suspends)
    if fast := overwriting(op):
        return Step(label, fast, dtypes, overwrites=True)
    return Step(label, op.compute if type(op).run is Op.run else op.run, dtypes)


for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
