"""Resource and reference variables. Either kind reaches a kernel as a `Variable`."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.executors.numpy.kernels.table import kernel, sited
from graphwright.executors.numpy.state import Site, State, Variable
from graphwright.executors.semantics import resource_key
from graphwright.ir import Array, Node, Op, ShapeError, shapes
from graphwright.ops import indices
from graphwright.ops.indexing import coordinates, gather
from graphwright.ops.scattering import combine_at
from graphwright.ops.slicing import Masked

VARIABLE_OPS = ("VarHandleOp", "Variable", "VariableV2")

_COMBINE: dict[str, np.ufunc | None] = {
    "Update": None,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Min": np.minimum,
    "Max": np.maximum,
}


def variable_of(node: Node, state: State) -> Variable:
    return state.kept(resource_key(node), lambda: Variable(node.name, state.ledger))


def updated(op: Op, variable: Variable) -> Variable | None:
    """The result of an update: ops on references give the reference, those on handles nothing."""
    return variable if op.output_dtypes else None


@sited(*VARIABLE_OPS)
def variable(site: Site) -> Variable:
    return variable_of(site.node, site.state)


@sited("TemporaryVariable")
def temporary(site: Site) -> Variable:
    made = Variable(site.node.name, site.state.ledger)
    made.assign(np.zeros(site.attr("shape").dims, site.attr("dtype").numpy))
    return made


@kernel("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(_: Op, variable: Variable) -> bool:
    return variable.is_initialized


@kernel("ReadVariableOp", "DestroyTemporaryVariable")
def read(op: Op, variable: Variable) -> Array:
    value, wanted = variable.read(), op.output_dtypes[0]
    if wanted.numpy is not None and value.dtype != wanted.numpy:
        raise TypeError(f"the variable {variable.name!r} holds {value.dtype}, not {wanted}")
    return value


@kernel("VariableShape")
def shape(_: Op, variable: Variable) -> tuple[int, ...]:
    return variable.read().shape


@kernel("DestroyResourceOp")
def destroy(_: Op, resource: Any) -> None:
    resource.clear()


@kernel("DisableCopyOnRead")
def disable_copy_on_read(*_: Any) -> None:
    pass


@kernel("Assign", "AssignVariableOp")
def assign(op: Op, variable: Variable, value: Array) -> Variable | None:
    if op.attr("validate_shape") and variable.is_initialized:
        shapes.merge_shapes(variable.read().shape, value.shape)
    # A feed is read-only, and its owner may change it after the run.
    variable.assign(value if value.flags.writeable else value.copy())
    return updated(op, variable)


@kernel("AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp")
def accumulate(op: Op, variable: Variable, value: Array) -> Variable | None:
    shapes.merge_shapes(variable.read().shape, value.shape)
    variable.assign((np.add if "Add" in op.name else np.subtract)(variable.read(), value))
    return updated(op, variable)


@kernel("CountUpTo", "ResourceCountUpTo")
def count_up_to(op: Op, variable: Variable) -> Array:
    if (count := variable.read()) >= op.attr("limit"):
        raise ValueError(f"the limit of {op.attr('limit')} is reached")
    variable.assign(count + np.ones((), count.dtype))
    return count


@kernel("ResourceGather")
def gather_rows(op: Op, variable: Variable, where: Array) -> Array:
    batch_dims = op.attr("batch_dims")
    axis = batch_dims + where.ndim if batch_dims < 0 else batch_dims
    return gather(variable.read(), where, axis, axis)


@kernel("ResourceGatherNd")
def gather_slices(_: Op, variable: Variable, where: Array) -> Any:
    return variable.read()[coordinates(where, variable.read().shape)]


@kernel(*(f"{kind}Scatter{how}" for kind in ("", "Resource") for how in _COMBINE))
@kernel(
    *(
        f"{kind}ScatterNd{how}"
        for kind in ("", "Resource")
        for how in ("Update", "Add", "Sub", "Min", "Max")
    )
)
def scatter(op: Op, variable: Variable, where: Array, updates: Array) -> Variable | None:
    target, how = variable.writable(), op.name.partition("Scatter")[2]
    if not how.startswith("Nd"):
        where = where[..., None]
    elif where.ndim < 2:
        where = where.reshape(-1, 1)
    positions = coordinates(where, target.shape)
    if updates.ndim and updates.shape != where.shape[:-1] + target.shape[len(positions) :]:
        raise ShapeError("each position needs one update")
    combine_at(_COMBINE[how.removeprefix("Nd")], target, positions, updates)
    return updated(op, variable)


@kernel("StridedSliceAssign", "ResourceStridedSliceAssign")
def assign_slice(op: Masked, variable: Variable, *operands: Array) -> Variable | None:
    *bounds, value = operands
    op.view(variable.writable(), *bounds)[...] = value
    return updated(op, variable)


@kernel("InplaceUpdate", "InplaceAdd", "InplaceSub")
def update_rows(op: Op, x: Array, rows: Array, values: Array) -> Array:
    """Gives a copy, so other readers of `x` do not see the update as they may in TensorFlow."""
    result, where = x.copy(), np.array(indices.vector(rows), np.int64) % len(x)
    combine_at(_COMBINE[op.name.removeprefix("Inplace")], result, (where,), values)
    return result
