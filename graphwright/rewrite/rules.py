"""A rule is a named function with a pattern and a numerical class."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

from graphwright.ir import Op, Tensor, Value
from graphwright.rewrite.patterns import OpNames, Pattern

Replacement: TypeAlias = Value | Tensor | Sequence[Value | Tensor] | None
"""What stands for the root's outputs; unread ones may be left off the end. None declines."""


class Numerics(enum.IntEnum):
    EXACT = 0
    """Every bit is kept, denormals and NaN payloads aside."""
    ROUNDING = 1
    """Differs only as another summation order or kernel would, so it loses no digits. It is not
    applied to a sensitive value: see graphwright.analysis.sensitivity."""
    UNSAFE = 2
    """True of real numbers only."""


EXACT, ROUNDING, UNSAFE = Numerics


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Replacement]
    text: str
    numerics: Numerics
    float_numerics: Numerics
    real_only: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def pattern(self) -> Pattern:
        return Pattern.parse(self.text)

    def serves(self, name: str, kind: str | None, allowed: Numerics) -> bool:
        """Whether to try it on an op of this name, with elements of this kind."""
        roots = self.pattern.roots
        if roots is not None and name not in roots:
            return False
        if self.real_only and kind not in ("float", "int", "uint"):
            return False
        return self.numerics_for(kind) <= allowed

    def numerics_for(self, kind: str | None) -> Numerics:
        return self.float_numerics if kind == "float" else self.numerics


def element_kind(op: Op) -> str | None:
    return getattr(op.attr("T"), "kind", None)


def rule(pattern: str, numerics: Numerics) -> Callable[[Callable[..., Replacement]], Rule]:
    """The function takes a `Builder` and the pattern's captures by name."""
    return lambda function: Rule(function, pattern, numerics, numerics, real_only=False)


def algebra(
    pattern: str, numerics: Numerics, *, floats: Numerics | None = None
) -> Callable[[Callable[..., Replacement]], Rule]:
    """A rule for integer and real operands only, which may have another class for `floats`."""
    return lambda function: Rule(function, pattern, numerics, floats or numerics, real_only=True)


class RuleSet:
    """The rules of some modules, tried in the order in which they are written."""

    def __init__(self, *modules: ModuleType) -> None:
        self.rules = [r for m in modules for r in vars(m).values() if isinstance(r, Rule)]
        self._serving: dict[tuple[str, str | None, Numerics], list[Rule]] = {}

    @functools.cached_property
    def op_names(self) -> OpNames:
        """The ops at which some rule can fire."""
        roots = [rule.pattern.roots for rule in self.rules]
        return None if None in roots else frozenset().union(*filter(None, roots))

    def serving(self, op: Op, allowed: Numerics) -> list[Rule]:
        key = op.name, element_kind(op), allowed
        if key not in self._serving:
            self._serving[key] = [rule for rule in self.rules if rule.serves(*key)]
        return self._serving[key]
