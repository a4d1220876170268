"""Runs two models on the same inputs, and says whether they agree.

`reference` runs the original, and `comparator` checks other models against it. `tolerances` gives
the bounds, and `comparison` the scale. `bisection` finds the rewrite behind a difference.
They load only when something is verified.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from graphwright.support.errors import InputError
from graphwright.support.phrases import listing


@dataclass(frozen=True, kw_only=True)
class Check:
    """How to verify. docs/verification.md describes each field."""

    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None
    executor: str | None = None
    tolerance: float | None = None
    seed: int = 0
    allow_side_effects: bool = False

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise InputError(f"the tolerance must be a number from 0 up, not {self.tolerance}")
        if self.seed < 0:
            raise InputError(f"the seed must not be negative, but is {self.seed}")


@dataclass
class Verdict:
    """The outcome for each fetch and variable, by name. A variable's starts with `variable `."""

    executor: str
    tolerance: float
    """The widest that any result was held to."""
    errors: dict[str, float] = field(default_factory=dict)
    """What agreed, each with its largest difference relative to an element's scale."""
    mismatches: dict[str, str] = field(default_factory=dict)
    """What differed, and how."""
    uncompared: dict[str, str] = field(default_factory=dict)
    """What could not be compared in every trial, and why."""

    @property
    def passed(self) -> bool:
        """Whether something was compared, nothing was left out, and all agreed."""
        return bool(self.errors) and not self.mismatches and not self.uncompared

    def lines(self) -> list[str]:
        """Describe the outcome, and then each mismatch and each reason for not comparing."""
        on = f"on the {self.executor} executor"
        count = f"{len(self.errors)} result{'s' * (len(self.errors) != 1)}"
        worst = max(self.errors.values(), default=0)
        agreed = f"{count} within {self.tolerance:.0e} (the largest difference is {worst:.1e})"
        if self.mismatches:
            first = f"Verification failed {on}: {listing(list(self.mismatches), 3)}"
        elif self.passed:
            first = f"Verification passed {on}: {agreed}"
        else:
            found = agreed if self.errors else "nothing was compared"
            first = f"Verification is incomplete {on}: {found}"
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.uncompared.items():
            by_reason.setdefault(reason, []).append(name)
        return [
            first,
            *(f"{name} differs: {how}" for name, how in list(self.mismatches.items())[:5]),
            *(f"Not compared: {listing(names, 3)}: {why}" for why, names in by_reason.items()),
        ]
