"""The values that flow along edges while a graph is traced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from graphwright.ir import Node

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


@jax.tree_util.register_static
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
