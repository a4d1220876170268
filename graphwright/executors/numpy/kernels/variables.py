"""Resource and reference variables. Either kind reaches a kernel as a `VariableBuffer`."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.executors import host_arrays
from graphwright.executors.numpy.kernels.table import kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext, SessionState, VariableBuffer
from graphwright.ir import Array, Node, Op, shapes
from graphwright.ops import indices, names_of
from graphwright.ops.families import ADD
from graphwright.ops.scattering import combine_at
from graphwright.ops.state import Assignment, InPlace, SliceAssignment, Variable, VariableScatter


def variable_of(node: Node, state: SessionState) -> VariableBuffer:
    """Find or create the variable that a node refers to."""
    return state.resource(node, lambda: VariableBuffer(node.name, state.tracker))


def updated(op: Op, variable: VariableBuffer) -> VariableBuffer | None:
    """Give an update's result: the reference for an op on references, and otherwise nothing."""
    return variable if op.output_dtypes else None


@stateful_kernel(*names_of(Variable))
def variable(context: KernelContext) -> VariableBuffer:
    return variable_of(context.node, context.state)


@stateful_kernel("TemporaryVariable")
def temporary(context: KernelContext) -> VariableBuffer:
    made = VariableBuffer(context.node.name, context.state.tracker)
    made.assign(np.zeros(context.node.op.attr("shape").dims, context.node.op.attr("dtype").numpy))
    return made


@kernel("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(_: Op, variable: VariableBuffer) -> bool:
    return variable.is_initialized


@kernel("ReadVariableOp", "DestroyTemporaryVariable")
def read(op: Op, variable: VariableBuffer) -> Array:
    value, wanted = variable.read(), op.output_dtypes[0]
    if wanted.numpy is not None and value.dtype != wanted.numpy:
        raise TypeError(f"the variable {variable.name!r} holds {value.dtype}, not {wanted}")
    return value


@kernel("VariableShape")
def shape(_: Op, variable: VariableBuffer) -> tuple[int, ...]:
    return variable.read().shape


@kernel("DestroyResourceOp")
def destroy(_: Op, resource: Any) -> None:
    resource.clear()


@kernel("DisableCopyOnRead")
def disable_copy_on_read(*_: Any) -> None:
    pass


@kernel("Assign", "AssignVariableOp")
def assign(op: Op, variable: VariableBuffer, value: Array) -> VariableBuffer | None:
    if op.attr("validate_shape") and variable.is_initialized:
        shapes.merge_shapes(variable.read().shape, value.shape)
    # A feed is read-only, and its owner may change it after the run.
    variable.assign(value if value.flags.writeable else value.copy())
    return updated(op, variable)


@kernel("AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp")
def accumulate(op: Assignment, variable: VariableBuffer, value: Array) -> VariableBuffer | None:
    shapes.merge_shapes(variable.read().shape, value.shape)
    variable.assign(variable.read() + value if op.combiner is ADD else variable.read() - value)
    return updated(op, variable)


@kernel("CountUpTo", "ResourceCountUpTo")
def count_up_to(op: Op, variable: VariableBuffer) -> Array:
    if (count := variable.read()) >= op.attr("limit"):
        raise ValueError(f"the limit of {op.attr('limit')} is reached")
    variable.assign(count + np.ones((), count.dtype))
    return count


@kernel("ResourceGather", "ResourceGatherNd")
def gather(op: Op, variable: VariableBuffer, where: Array) -> Array:
    return host_arrays.gather_variable(op, variable.read(), where)


@kernel(*names_of(VariableScatter, SliceAssignment))
def update_part(op: Op, variable: VariableBuffer, *operands: Array) -> VariableBuffer | None:
    host_arrays.update_variable(op, variable.writable(), *operands)
    return updated(op, variable)


@kernel("InplaceUpdate", "InplaceAdd", "InplaceSub")
def update_rows(op: InPlace, x: Array, rows: Array, values: Array) -> Array:
    """Gives a copy, so other readers of `x` do not see the update as they may in TensorFlow."""
    result, where = x.copy(), np.array(indices.vector(rows), np.int64) % len(x)
    combine_at(op.combiner.ufunc, result, (where,), values)
    return result
