"""Work on NumPy arrays that any executor may have to do on the host."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from graphwright.ir import Array, Op, Shape, ShapeError, Tensor
from graphwright.ops.indexing import coordinates, gather
from graphwright.ops.scattering import combine_at
from graphwright.ops.state import SliceAssignment, VariableScatter
from graphwright.protos.tensor_pb2 import TensorProto


def host_array(value: Any) -> Array:
    """Convert an array of any library to NumPy, without a copy if it is in host memory."""
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        # NumPy takes neither bfloat16 nor another device's memory through DLPack.
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
            return np.from_dlpack(value)
    return np.asarray(value)


def is_inexact(x: Array) -> bool:
    """Whether the elements are real or complex floats."""
    return x.dtype.kind in "fc" or x.dtype.name == "bfloat16"


def read_only(x: Array) -> Array:
    """Return a view through which the array cannot be changed."""
    view = x.view()
    view.flags.writeable = False
    return view


def constant(op: Op) -> Array:
    """Return the value of a Const op, read-only and aligned."""
    tensor: Tensor = op.attr("value")
    if tensor.stored is None:
        proto, dtype = TensorProto.FromString(bytes(tensor.encoded or b"")), tensor.dtype.storage
        values = np.frombuffer(proto.tensor_content, dtype)
        listed = values if len(values) else np.array(proto.int_val or [0], dtype)[: tensor.size]
        tensor = Tensor(tensor.dtype, tensor.shape, listed)
    # Weights lie at any offset of the file, and BLAS and SIMD loops take aligned memory only.
    return read_only(np.require(tensor.array, requirements="A"))


def partial_shape(stated: Array) -> Shape | None:
    """Decode a tensor list's element shape, in which -1 is an unknown size or rank."""
    return tuple(None if size < 0 else size for size in stated.tolist()) if stated.ndim else None


def gather_variable(op: Op, value: Array, where: Array) -> Array:
    """Run ResourceGather or ResourceGatherNd on a variable's value."""
    if (batch_dims := op.attr("batch_dims")) is None:
        return np.asarray(value[coordinates(where, value.shape)], value.dtype)
    axis = batch_dims + where.ndim if batch_dims < 0 else batch_dims
    return np.asarray(gather(value, where, axis, axis), value.dtype)


def update_variable(op: Op, value: Array, *operands: Array) -> None:
    """Run a scatter or a slice assignment on a variable's value, in place."""
    if isinstance(op, SliceAssignment):
        op.view(value, *operands[:-1])[...] = operands[-1]
        return
    assert isinstance(op, VariableScatter)
    where, updates = operands
    if not op.is_nd:
        where = where[..., None]
    elif where.ndim < 2:
        where = where.reshape(-1, 1)
    positions = coordinates(where, value.shape)
    if updates.ndim and updates.shape != where.shape[:-1] + value.shape[len(positions) :]:
        raise ShapeError("each position needs one update")
    combine_at(op.combiner.ufunc, value, positions, updates)
