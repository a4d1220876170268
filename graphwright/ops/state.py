"""Variables, and ops whose effects TensorFlow's registry understates."""

from __future__ import annotations

import re
from typing import ClassVar

from graphwright.ir import DType, Effect, Inferred, Op, ShapeAttr, TensorType, dtypes
from graphwright.ops import collectives, signatures  # noqa: F401 (it registers its own ops first)
from graphwright.ops.registry import CLASSES, register

ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The shared name by which TensorFlow asks for a resource that is not shared."""

VARIABLE_OPS = ("VarHandleOp", "Variable", "VariableV2")


@register(*VARIABLE_OPS)
class Variable(Op):
    """Assignments can change a variable's shape, so the analysis decides whether `shape` holds."""

    declared_effect: ClassVar = Effect.SOURCE
    dtype: DType
    shape: ShapeAttr


@register("VarIsInitializedOp", "IsVariableInitialized", "VariableShape")
class VariableQuery(Op):
    declared_effect: ClassVar = Effect.READS


_UPDATES = re.compile(
    r"Assign(Add|Sub)?|(Sparse)?Apply\w+|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)"
)


def makes_resource(op: Op) -> bool:
    """A variable, a table, a queue or the like, as opposed to passing one on."""
    is_new_handle = op.output_dtypes == (dtypes.RESOURCE,) and not (
        op.functions or dtypes.RESOURCE in op.input_dtypes
    )
    return op.attr("shared_name") is not None or (is_new_handle and op.name != "_Arg")


def updates_variable(op_name: str) -> bool:
    parts = ("Assign", "Apply", "Scatter", "CountUpTo", "RngReadAndSkip")
    return any(part in op_name for part in parts)


@register(*filter(_UPDATES.fullmatch, signatures.names()))
class ReferenceUpdate(Op):
    """Gives its reference again. The shape of one is known only if no assignment changes it."""

    def infer(self, variable: TensorType, *_: TensorType) -> Inferred:
        return variable.with_shape(variable.shape)


@register("ReadFile", "MatchingFiles", "ImmutableConst")
class FileQuery(Op):
    declared_effect: ClassVar = Effect.READS


@register()
class ReadVariableOp(Op):
    declared_effect: ClassVar = Effect.READS
    dtype: DType

    def infer(self, handle: TensorType) -> Inferred:
        return TensorType(self.dtype, handle.held.shape if handle.held else None)


@register()
class ResourceGather(Op):
    declared_effect: ClassVar = Effect.READS
    dtype: DType
    batch_dims: int

    def infer(self, handle: TensorType, indices: TensorType) -> Inferred:
        table = handle.held.shape if handle.held else None
        if not table or indices.shape is None or self.batch_dims:
            return None
        return TensorType(self.dtype, indices.shape + table[1:])


@register()
class TensorListStack(Op):
    element_dtype: DType
    num_elements: int

    def infer(self, _: TensorType, element_shape: TensorType) -> Inferred:
        if element_shape.rank != 1 or element_shape.items is None:
            return None
        element = (None if isinstance(d, int) and d < 0 else d for d in element_shape.items)
        length = self.num_elements if self.num_elements >= 0 else None
        return TensorType(self.element_dtype, (length, *element))


@register()
class TensorListLength(Op):
    def infer(self, _: TensorType) -> Inferred:
        return TensorType(dtypes.INT32, ())


@register("InplaceUpdate", "InplaceAdd", "InplaceSub", "_ParallelConcatUpdate")
class InPlace(Op):
    """Overwrites the buffer of its first operand."""

    declared_effect: ClassVar = Effect.WRITES

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        return x.with_shape(x.shape)


_CONTEXT_BOUND = re.compile(
    r"TPU|Xla|Collective|Nccl|AllToAll|Dataset|DTensor|^Debug|^Copy|Relayout"
    r"|^DeviceIndex$|^FakeParam$|^ParallelConcat$|^Fractional(Avg|Max)Pool$|^(Batch|Unbatch)$"
)


@register(*filter(_CONTEXT_BOUND.search, sorted(set(signatures.names()) - CLASSES.keys())))
class ContextBound(Op):
    """Talks to other devices, or means something to a compiler or runtime beyond its outputs."""

    declared_effect: ClassVar = Effect.WRITES
