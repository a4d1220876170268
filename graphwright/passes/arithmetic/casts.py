"""Casts that lose nothing."""

from __future__ import annotations

from graphwright.ir import DType, Value, dtypes
from graphwright.rewrite import EXACT, Builder, Replacement, rule

_MANTISSA_BITS = {dtypes.BFLOAT16: 8, dtypes.FLOAT16: 11, dtypes.FLOAT32: 24, dtypes.FLOAT64: 53}
_MOVABLE = (dtypes.UINT8, dtypes.INT32, dtypes.FLOAT16, dtypes.FLOAT32)
_SEGMENT_REDUCTIONS = "(SparseSegmentSum | SparseSegmentMean | SparseSegmentSqrtN)"


def _width(dtype: DType) -> int:
    return 0 if dtype.numpy is None else 8 * dtype.numpy.itemsize


def is_lossless(source: DType, target: DType) -> bool:
    """Whether the target type is a wider one that holds every value of the source."""
    if source is dtypes.BOOL:
        return target.is_integer or target.is_float
    if source.is_integer and target.is_float:
        return _width(source) <= _MANTISSA_BITS[target]
    same_kind = source.kind == target.kind and (source.is_integer or source.is_float)
    fits = same_kind or (source.kind, target.kind) == ("uint", "int")
    return fits and _width(source) < _width(target)


@rule("(Cast | Bitcast)(x)", EXACT)
def cast_to_same_type(b: Builder, x: Value) -> Replacement:
    """A cast to the operand's own type goes."""
    return x if x.dtype is b.type.dtype else None


@rule("Cast(wide := Cast(x))", EXACT)
def cast_there_and_back(b: Builder, wide: Value, x: Value) -> Replacement:
    """A lossless cast and its inverse cancel."""
    return x if x.dtype is b.type.dtype and is_lossless(x.dtype, wide.dtype) else None


@rule("Bitcast(inner := Bitcast(x))", EXACT)
def merge_bitcasts(b: Builder, inner: Value, x: Value) -> Replacement:
    """Two bitcasts become one.

    A change of width adds or removes an axis, so all three must agree.
    """
    if not _width(x.dtype) == _width(inner.dtype) == _width(b.type.dtype) != 0:
        return None
    return b.Bitcast(x, type=b.type.dtype)


@rule("(Transpose | ReverseV2)(wide := once(Cast(x)), axes)", EXACT)
def move_before_widening(b: Builder, wide: Value, x: Value, axes: Value) -> Replacement:
    """A Transpose or a reversal comes before a widening cast, and so moves fewer bytes."""
    if x.dtype not in _MOVABLE or not is_lossless(x.dtype, wide.dtype):
        return None
    return b.apply(wide.node.op, b.like(b.root.op, x, axes))


@rule(f"{_SEGMENT_REDUCTIONS}(data, indices, segments)", EXACT)
def segment_indices_of_any_width(
    b: Builder, data: Value, indices: Value, segments: Value
) -> Replacement:
    """A sparse segment reduction takes int32 indices without their casts."""

    def uncast(value: Value) -> Value:
        node = value.node
        widens = node.op.name == "Cast" and node.op.attr("SrcT") is dtypes.INT32
        return node.inputs[0] if widens and b.may_look_through(node) else value

    narrow = uncast(indices), uncast(segments)
    return None if narrow == (indices, segments) else b.like(b.root.op, data, *narrow)


@rule(
    f"{_SEGMENT_REDUCTIONS}(rows := once((Gather | GatherV2)(*lookup)), positions, segments)", EXACT
)
def reduce_embeddings_in_place(
    b: Builder, rows: Value, lookup: list[Value], positions: Value, segments: Value
) -> Replacement:
    """A sparse segment reduction of table[unique(ids)] reads the table by the ids themselves."""
    table, distinct, *axis = lookup
    unique = distinct.node
    if unique.op.name != "Unique" or unique.outputs != [distinct, positions]:
        return None
    if distinct.dtype not in (dtypes.INT32, dtypes.INT64):
        return None
    if rows.node.op.attr("batch_dims") or any(a.type.ints != (0,) for a in axis):
        return None
    if not b.may_look_through(unique) or table.node.device != rows.node.device:
        return None
    return b.like(b.root.op, table, unique.inputs[0], segments)
