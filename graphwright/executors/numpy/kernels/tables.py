"""Lookup tables with scalar keys."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from graphwright.executors.numpy.kernels.table import kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext
from graphwright.ir import Array, DType, Op, dtypes
from graphwright.ops.runtime import Table, TableUpdate
from graphwright.ops.strings import encoded

_WHOLE_LINE, _LINE_NUMBER = -2, -1


class _Contents(dict[Any, Any]):
    def __init__(self, op: Table) -> None:
        self.op = op
        self.is_initialized = op.is_mutable

    def fill(self, keys: list[Any], values: list[Any]) -> None:
        for key, value in zip(keys, values, strict=True):
            if self.op.is_mutable:
                self[key] = value
            elif self.setdefault(key, value) != value:
                raise ValueError(f"the table has two values for the key {key!r}")
        self.is_initialized = True


def _both(*names: str) -> list[str]:
    """Name both versions of each op: the one on references, and the one on handles."""
    return [name + version for name in names for version in ("", "V2")]


@stateful_kernel(*_both("HashTable", "MutableHashTable"))
def _table(context: KernelContext) -> _Contents:
    op = context.node.op
    assert isinstance(op, Table)
    return context.state.resource(context.node, lambda: _Contents(op))


@kernel(*_both("InitializeTable", "LookupTableImport", "LookupTableInsert"))
def _insert(op: TableUpdate, held: _Contents, keys: Array, values: Array) -> None:
    if op.clears:
        held.clear()
    held.fill(keys.ravel().tolist(), values.ravel().tolist())


@kernel(*_both("InitializeTableFromTextFile"))
def _read_file(op: Op, held: _Contents, path: Array) -> None:
    lines = Path(path.item().decode(errors="surrogateescape")).read_bytes().splitlines()
    size = op.attr("vocab_size")
    if size > len(lines):
        raise ValueError(f"the file has {len(lines)} lines, not {size}")
    lines = lines if size < 0 else lines[:size]

    def column(index: int, dtype: DType) -> list[Any]:
        if index == _LINE_NUMBER:
            return [number + op.attr("offset") for number in range(len(lines))]
        parse = bytes if dtype is dtypes.STRING else float if dtype.is_float else int
        delimiter = encoded(op, "delimiter")
        return [parse(x if index == _WHOLE_LINE else x.split(delimiter)[index]) for x in lines]

    keys = column(op.attr("key_index"), held.op.attr("key_dtype"))
    held.fill(keys, column(op.attr("value_index"), held.op.attr("value_dtype")))


@kernel(*_both("LookupTableFind"))
def _find(_: Op, held: _Contents, keys: Array, default: Array) -> Array:
    if not held.is_initialized:
        raise ValueError("the table is not initialized")
    defaults = np.broadcast_to(default, keys.shape).ravel().tolist()
    found = list(map(held.get, keys.ravel().tolist(), defaults))
    return np.array(found, default.dtype).reshape(keys.shape)


kernel(*_both("LookupTableSize"))(lambda _, held: len(held))
kernel(*_both("LookupTableExport"))(lambda _, held: [list(held), list(held.values())])
