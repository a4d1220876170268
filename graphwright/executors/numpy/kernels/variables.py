"""Resource and reference variables. Either kind reaches a kernel as a `VariableBuffer`."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.executors import host_arrays
from graphwright.executors.numpy.kernels.table import kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext, SessionState, VariableBuffer
from graphwright.ir import Array, Node, Op, shapes
from graphwright.ops import indices
from graphwright.ops.scattering import combine_at
from graphwright.ops.state import VARIABLE_OPS


def variable_of(node: Node, state: SessionState) -> VariableBuffer:
    """Find or create the variable that a node refers to."""
    return state.resource(node, lambda: VariableBuffer(node.name, state.tracker))


def updated(op: Op, variable: VariableBuffer) -> VariableBuffer | None:
    """The result of an update: ops on references give the reference, those on handles nothing."""
    return variable if op.output_dtypes else None


@stateful_kernel(*VARIABLE_OPS)
def variable(context: KernelContext) -> VariableBuffer:
    return variable_of(context.node, context.state)


@stateful_kernel("TemporaryVariable")
def temporary(context: KernelContext) -> VariableBuffer:
    made = VariableBuffer(context.node.name, context.state.tracker)
    made.assign(np.zeros(context.attr("shape").dims, context.attr("dtype").numpy))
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
def accumulate(op: Op, variable: VariableBuffer, value: Array) -> VariableBuffer | None:
    shapes.merge_shapes(variable.read().shape, value.shape)
    variable.assign((np.add if "Add" in op.name else np.subtract)(variable.read(), value))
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


@kernel(*(f"{kind}Scatter{how}" for kind in ("", "Resource") for how in host_arrays.COMBINE))
@kernel(
    *(
        f"{kind}ScatterNd{how}"
        for kind in ("", "Resource")
        for how in ("Update", "Add", "Sub", "Min", "Max")
    )
)
@kernel("StridedSliceAssign", "ResourceStridedSliceAssign")
def update_part(op: Op, variable: VariableBuffer, *operands: Array) -> VariableBuffer | None:
    host_arrays.update_variable(op, variable.writable(), *operands)
    return updated(op, variable)


@kernel("InplaceUpdate", "InplaceAdd", "InplaceSub")
def update_rows(op: Op, x: Array, rows: Array, values: Array) -> Array:
    """Gives a copy, so other readers of `x` do not see the update as they may in TensorFlow."""
    result, where = x.copy(), np.array(indices.vector(rows), np.int64) % len(x)
    combine_at(host_arrays.COMBINE[op.name.removeprefix("Inplace")], result, (where,), values)
    return result
