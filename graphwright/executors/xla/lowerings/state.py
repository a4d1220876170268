"""Constants, variables and their updates, and random numbers."""

from __future__ import annotations

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors import host_arrays
from graphwright.executors.xla import callbacks
from graphwright.executors.xla.arrays import as_traced, ints, known
from graphwright.executors.xla.lowerings import indexing, shaping
from graphwright.executors.xla.table import Site, lowers, rows, share
from graphwright.executors.xla.values import ENTROPY, START, Handle, Operand, Traced
from graphwright.ir import Array, shapes
from graphwright.ops import names_of, philox, random, training
from graphwright.ops.families import ADD
from graphwright.ops.state import Variable, VariableGather, VariableScatter
from graphwright.support.errors import InputError

_MAX_LITERAL_ELEMENTS = 1024

rows(
    ReadVariableOp=lambda at, variable: at.trace.read(variable),
    VariableShape=lambda at, variable: np.array(at.trace.read(variable).shape, at.dtype()),
    VarIsInitializedOp=lambda at, x: np.array(at.trace.state.get(x.name) is not None),
    IsVariableInitialized=lambda at, x: np.array(at.trace.state.get(x.name) is not None),
    StatelessRandomGetKeyCounter=lambda at, seeds: at.op.run(seeds),
    StatelessRandomGetKeyCounterAlg=lambda at, seeds: at.op.run(seeds),
)
share(*random.STATELESS, static=[0])


@lowers("Const")
def _constant(at: Site) -> Operand:
    if (weight := at.trace.weights.get(at.trace.context.schedules.names[at.node])) is not None:
        return weight
    tensor, array = at["value"], host_arrays.constant(at.op)
    if tensor.is_compact and tensor.size > _MAX_LITERAL_ELEMENTS and array.dtype != object:
        return jnp.full(tensor.shape, as_traced(tensor.stored[0]), at.dtype())
    return array


@lowers(*names_of(Variable))
def _handle(at: Site) -> Handle:
    return at.trace.context.schedules.handles[at.node]


def _updated(at: Site, variable: Handle, value: Operand) -> list[Handle]:
    """Ops on references give the reference, and those on handles nothing."""
    at.trace.write(variable.name, value)
    return [variable] * len(at.op.output_dtypes)


@lowers("Assign", "AssignVariableOp")
def _assign(at: Site, variable: Handle, value: Operand) -> list[Handle]:
    if at["validate_shape"] and (old := at.trace.state.get(variable.name)) is not None:
        shapes.merge_shapes(old.shape, value.shape)
    return _updated(at, variable, value)


@lowers("AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp")
def _accumulate(at: Site, variable: Handle, value: Traced) -> list[Handle]:
    old = at.trace.read(variable)
    shapes.merge_shapes(old.shape, value.shape)
    return _updated(at, variable, old + value if at.op.combiner is ADD else old - value)


@lowers(*names_of(VariableGather))
def _gather(at: Site, variable: Handle, where: Operand) -> Operand:
    table = at.trace.read(variable)
    if table.dtype == object:
        return callbacks.on_host(at, [table, where])
    table = jnp.asarray(table)
    if at.op.name == "ResourceGatherNd":
        return indexing.gather_slices(at, table, where)
    axis = at["batch_dims"] + where.ndim * (at["batch_dims"] < 0)
    return indexing.gathered(at, table, where, axis)


def _strings_updated(at: Site, variable: Handle, *operands: Operand) -> list[Handle]:
    value = np.array(at.trace.read(variable))
    host_arrays.update_variable(at.op, value, *map(at.trace.context.host.force, operands))
    return _updated(at, variable, value)


@lowers(*names_of(VariableScatter))
def _scatter(at: Site, variable: Handle, where: Operand, updates: Operand) -> list[Handle]:
    if (old := at.trace.read(variable)).dtype == object:
        return _strings_updated(at, variable, where, updates)
    old, where, updates = map(jnp.asarray, (old, where, updates))
    where = where if at.op.is_nd else jnp.atleast_2d(where[..., None])
    return _updated(at, variable, indexing.scatter_into(at, old, where, updates))


@lowers("StridedSliceAssign", "ResourceStridedSliceAssign")
def _assign_slice(
    at: Site, variable: Handle, begin: Operand, end: Operand, strides: Array, value: Operand
) -> list[Handle]:
    if (old := at.trace.read(variable)).dtype == object:
        return _strings_updated(at, variable, begin, end, strides, value)
    index = shaping.subscript(at, old.shape, begin, end, ints(strides))
    return _updated(at, variable, jnp.asarray(old).at[index].set(value))


@lowers(*training.FORMULAS)
def _apply(at: Site, *operands: Operand) -> list[Handle]:
    formula, named = training.FORMULAS[at.op.name], training.named_operands(at.op, operands)
    variables = {name: x for name, x in named.items() if isinstance(x, Handle)}
    named |= {name: at.trace.read(variable) for name, variable in variables.items()}
    named = {name: jnp.asarray(x) for name, x in named.items()}
    values = [named[name] for name in variables]
    if (chosen := named.pop("indices", None)) is None:
        values = list(formula(at.op, **named))
    elif len(values[0]):

        def update_row(tables: list[Traced], item: tuple[Traced, Traced]) -> Any:
            """One at a time, as TensorFlow updates a row once for each mention."""
            row, gradient = item
            current = {name: table[row] for name, table in zip(variables, tables, strict=True)}
            new = zip(tables, formula(at.op, **named | current | {"grad": gradient}), strict=True)
            return [table.at[row].set(value, mode="drop") for table, value in new], None

        mentions = at.within(chosen, len(values[0])), named["grad"]
        values, _ = jax.lax.scan(update_row, values, mentions)
    else:
        at.within(chosen, 0)
    for variable, value in zip(variables.values(), values, strict=True):
        at.trace.write(variable.name, value.astype(named["var"].dtype))
    return [variables["var"]] * len(at.op.output_dtypes)


@lowers(*random.STATEFUL)
def _sample(at: Site, shape: Array, *bounds: Traced) -> Traced:
    name, state = at.trace.context.schedules.names[at.node], at.trace.state
    entropy = []
    if not (at["seed"] or at["seed2"]):
        if state[ENTROPY] is None:
            raise InputError(at.trace.describe(at.node, "it draws random numbers, so pass a `key`"))
        own = np.uint32(zlib.crc32(name.encode()))
        entropy = list(jnp.asarray(state[ENTROPY]).reshape(4, 1) ^ own)
    drawn, position = at.op.draw_next(jnp.asarray(state.get(name, START)), entropy, shape, *bounds)
    at.trace.write(name, position)
    return drawn


@lowers("RngReadAndSkip")
def _skip(at: Site, variable: Handle, algorithm: Array, count: Traced) -> Traced:
    """A generator's state is a counter of two 64-bit words, and then a key."""
    old = jnp.asarray(at.trace.read(variable))
    stream = random.stream_of(old[2:3], old[:2], algorithm)
    used = philox.words(count * philox.RESERVED_PER_ELEMENT)
    words = jnp.concatenate(philox.advanced(stream.counter, used))
    at.trace.write(variable.name, old.at[:2].set(words.view(old.dtype)))
    return old[:3]


@lowers(*(f"{name}V2" for name in random.STATELESS))
def _sample_from_counter(
    at: Site, shape: Array, key: Operand, counter: Operand, algorithm: Array, *bounds: Traced
) -> Traced:
    stream = random.stream_of(key, counter, known(algorithm))
    return at.op.draw(stream._replace(key=list(map(jnp.asarray, stream.key))), shape, *bounds)
