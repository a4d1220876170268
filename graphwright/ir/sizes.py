"""Estimates of tensor sizes for the cost model. An unknown dimension counts as 1."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphwright.ir import dtypes
from graphwright.ir.shapes import Shape, TensorType

Types = Sequence[TensorType]

MOST = 2**63 - 1
"""Counts saturate here, so that they fit a report and a float."""


def count_of(shape: Shape | None) -> int:
    """Multiply the known dimensions."""
    return min(MOST, math.prod(max(dim, 0) for dim in shape or () if isinstance(dim, int)))


def elements(tensor: TensorType) -> int:
    """Count a tensor's elements."""
    return count_of(tensor.shape)


def nbytes(tensor: TensorType) -> int:
    """Count a tensor's bytes. A list counts as its elements, and a resource handle as nothing."""
    if tensor.dtype is dtypes.VARIANT and tensor.held:
        return nbytes(tensor.held)
    return elements(tensor) * tensor.dtype.width


def is_sized(tensor: TensorType) -> bool:
    """Whether `nbytes` is exact."""
    shape = tensor.shape
    return not tensor.dtype.width or (shape is not None and all(type(d) is int for d in shape))
