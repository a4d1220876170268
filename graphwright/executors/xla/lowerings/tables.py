"""Lookup tables. They live on the host, but a constant one of numbers is compiled in."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla import callbacks
from graphwright.executors.xla.arrays import is_known, is_staging
from graphwright.executors.xla.derivatives import constant
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import Handle, NeedsValueError, Operand, Traced
from graphwright.ops import names_of
from graphwright.ops.resource_keys import is_anonymous
from graphwright.ops.runtime import Table, TableRead
from graphwright.ops.vocabularies import Entries, accessors
from graphwright.support.errors import InputError


@lowers(*names_of(Table))
def _table(at: Site, *marks: Operand) -> Handle:
    host, handle = at.trace.context.host, at.trace.context.schedules.handles[at.node]
    if handle.name not in host.tables or is_anonymous(at.op):
        host.tables[handle.name] = Entries(at.op, *map(host.force, marks))
    return handle


@lowers(*accessors())
def _access(at: Site, handle: Handle, *operands: Operand) -> list[Operand]:
    context = at.trace.context
    entries, only_reads = context.host.tables[handle.name], isinstance(at.op, TableRead)
    if entries.op.is_mutable and context.options.changes_tables:
        if is_staging() or at.trace.condition:
            raise NeedsValueError(why="a mutable table is on the host, and changes from run to run")
    elif entries.op.is_mutable and not only_reads:
        raise InputError(at.trace.describe(at.node, "it changes a table, as only a session can"))
    elif only_reads:
        if _is_search(entries, operands):
            return [_searched(entries, *operands)]
        return callbacks.on_host(at, [handle, *operands])
    return context.host.compute(at.node, [handle, *operands])


def _is_search(entries: Entries, operands: tuple[Operand, ...]) -> bool:
    """Whether computed integers are looked up among integers, to find numbers."""
    types = entries.op.attr("key_dtype"), entries.op.attr("value_dtype")
    is_numeric = types[0].is_integer and types[1].kind != "string" and not entries.key_shape
    return bool(is_numeric and entries and not all(map(is_known, operands)))


def _searched(entries: Entries, keys: Traced, default: Traced) -> Traced:
    ordered = sorted(entries)
    listed = jnp.asarray(np.array(ordered, keys.dtype))
    values = jnp.asarray(np.array([entries[key] for key in ordered], default.dtype))
    places = jnp.searchsorted(listed, keys).clip(max=len(ordered) - 1)
    is_found = (listed[places] == keys).reshape(keys.shape + (1,) * len(entries.value_shape))
    return jnp.where(is_found, values[places], constant(default))
