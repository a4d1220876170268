"""The entries of a lookup table, and the text files that they come from."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from graphwright.ir import Array, DType, Op, dtypes
from graphwright.ops import indices
from graphwright.ops.registry import names_of
from graphwright.ops.runtime import Table, TableRead, TableUpdate
from graphwright.ops.strings import encoded

_WHOLE_LINE, _LINE_NUMBER = -2, -1


def accessors() -> list[str]:
    """List the ops that `Entries.apply` runs."""
    return [name for name in names_of(TableRead, TableUpdate) if not name.endswith("Dataset")]


def both_versions(*names: str) -> list[str]:
    """Name both versions of each op: the one on references, and the one on handles."""
    return [name + version for name in names for version in ("", "V2")]


def _items(x: Array, shape: tuple[int, ...]) -> list[Any]:
    """Split an array into keys or values of this shape. Any but scalars become tuples."""
    rows = x.reshape(-1, math.prod(shape))
    return list(map(tuple, rows.tolist())) if shape else rows.ravel().tolist()


class Entries(dict[Any, Any]):
    """What the table that `op` creates holds. A dense table has two keys that mark free buckets."""

    def __init__(self, op: Table, *marks: Array) -> None:
        self.op = op
        self.is_initialized = op.is_mutable
        self.key_shape: tuple[int, ...] = marks[0].shape if marks else ()
        self.value_shape: tuple[int, ...] = getattr(op.attr("value_shape"), "dims", ())
        self._marks = [key for mark in marks for key in _items(mark, self.key_shape)]
        self._buckets: int = op.attr("initial_num_buckets") or 0
        if len(set(self._marks)) < len(marks):
            raise ValueError("the empty key and the deleted key are the same")

    def apply(self, op: Op, *operands: Array) -> list[Array]:
        """Run an op on the table, given its operands after the first."""
        results: list[Any] = []
        match op.name.removesuffix("V2"):
            case "LookupTableFind":
                results = [self._find(*operands)]
            case "LookupTableSize":
                results = [len(self)]
            case "LookupTableExport":
                results = self._exported()
            case "LookupTableRemove":
                for key in self._keys(*operands):
                    self.pop(key, None)
            case "InitializeTableFromTextFile":
                self.read(op, operands[0].item())
            case _:
                assert isinstance(op, TableUpdate)
                self.update_by(op, *operands)
        return [np.asarray(x, t.numpy) for x, t in zip(results, op.output_dtypes, strict=True)]

    def _keys(self, keys: Array) -> list[Any]:
        if keys.shape[keys.ndim - len(self.key_shape) :] != self.key_shape:
            raise ValueError(f"a key must have the shape {self.key_shape}")
        listed = _items(keys, self.key_shape)
        if any(mark in listed for mark in self._marks):
            raise ValueError("the empty key or the deleted key is used as a key")
        return listed

    def _find(self, keys: Array, default: Array) -> Array:
        if not self.is_initialized:
            raise ValueError("the table is not initialized")
        shape = keys.shape[: keys.ndim - len(self.key_shape)] + self.value_shape
        defaults = _items(np.broadcast_to(default, shape), self.value_shape)
        found = list(map(self.get, self._keys(keys), defaults))
        return np.array(found, default.dtype).reshape(shape)

    def _exported(self) -> list[Array]:
        """Give the keys and the values. A dense table has a row for each bucket, free or not."""
        keys = np.array([*self, *self._marks[:1]], self.op.attr("key_dtype").numpy)
        values = np.array(list(self.values()), self.op.attr("value_dtype").numpy)
        if not self._marks:
            return [keys, values.reshape(len(self), *self.value_shape)]
        padded = np.full((self._buckets, math.prod(self.value_shape)), indices.zero_like(values))
        padded[: len(self)] = values.reshape(len(self), padded.shape[1])
        return [keys.reshape(len(keys), -1).take(np.arange(len(padded)), 0, mode="clip"), padded]

    def _fill(self, keys: list[Any], values: list[Any]) -> None:
        """A static table keeps the entries that it got first."""
        if self.op.is_mutable:
            self.update(x for x in zip(keys, values, strict=True) if x[0] not in self._marks)
        elif not self.is_initialized:
            for key, value in zip(keys, values, strict=True):
                if self.setdefault(key, value) is not value and self[key] != value:
                    raise ValueError(f"the table has two values for the key {key!r}")
        elif len(set(keys)) != len(self):
            raise ValueError("the table is initialized already, with other entries")
        self.is_initialized = True

    def update_by(self, op: TableUpdate, keys: Array, values: Array) -> None:
        """Add entries as this op does. An import holds a dense table's free buckets too."""
        listed = _items(keys, self.key_shape) if op.clears else self._keys(keys)
        if values.size != len(listed) * math.prod(self.value_shape):
            raise ValueError(f"each key needs a value of the shape {self.value_shape}")
        if op.clears and self.op.is_mutable:
            self.clear()
            self._buckets = len(listed)
        elif self._marks:
            while 0 < self._buckets * self.op.attr("max_load_factor") < len(self) + len(listed):
                self._buckets *= 2
        self._fill(listed, _items(values, self.value_shape))

    def read(self, op: Op, path: bytes) -> None:
        """Add an entry for each line of a file, from the columns that this op names."""
        lines = Path(os.fsdecode(path)).read_bytes().splitlines()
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

        keys = column(op.attr("key_index"), self.op.attr("key_dtype"))
        self._fill(keys, column(op.attr("value_index"), self.op.attr("value_dtype")))
