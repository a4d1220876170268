"""Derives how far apart two results may be from the types that they are computed in."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from graphwright.config.options import Options
from graphwright.ir import DType, dtypes
from graphwright.optimizer import rule_index
from graphwright.optimizer.plan import make_plan
from graphwright.rewrite import LOSSY
from graphwright.tools.verification.lineage import Lineage, real_type

_UNSAFE_FACTOR = 10
_MOST_WHEN_UNSAFE = 1e-3


class Precision(NamedTuple):
    """How a number type rounds, and how its rounding is imitated."""

    tolerance: float
    epsilon: float
    tiny: float
    """The smallest normal number. Kernels differ in what they make of smaller ones."""
    perturbation: float
    """The relative change that a perturbed run makes to each number."""
    last_bits: float
    """By how many epsilons any element may be off."""
    is_fixed_point: bool = False
    """Whether a weight's error follows the largest weight, and not its own size."""


PRECISIONS = {
    dtypes.INT8: Precision(1e-1, 2**-7, 2**-126, 2**-7, 3, is_fixed_point=True),
    dtypes.BFLOAT16: Precision(1e-1, 2**-7, 2**-126, 2**-7, 3),
    dtypes.FLOAT16: Precision(2e-2, 2**-10, 2**-14, 2**-10, 4),
    dtypes.FLOAT32: Precision(1e-4, 2**-23, 2**-126, 2**-20, 8),
    dtypes.FLOAT64: Precision(1e-9, 2**-52, 2**-1022, 2**-49, 8),
}
"""Ordered from the narrowest type."""


class Tolerance(NamedTuple):
    """The bound on one result's relative difference."""

    tolerance: float
    """Zero if every bit must agree."""
    precision: Precision
    coarsest: Precision
    """Also counts the types that reach the result only through a discrete op, such as ArgMax."""


class TolerancePolicy:
    """Gives each result its tolerance under these options, unless the user has stated one."""

    def __init__(self, options: Options, stated: float | None) -> None:
        steps = make_plan(options).steps
        self._is_exact, self._stated = options.exact, stated
        self._is_unsafe = any(step.aggressive for step in steps)
        lossy = {entry.owner for entry in rule_index.entries() if entry.rule.numerics is LOSSY}
        self._is_lossy = any(s.builtin and lossy & {s.name, s.builtin.module} for s in steps)

    def bound(self, dtype: DType | None, original: Lineage, other: Lineage) -> Tolerance:
        """Bound a result of this float type, if any, given its lineage in each model."""
        # A number is exact, however few its bits, unless only the second model stores it so.
        narrowed = other.stored - original.stored
        if not self._is_lossy:
            narrowed -= {dtypes.INT8}
        own = original.computed | ({real_type(dtype)} if dtype else set())
        used = own | other.computed | narrowed
        precision = _narrowest(used)
        coarsest = _narrowest(used | original.discretized | other.discretized)
        tolerance = precision.tolerance
        if self._stated is not None:
            tolerance = self._stated
        elif self._is_exact:
            is_narrow = precision.epsilon > PRECISIONS[dtypes.FLOAT32].epsilon
            keeps_types = precision is _narrowest(own) and not (self._is_lossy and is_narrow)
            tolerance = 0 if keeps_types and not original.unordered_sum else tolerance
        elif self._is_unsafe:
            tolerance = max(tolerance, min(tolerance * _UNSAFE_FACTOR, _MOST_WHEN_UNSAFE))
        return Tolerance(tolerance, precision, coarsest)


def _narrowest(types: Collection[DType]) -> Precision:
    return PRECISIONS[next((dtype for dtype in PRECISIONS if dtype in types), dtypes.FLOAT64)]
