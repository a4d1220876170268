"""Tensor lists, which are scalars of type variant.

A list does not promise its elements' shapes, so most ops can only guess them, for the cost model.
There a list holds the tensor that stacking it would give.
"""

from __future__ import annotations

from typing import NamedTuple

from graphwright.ir import DType, Inferred, Op, Shape, TensorType, dtypes
from graphwright.ir.sizes import Types
from graphwright.ops import indices
from graphwright.ops.families import Measurement
from graphwright.ops.registry import derive, register

_LIST = TensorType(dtypes.VARIANT, ())


class Access(NamedTuple):
    """What an op does with the elements of a list, or with the one tensor of an optional."""

    written: int | None = None
    """The position of the operand that it stores."""
    read: int | None = None
    """The position of the output that it takes from them."""
    is_stacked: bool = False
    """That tensor holds several elements, along its first axis."""
    element_shape: int | None = None
    """The position of the operand that states their shape, with -1 for what it leaves open."""
    resizes: bool = False
    """It may give a list whose length it does not state."""
    keeps_values: bool = False
    """It neither fills in zeros nor does arithmetic."""


_STACK = Access(resizes=True, keeps_values=True)
ACCESSES = {
    "EmptyTensorList": _STACK._replace(element_shape=0),
    "TensorListPushBack": _STACK._replace(written=1),
    "TensorListPopBack": _STACK._replace(read=1, element_shape=1),
    "TensorListReserve": Access(element_shape=0),
    "TensorListFromTensor": Access(written=0, is_stacked=True, element_shape=1),
    "TensorListSetItem": Access(written=2),
    "TensorListGetItem": Access(read=0, element_shape=2),
    "TensorListStack": Access(read=0, is_stacked=True, element_shape=1),
    "TensorListGather": Access(read=0, is_stacked=True, element_shape=2),
    "TensorListScatter": Access(written=0, is_stacked=True, element_shape=2, resizes=True),
    "TensorListScatterV2": Access(written=0, is_stacked=True, element_shape=2, resizes=True),
    "TensorListScatterIntoExistingList": Access(written=1, is_stacked=True, resizes=True),
    "TensorListResize": Access(resizes=True),
    "TensorListLength": Access(keeps_values=True),
    "TensorListElementShape": Access(keeps_values=True),
    "OptionalNone": _STACK,
    "OptionalFromValue": _STACK._replace(written=0),
    "OptionalGetValue": _STACK._replace(read=0),
    "OptionalHasValue": _STACK,
    "Identity": Access(keeps_values=True),
    "ZerosLike": Access(),
    "AddN": Access(),
}


def access_of(op: Op) -> Access | None:
    """Say how an op treats the lists or optionals that it takes and gives, if that is known."""
    access = ACCESSES.get(op.name)
    if access is None or len(op.attr("Toutput_types") or op.attr("output_types") or ()) > 1:
        return None
    return access._replace(resizes=True) if op.attr("resize_if_index_out_of_bounds") else access


def _holding(dtype: DType, shape: Shape | None) -> Types:
    return [_LIST._replace(held=TensorType(dtype, shape))]


def _stacked_shape(handle: TensorType) -> Shape | None:
    return handle.held.shape if handle.held else None


class TensorListOp(Op):
    """An op that makes, changes or reads a tensor list."""


class _GivesList(TensorListOp):
    element_dtype: DType

    def infer(self, *_: TensorType) -> Inferred:
        return _LIST


derive(_GivesList, "EmptyTensorList TensorListSplit")
derive(_GivesList, "TensorListScatter TensorListScatterV2", checks_values=True)
derive(_GivesList, "TensorListScatterIntoExistingList", checks_values=True)
derive(TensorListOp, "TensorListGather", checks_values=True)
derive(TensorListOp, "TensorListConcat TensorListConcatV2 TensorListElementShape TensorListResize")
derive(TensorListOp, "TensorListPushBackBatch TensorListConcatLists")


@register()
class TensorListPushBack(_GivesList):
    is_view = True

    def likely_types(self, _: TensorType, item: TensorType) -> Types | None:
        is_known = item.shape is not None and item.dtype is not dtypes.VARIANT
        return _holding(item.dtype, (None, *(item.shape or ()))) if is_known else None


@register()
class TensorListPopBack(TensorListOp):
    is_free = True
    element_dtype: DType

    def likely_types(self, handle: TensorType, _: TensorType) -> Types | None:
        held = _stacked_shape(handle)
        return [handle, TensorType(self.element_dtype, held[1:])] if held else None


@register()
class TensorListFromTensor(_GivesList):
    flops_per_element = 0

    def likely_types(self, x: TensorType, _: TensorType) -> Types:
        return _holding(self.element_dtype, x.shape)


@register()
class TensorListReserve(_GivesList):
    is_free = True

    def likely_types(self, element_shape: TensorType, length: TensorType) -> Types:
        stated = element_shape.ints or () if element_shape.rank == 1 else ()
        element = (dim if dim >= 0 else None for dim in stated)
        return _holding(self.element_dtype, (indices.only_int(length), *element))


@register()
class TensorListSetItem(_GivesList):
    is_view = True

    def likely_types(self, handle: TensorType, _: TensorType, item: TensorType) -> Types | None:
        if not (held := _stacked_shape(handle)) or item.shape is None:
            return None
        return _holding(self.element_dtype, (held[0], *item.shape))


@register()
class TensorListGetItem(TensorListOp):
    reads_part, flops_per_element = True, 0
    element_dtype: DType

    def likely_types(self, handle: TensorType, *_: TensorType) -> Types | None:
        held = _stacked_shape(handle)
        return [TensorType(self.element_dtype, held[1:])] if held else None


@register()
class TensorListStack(TensorListOp):
    flops_per_element = 0
    element_dtype: DType
    num_elements: int

    def infer(self, _: TensorType, element_shape: TensorType) -> Inferred:
        if element_shape.rank != 1 or element_shape.items is None:
            return None
        element = (None if isinstance(d, int) and d < 0 else d for d in element_shape.items)
        length = self.num_elements if self.num_elements >= 0 else None
        return TensorType(self.element_dtype, (length, *element))

    def likely_types(self, handle: TensorType, _: TensorType) -> Types | None:
        held = _stacked_shape(handle)
        return [TensorType(self.element_dtype, held)] if held else None


@register()
class TensorListLength(TensorListOp, Measurement):
    def infer(self, _: TensorType) -> Inferred:
        return TensorType(dtypes.INT32, ())
