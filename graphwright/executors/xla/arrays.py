"""Tests and converts the arrays of a trace.

A value that is known at trace time stays a NumPy array, so shape arithmetic never reaches XLA.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from graphwright.executors.xla import sizes
from graphwright.executors.xla.values import Ints, NeedsValueError, Operand, Traced
from graphwright.ir import Array, DType, dtypes


def is_static(x: Operand) -> bool:
    """Whether this is a NumPy array, which is known even under `jit`."""
    return isinstance(x, np.ndarray | np.generic)


def is_known(x: Operand) -> bool:
    """Whether its elements are known at trace time. Outside `jit`, those of JAX's arrays are."""
    return is_static(x) or (isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))


def is_stated(x: Operand) -> bool:
    """Whether `known` can give its elements, be they numbers or symbolic sizes."""
    return is_known(x) or sizes.elements(x) is not None


def is_staging() -> bool:
    """Whether JAX is recording ops and not running them, as under `jit`."""
    return isinstance(jax.numpy.zeros(()), jax.core.Tracer)


def known(x: Operand) -> Array:
    """Return a value as a NumPy array, or raise `NeedsValueError`. Symbolic sizes are objects."""
    if (items := sizes.elements(x)) is not None:
        return items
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
