"""The values that flow along edges while a graph is traced.

A value that is known at trace time stays a NumPy array, so shape arithmetic never reaches XLA.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from graphwright.ir import Array, DType, Node, dtypes

Traced: TypeAlias = Any
"""A JAX array."""
Operand: TypeAlias = Any
"""A NumPy array, a JAX array, a `Handle` or a `Composite`."""
Ints: TypeAlias = tuple[int, ...]

FAILURE = ":failure"
"""In the state, beside the variables: 0, or the number of the first check that failed."""
ENTROPY = ":entropy"
"""In the state: four words that seed the random ops which have no seed of their own."""


REPLICAS = "replicas"
"""The name of the axis along which devices, or the replicas of a cluster, exchange values."""
START = np.zeros(2, np.uint32)
"""The position of a random op that has not run yet. Later ones are in the state."""


class NeedsValueError(Exception):
    """XLA needs to know something at compile time that depends on these traced operands."""

    def __init__(self, *needed: Operand, why: str = "a shape depends on computed values") -> None:
        super().__init__(why)
        self.needed = list(needed)
        self.node: Node | None = None

    def explain(self, failure: str) -> str:
        """Word an error that names the node."""
        return f"node {self.node and self.node.name!r} {failure}: {self}"


@dataclass(frozen=True)
class Handle:
    """Names a variable or a lookup table. Reading a reference variable needs no op."""

    name: str
    is_ref: bool = False


@dataclass(frozen=True, eq=False)
class Composite:
    """Several values that cross branches and loops together."""

    parts: tuple[Operand, ...]


@dataclass(frozen=True, eq=False)
class LazyString(Composite):
    """A string that `node` computes from `parts`. XLA has none, so its reader does that work."""

    node: Node
    port: int


@dataclass(frozen=True, eq=False)
class PerReplica(Composite):
    """A value for each replica, at the border of a TPU cluster."""


def is_static(x: Operand) -> bool:
    """Whether this is a NumPy array, which is known even under `jit`."""
    return isinstance(x, np.ndarray | np.generic)


def is_known(x: Operand) -> bool:
    """Whether its elements are known at trace time. Outside `jit`, those of JAX's arrays are."""
    return is_static(x) or (isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))


def known(x: Operand) -> Array:
    """Return a value as a NumPy array, or raise `NeedsValueError`."""
    if not is_known(x):
        raise NeedsValueError(x)
    return np.asarray(x)


def ints(x: Operand) -> Ints:
    """Return a known value's elements as a tuple."""
    return tuple(known(x).ravel().tolist())


def has_xla_type(dtype: DType) -> bool:
    """Whether XLA has arrays of this type, which it has not of strings and opaque types."""
    return not (dtype is dtypes.STRING or dtype.is_opaque)


def is_float(x: Operand) -> bool:
    """Whether this is an array of real floats."""
    return bool(jax.numpy.issubdtype(x.dtype, np.floating))


def is_inexact(x: Operand) -> bool:
    """Whether this is an array of real or complex floats, which can have a gradient."""
    return hasattr(x, "dtype") and bool(jax.numpy.issubdtype(x.dtype, np.inexact))


def abstract(x: Operand, sharding: Any = None) -> Any:
    """Keep just the shape and the type of an array."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def opaque(x: Operand) -> Traced:
    """Hide an array from XLA's algebraic simplifier."""
    return jax.lax.optimization_barrier(jax.numpy.asarray(x))


def as_traced(x: Operand) -> Traced:
    """Convert to a JAX array. Floats are hidden: XLA would regroup them, and drop an added 0."""
    return opaque(x) if is_static(x) and is_inexact(x) else jax.numpy.asarray(x)


def enable_64_bit() -> Any:
    """Keep the width of int64 and float64 within this context, in this thread only."""
    return jax.enable_x64(True)
