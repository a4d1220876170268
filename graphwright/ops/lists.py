"""Tensor lists, which are scalars of type variant.

A list does not promise its elements' shapes, so most ops can only guess them, for the cost model.
There a list holds the tensor that stacking it would give.
"""

from __future__ import annotations

from graphwright.ir import DType, Inferred, Op, Shape, TensorType, dtypes
from graphwright.ir.sizes import Types
from graphwright.ops import indices
from graphwright.ops.families import Measurement
from graphwright.ops.registry import derive, register

_LIST = TensorType(dtypes.VARIANT, ())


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


derive(_GivesList, "EmptyTensorList TensorListPushBack TensorListSplit")
derive(_GivesList, "TensorListScatter TensorListScatterV2", checks_values=True)
derive(_GivesList, "TensorListScatterIntoExistingList", checks_values=True)
derive(TensorListOp, "TensorListGather", checks_values=True)
derive(TensorListOp, "TensorListConcat TensorListConcatV2 TensorListElementShape TensorListResize")
derive(TensorListOp, "TensorListPopBack TensorListPushBackBatch TensorListConcatLists")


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
