"""Lookup tables."""

from __future__ import annotations

from graphwright.executors.numpy.kernels.table import kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext
from graphwright.ir import Array
from graphwright.ops import names_of
from graphwright.ops.runtime import Table
from graphwright.ops.vocabularies import Entries, accessors

kernel(*accessors())(lambda op, held, *operands: held.apply(op, *operands))


@stateful_kernel(*names_of(Table))
def _table(context: KernelContext, *marks: Array) -> Entries:
    op = context.node.op
    assert isinstance(op, Table)
    return context.state.resource(context.node, lambda: Entries(op, *marks))
