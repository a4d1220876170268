"""A slice that takes one part out of a Pack is that part."""

from __future__ import annotations

from graphwright.ir import DType, Tensor, Value
from graphwright.ops.slicing import StridedSlice
from graphwright.rewrite import EXACT, Builder, Replacement, rule

_WHOLE = slice(None, None, 1)


def _stacked_axis(stack: Value) -> int:
    """Negative if it counts from the end of an unknown rank."""
    axis: int = stack.node.op.attr("axis")
    return axis + (stack.type.rank or 0) if axis < 0 else axis


@rule("StridedSlice(stack := Pack(*parts), const(begin), const(end), const(strides))", EXACT)
def index_into_stack(
    b: Builder, stack: Value, parts: list[Value], begin: Tensor, end: Tensor, strides: Tensor
) -> Replacement:
    """An index into a Pack is that part."""
    op, axis = b.root.op, _stacked_axis(stack)
    assert isinstance(op, StridedSlice)
    try:
        index = list(op.index(begin.type.ints or (), end.type.ints or (), strides.type.ints or ()))
    except ValueError:
        return None
    if ... in index and (rank := stack.type.rank) is not None:
        at = index.index(...)
        index[at : at + 1] = [_WHOLE] * (rank - len(index) + 1)
    if not 0 <= axis < len(index):
        return None
    position = index.pop(axis)
    if any(item != _WHOLE for item in index):
        return None
    if isinstance(position, slice):
        chosen = parts[position]
        return b.ExpandDims(chosen[0], b.indices(axis)) if len(chosen) == 1 else None
    is_valid = isinstance(position, int) and -len(parts) <= position < len(parts)
    return parts[position] if is_valid else None


@rule("Slice(stack := Pack(*parts), const(begin), _)", EXACT)
def slice_of_stack(b: Builder, stack: Value, parts: list[Value], begin: Tensor) -> Replacement:
    """A Slice of one part of a Pack is that part."""
    axis, whole, corner = _stacked_axis(stack), stack.type.shape, begin.type.ints
    if whole is None or corner is None or len(corner) != len(whole):
        return None
    if b.type.shape != (*whole[:axis], 1, *whole[axis + 1 :]) or not 0 <= corner[axis] < len(parts):
        return None
    return b.ExpandDims(parts[corner[axis]], b.indices(axis))


@rule(
    "TensorListStack(TensorListFromTensor(x, _, element_dtype=dtype), _, element_dtype=dtype)",
    EXACT,
)
def stack_of_unstacked(b: Builder, x: Value, dtype: DType) -> Replacement:
    """Stacking the list that was made from a tensor gives the tensor."""
    length, shape = b.attr("num_elements"), x.type.shape
    return x if shape and length in (-1, shape[0]) else None
