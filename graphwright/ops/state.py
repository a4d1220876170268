"""Variables, and the ops that read and update them."""

from __future__ import annotations

from typing import ClassVar

from graphwright.ir import DType, Effect, Inferred, Op, ShapeAttr, TensorType, dtypes
from graphwright.ops.families import Combiner, Combining, Indexing, KeepsShape, Measurement
from graphwright.ops.registry import derive, register, register_matching
from graphwright.ops.slicing import Masked

ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The shared name by which TensorFlow asks for a resource that is not shared."""


def makes_resource(op: Op) -> bool:
    """Whether the op creates a variable, a table, a queue or the like, and does not pass one on."""
    may_pass_on = op.functions or dtypes.RESOURCE in op.input_dtypes or op.name == "_Arg"
    is_new_handle = op.output_dtypes == (dtypes.RESOURCE,) and not may_pass_on
    return op.attr("shared_name") is not None or is_new_handle


@register("VarHandleOp", "Variable", "VariableV2")
class Variable(Op):
    """A variable. Assignments can change its shape, so `shape` need not hold."""

    declared_effect, declared_harmless = Effect.SOURCE, True
    is_resident = True
    dtype: DType
    shape: ShapeAttr


class VariableAccess(Op):
    """An op whose first operand is a variable, as a handle or a reference."""

    declared_harmless = True


@register("VarIsInitializedOp", "IsVariableInitialized")
class VariableQuery(VariableAccess):
    """An op that neither reads nor changes a variable's elements."""

    declared_effect = Effect.READS


derive(VariableQuery, "DisableCopyOnRead", declared_effect=Effect.WRITES)


@register()
class VariableShape(VariableQuery, Measurement):
    def infer(self, handle: TensorType) -> Inferred:
        shape = handle.held.shape if handle.held else None
        return TensorType(self.output_dtypes[0], (None if shape is None else len(shape),), shape)


class VariableRead(VariableAccess):
    """An op that gives a resource variable's elements, all or some."""

    declared_effect = Effect.READS
    dtype: DType


@register()
class ReadVariableOp(VariableRead):
    is_resident = True

    def infer(self, handle: TensorType) -> Inferred:
        return TensorType(self.dtype, handle.held.shape if handle.held else None)


@register("ResourceGatherNd")
class VariableGather(VariableRead, Indexing):
    """An op that reads a variable at listed positions."""

    reads_part, flops_per_element = True, 0


@register()
class ResourceGather(VariableGather):
    batch_dims: int

    def infer(self, handle: TensorType, indices: TensorType) -> Inferred:
        table = handle.held.shape if handle.held else None
        if not table or indices.shape is None or self.batch_dims:
            return None
        return TensorType(self.dtype, indices.shape + table[1:])


@register("CountUpTo", "ResourceCountUpTo")
class VariableUpdate(VariableAccess):
    """An op that changes a variable. One that takes a reference gives it again."""

    def infer(self, variable: TensorType, *_: TensorType) -> Inferred:
        # The shape of a reference is known only if no assignment changes it.
        gives_reference = any(dtype.is_ref for dtype in self.output_dtypes)
        return variable.with_shape(variable.shape) if gives_reference else None


derive(VariableUpdate, "RngReadAndSkip RngSkip", is_random=True, is_nondeterministic=False)


class Assignment(VariableUpdate, Combining):
    """An op that sets a whole variable to its second operand, or combines the two."""


@register("Assign", "AssignVariableOp")
class Assign(Assignment):
    """An assignment that replaces the value, as an initializer does."""

    flops_per_element = 0


derive(Assignment, "AssignAdd AssignAddVariableOp", combiner=Combiner.ADD)
derive(Assignment, "AssignSub AssignSubVariableOp", combiner=Combiner.SUB)


class VariableScatter(VariableUpdate, Combining, Indexing):
    """An op that combines updates into listed rows of a variable."""

    is_nd: ClassVar[bool] = False
    """A position has coordinates on several axes, and is not just a row."""


for _how in Combiner:
    derive(VariableScatter, f"Scatter{_how.value} ResourceScatter{_how.value}", combiner=_how)
    if _how not in (Combiner.MUL, Combiner.DIV):
        _name = f"ScatterNd{_how.value}"
        derive(VariableScatter, f"{_name} Resource{_name}", combiner=_how, is_nd=True)


@register("StridedSliceAssign", "ResourceStridedSliceAssign")
class SliceAssignment(Masked, VariableUpdate):
    """An op that sets a strided slice of a variable."""


@register_matching(r"(Resource)?Apply\w+")
class OptimizerUpdate(VariableUpdate):
    """One step of a training algorithm, such as Adam."""

    is_backward = True


@register_matching(r"(Resource)?SparseApply\w+")
class SparseOptimizerUpdate(OptimizerUpdate, Indexing):
    """One step of a training algorithm, on listed rows."""


class InPlace(Combining, KeepsShape):
    """An op that overwrites the buffer of its first operand."""

    declared_effect, declared_harmless = Effect.WRITES, True


derive(InPlace, "InplaceUpdate _ParallelConcatUpdate")
derive(InPlace, "InplaceAdd", combiner=Combiner.ADD)
derive(InPlace, "InplaceSub", combiner=Combiner.SUB)
