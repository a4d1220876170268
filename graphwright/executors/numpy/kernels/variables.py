"""Variables, and the streams of random ops, of which each node has its own.

Resource and reference variables both reach a kernel as a `VariableBuffer`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.executors import host_arrays
from graphwright.executors.numpy.kernels.table import define, kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext, SessionState, VariableBuffer
from graphwright.ir import Array, Node, Op, shapes
from graphwright.ops import indices, names_of, random, training
from graphwright.ops.families import ADD
from graphwright.ops.scattering import combine_at
from graphwright.ops.state import Assignment, InPlace, SliceAssignment, Variable, VariableScatter


def variable_of(node: Node, state: SessionState) -> VariableBuffer:
    """Find or create the variable that a node refers to."""
    return state.resource(node, lambda: VariableBuffer(node.name, state.tracker))


def _updated(op: Op, variable: VariableBuffer) -> VariableBuffer | None:
    """Give an update's result: the reference for an op on references, and otherwise nothing."""
    return variable if op.output_dtypes else None


@stateful_kernel("TemporaryVariable")
def _temporary(context: KernelContext) -> VariableBuffer:
    made = VariableBuffer(context.node.name, context.state.tracker)
    made.assign(np.zeros(context.node.op.attr("shape").dims, context.node.op.attr("dtype").numpy))
    return made


@kernel("ReadVariableOp", "DestroyTemporaryVariable")
def _read(op: Op, variable: VariableBuffer) -> Array:
    value, wanted = variable.read(), op.output_dtypes[0]
    if wanted.numpy is not None and value.dtype != wanted.numpy:
        raise TypeError(f"the variable {variable.name!r} holds {value.dtype}, not {wanted}")
    return value


@kernel("Assign", "AssignVariableOp")
def _assign(op: Op, variable: VariableBuffer, value: Array) -> VariableBuffer | None:
    if op.attr("validate_shape") and variable.is_initialized:
        shapes.merge_shapes(variable.read().shape, value.shape)
    # A feed is read-only, and its owner may change it after the run.
    variable.assign(value if value.flags.writeable else value.copy())
    return _updated(op, variable)


@kernel("AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp")
def _accumulate(op: Assignment, variable: VariableBuffer, value: Array) -> VariableBuffer | None:
    shapes.merge_shapes(variable.read().shape, value.shape)
    variable.assign(variable.read() + value if op.combiner is ADD else variable.read() - value)
    return _updated(op, variable)


@kernel("CountUpTo", "ResourceCountUpTo")
def _count_up_to(op: Op, variable: VariableBuffer) -> Array:
    if (count := variable.read()) >= op.attr("limit"):
        raise ValueError(f"the limit of {op.attr('limit')} is reached")
    variable.assign(count + np.ones((), count.dtype))
    return count


@kernel(*names_of(VariableScatter, SliceAssignment))
def _update_part(op: Op, variable: VariableBuffer, *operands: Array) -> VariableBuffer | None:
    host_arrays.update_variable(op, variable.writable(), *operands)
    return _updated(op, variable)


@kernel("InplaceUpdate", "InplaceAdd", "InplaceSub")
def update_rows(op: InPlace, x: Array, rows: Array, values: Array) -> Array:
    """Gives a copy, so other readers of `x` do not see the update as they may in TensorFlow."""
    result, where = x.copy(), np.array(indices.vector(rows), np.int64) % len(x)
    combine_at(op.combiner.ufunc, result, (where,), values)
    return result


def _rounds(rows: Array) -> list[Any]:
    """Split the rows into sets without repeats, as TensorFlow applies each mention in order."""
    order = np.argsort(rows, kind="stable")
    ranks = np.empty(len(rows), np.intp)
    ranks[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return [ranks == rank for rank in range(ranks.max(initial=-1) + 1)]


@kernel(*training.FORMULAS)
def _apply(op: Op, *operands: Any) -> VariableBuffer | None:
    formula, named = training.FORMULAS[op.name], training.named_operands(op, operands)
    variables = {name: x for name, x in named.items() if type(x) is VariableBuffer}
    if (rows := named.pop("indices", None)) is None:
        named |= {name: variable.read() for name, variable in variables.items()}
        for name in variables:
            shapes.merge_shapes(named[name].shape, named["grad"].shape)
        for variable, value in zip(variables.values(), formula(op, **named), strict=True):
            variable.assign(np.asarray(value, named["var"].dtype))
    else:
        tables, gradient = {name: v.writable() for name, v in variables.items()}, named["grad"]
        indices.require_within(rows, len(tables["var"]))
        shapes.merge_shapes(gradient.shape, (*rows.shape, *tables["var"].shape[1:]))
        for chosen in _rounds(rows):
            named |= {name: table[rows[chosen]] for name, table in tables.items()}
            named["grad"] = gradient[chosen]
            for table, value in zip(tables.values(), formula(op, **named), strict=True):
                table[rows[chosen]] = value
    return _updated(op, variables["var"])


stateful_kernel(*names_of(Variable))(lambda context: variable_of(context.node, context.state))
define(
    VarIsInitializedOp=lambda _, variable: variable.is_initialized,
    IsVariableInitialized=lambda _, variable: variable.is_initialized,
    VariableShape=lambda _, variable: variable.read().shape,
    DestroyResourceOp=lambda _, resource: resource.clear(),
    ResourceGather=lambda op, variable, at: host_arrays.gather_variable(op, variable.read(), at),
    ResourceGatherNd=lambda op, variable, at: host_arrays.gather_variable(op, variable.read(), at),
)


def _start() -> list[Any]:
    entropy = np.random.default_rng().integers(2**32, size=(4, 1), dtype=np.uint32)
    return [np.zeros(2, np.uint32), list(entropy)]


@stateful_kernel(*random.STATEFUL)
def _sample(context: KernelContext, shape: Array, *bounds: Array) -> Array:
    op, held = context.node.op, context.own(_start)
    assert isinstance(op, random.Sample)
    if bounds and bounds[0] >= bounds[1] and shape.all():
        raise ValueError("the lower bound must be below the upper one")
    drawn, held[0] = op.draw_next(held[0], held[1], shape, *bounds)
    return drawn
