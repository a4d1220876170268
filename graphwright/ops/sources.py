"""Ops that bring values into a graph, and ops that pass one on unchanged."""

from __future__ import annotations

from typing import ClassVar

from graphwright.ir import (
    Array,
    Attrs,
    Computed,
    DType,
    Effect,
    Inferred,
    Op,
    Role,
    Shape,
    Signature,
    Tensor,
    TensorType,
    Value,
)
from graphwright.ops.registry import register

_FIRST_PRODUCER_WITH_SCALARS = 22


@register()
class Const(Op):
    value: Tensor

    def infer(self) -> Inferred:
        return self.value.type


def constant(value: Value) -> Tensor | None:
    """The tensor that a value is in every run, if we can read it."""
    node = value.node
    op = node.op
    if type(op) is Const and not node.role & Role.FED and op.value.is_readable:
        return op.value
    return None


@register("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
class Placeholder(Op):
    """Whether the declared shape holds is for the caller to say, so there is no shape rule."""

    declared_effect: ClassVar = Effect.SOURCE
    dtype: DType

    def declared_dims(self, producer: int) -> Shape | None:
        """Old files write an unknown shape as an empty one."""
        dims: Shape | None = self.attr("shape").dims
        return None if dims == () and producer < _FIRST_PRODUCER_WITH_SCALARS else dims


@register("_Arg")
class FunctionArgument(Op):
    declared_effect: ClassVar = Effect.SOURCE


@register("_Retval")
class FunctionResult(Op):
    declared_effect: ClassVar = Effect.SOURCE


@register()
class NoOp(Op):
    def __init__(self, name: str, attrs: Attrs, signature: Signature | None = None) -> None:
        super().__init__(name, attrs, signature)
        if "_pivot_for_cluster" in attrs:  # TensorFlow's TPU compiler looks for it.
            self.effect = Effect.WRITES


@register("Identity", "StopGradient", "PreventGradient", "Snapshot")
class Identity(Op):
    moves_data: ClassVar = True

    def infer(self, x: TensorType) -> Inferred:
        return x

    def compute(self, x: Array) -> Computed:
        return x


@register()
class IdentityN(Op):
    moves_data: ClassVar = True

    def infer(self, *inputs: TensorType) -> Inferred:
        return list(inputs)

    def compute(self, *inputs: Array) -> Computed:
        return list(inputs)


@register("CheckNumerics", "CheckNumericsV2", "Print")
class ObservedIdentity(Op):
    declared_effect: ClassVar = Effect.WRITES

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        return x
