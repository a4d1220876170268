"""Follows the symbolic sizes of `jax.export` through a graph's shape arithmetic.

A tensor that holds one is a tracer like any other, so every op can read it. Beside it, its elements
are on record as an array of objects, for the ops that need them at trace time.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla.values import Operand, Traced
from graphwright.ir import Array, Op, Unsupported, shapes
from graphwright.ops.strict import relaxed

RULES: dict[str, Callable[..., Any]] = {}
"""By op: a function of the op and the operands' elements. It raises where JAX cannot decide."""

Undecidable = jax.errors.InconclusiveDimensionOperation

_DECLINED = Undecidable, Unsupported, ValueError, TypeError, IndexError, ArithmeticError
_ELEMENTS: dict[int, Array] = {}


def are_symbolic(sizes: Iterable[Any]) -> bool:
    """Whether any of these sizes is."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def elements(x: Operand) -> Array | None:
    """Return the elements of a tensor that holds symbolic sizes, or None for any other."""
    return _ELEMENTS.get(id(x))


def holding(x: Traced, items: Any) -> Traced:
    """Put a tracer's elements on record."""
    _ELEMENTS[id(x)] = np.array(items, object).reshape(x.shape)
    weakref.finalize(x, _ELEMENTS.pop, id(x), None)
    return x


def tensor(items: Any, dtype: Any) -> Operand:
    """Make a tensor of sizes. Unless one is symbolic, it is a NumPy array."""
    items = np.array(items, object)
    if not are_symbolic(items.flat):
        return items.astype(dtype)
    return holding(
        jnp.stack([jnp.asarray(x, dtype) for x in items.flat]).reshape(items.shape), items
    )


def folded(op: Op, operands: Sequence[Operand]) -> list[Operand] | None:
    """Compute an op at trace time, if its operands are symbolic sizes and small constants."""
    if not _ELEMENTS or all(elements(x) is None for x in operands):
        return None
    arrays = [x if (items := elements(x)) is None else items for x in operands]
    if not all(
        isinstance(x, np.ndarray | np.generic) and x.size <= shapes.MAX_ITEMS for x in arrays
    ):
        return None
    with contextlib.suppress(*_DECLINED), relaxed():
        if op.name in RULES:
            found = RULES[op.name](op, *(np.asarray(x, object) for x in arrays))
        elif op.moves_data and op.has_kernel:  # It takes them for strings.
            found = op.outputs_for(*map(np.asarray, arrays))
        else:
            return None
        pairs = zip(found if isinstance(found, list) else [found], op.output_dtypes, strict=True)
        return [y if isinstance(y, jax.Array) else tensor(y, dtype.numpy) for y, dtype in pairs]
    return None
