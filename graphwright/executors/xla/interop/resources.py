"""Reads the variables, tables and tensors that a function of TensorFlow's captures."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from graphwright.ir import Array, dtypes
from graphwright.ops import registry
from graphwright.ops.vocabularies import Entries
from graphwright.support.errors import InputError

_TABLE = "HashTableV2"


class Variables:
    """The TensorFlow variables that a callable uses, under names that hold for all its traces."""

    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def add(self, variable: Any) -> str:
        """Name a variable of TensorFlow's or Keras's, with a suffix if its own name is taken."""
        if (key := id(handle_of(variable))) not in self._names:
            own = getattr(variable, "path", None) or variable.name.removesuffix(":0")
            numbered = (f"{own}_{number}" if number else own for number in itertools.count())
            self._names[key] = name = next(x for x in numbered if x not in self.by_name)
            self.by_name[name] = variable
        return self._names[key]

    def read(self, name: str) -> Array:
        """Give a variable's current value."""
        handle, dtype = handle_of(self.by_name[name]), self.by_name[name].dtype
        with tf.init_scope():  # JAX may be tracing for jax2tf, within a tf.function.
            return as_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))


def handle_of(variable: Any) -> Any:
    """Keras wraps its variables. Outside a strategy, the first copy of a mirrored one is read."""
    inner = variable if isinstance(variable, tf.Variable) else variable.value
    return getattr(inner, "values", [inner])[0].handle


def as_array(tensor: Any) -> Array:
    """TensorFlow writes to no buffer that is shared, so this need not copy it as `numpy` does."""
    return np.asarray(tensor._numpy(), tensor.dtype.as_numpy_dtype)


def static_table(handle: Any) -> Entries:
    """Copy a table that cannot change. One that was loaded is known by the op that creates it."""
    table = getattr(handle, "_parent_trackable", lambda: None)()
    creators = getattr(getattr(table, "_create_resource", None), "concrete_functions", ())
    ops = (op for each in creators for op in each.graph.get_operations())
    names = {"Tkeys": "key_dtype", "Tvalues": "value_dtype"}
    found = [{k: op.get_attr(x) for k, x in names.items()} for op in ops if op.type == _TABLE]
    if isinstance(table, tf.lookup.StaticHashTable):
        found = [{k: getattr(table, x) for k, x in names.items()}]
    if not found:
        raise InputError("it captures a mutable table, an iterator or another such resource")
    with tf.init_scope():
        keys_and_values = tf.raw_ops.LookupTableExportV2(table_handle=handle, **found[0])
    columns = list(map(as_array, keys_and_values))
    kinds = [dtypes.from_numpy(column.dtype) for column in columns]
    create: Any = registry.make(_TABLE, dict(zip(names.values(), kinds, strict=True)))
    entries = Entries(create)
    entries.update(zip(*(column.tolist() for column in columns), strict=True))
    entries.is_initialized = True
    return entries
