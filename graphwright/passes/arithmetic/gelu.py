"""The pattern of GELU, in whatever order a framework multiplies its parts."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

_CUBIC = "product(cubic, x, x, x) | product(cubic, once(Pow(x, 3)))"
_BY_TANH = f"Tanh(product(slope, once(Add(x, {_CUBIC}))))"
_GATE = f"Erfc(product(falling, x)) | Add(1, once(Erf(product(slope, x)) | {_BY_TANH}))"


def pattern(operand: str) -> str:
    """GELU of a value that matches `operand`. It captures `x`, and what `Gelu.of` takes."""
    return f"product(factor, x := {operand}, once({_GATE}))"


class Gelu(NamedTuple):
    """factor * x * (1 + f(slope * (x + cubic * x**3))), where f is tanh, or erf if cubic is 0."""

    factor: float
    slope: float
    cubic: float
    keeps_tail: bool
    """Whether it is written with Erfc, which has all its digits for a negative x too."""

    @staticmethod
    def of(factor: float, slope: Any, falling: Any, cubic: float | None) -> Gelu | None:
        """The function that the pattern's numbers describe, unless they are far from GELU's."""
        found = Gelu(factor, -falling if slope is None else slope, cubic or 0, slope is None)
        is_moderate = all(1e-3 < abs(number) < 1e3 for number in (*found[:2], cubic or 1))
        return found if is_moderate and (cubic is None or min(slope, cubic) > 0) else None

    @property
    def is_standard(self) -> bool:
        """Whether its numbers are those that fused kernels have built in."""
        usual = (0.5, math.sqrt(2 / math.pi), 0.044715) if self.cubic else (0.5, math.sqrt(0.5), 0)
        return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(self[:3], usual, strict=True))
