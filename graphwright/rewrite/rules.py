"""Every rewrite is a `Rule`: it has a name, a numerical class and a summary, and is registered.

A local rewrite is a function with a pattern, which the driver applies:

    @algebra("Sub(x, Neg(y))", EXACT)
    def subtract_negation(b: Builder, x: Value, y: Value) -> Replacement: ...

Any other is declared, and its pass calls `Context.allows` before it and `Context.record` after it:

    INLINE_CALL = declare("inline_call", EXACT, "A call becomes a copy of its function's body.")
"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TypeAlias, TypeVar

from graphwright.config.target import Feature
from graphwright.ir import Op, Tensor, Value
from graphwright.rewrite.matchers import OpNames
from graphwright.rewrite.patterns import Pattern

Replacement: TypeAlias = Value | Tensor | Sequence[Value | Tensor] | None
"""What stands for the root's outputs; unread ones may be left off the end. None declines, as
`Builder.decline` does with a reason."""
_Function: TypeAlias = Callable[..., Replacement]


class Numerics(enum.IntEnum):
    """What a rule may do to results. docs/numerics.md has the promises in full."""

    EXACT = 0
    """Every bit is kept, denormals and NaN payloads aside."""
    ROUNDING = 1
    """Differs only as another summation order or kernel would, so it loses no digits. It is not
    applied to a sensitive value: see graphwright.analysis.sensitivity."""
    UNSAFE = 2
    """True of real numbers only."""
    LOSSY = 3
    """Changes results on purpose. Its pass runs only on request."""


EXACT, ROUNDING, UNSAFE, LOSSY = Numerics


@dataclass(frozen=True, eq=False)
class Rule:
    """A kind of rewrite, as reports name it and `--disable-rule` switches it off."""

    name: str
    numerics: Numerics
    floats: Numerics
    """Its class where it changes how floats are computed."""
    summary: str
    module: str
    needs: Feature | None


@dataclass(frozen=True, eq=False)
class PatternRule(Rule):
    """A rule that replaces the root of a pattern by what its function builds."""

    function: _Function
    text: str
    where: Callable[[Op], object]
    """A test of the root's op, which the driver makes once for each op."""

    @functools.cached_property
    def pattern(self) -> Pattern:
        """Parsed when first needed."""
        return Pattern(self.text)

    def also(self, pattern: str, *, exact: bool = False) -> Callable[[_Function], PatternRule]:
        """Give this rule a further pattern and function, which may be `exact` where it is not."""
        base = replace(self, numerics=EXACT, floats=EXACT) if exact else self
        return lambda function: replace(base, function=function, text=pattern)

    def numerics_for(self, op: Op) -> Numerics:
        """Its class when it is applied at this op."""
        return self.floats if _element_kind(op) == "float" else self.numerics


REGISTERED: list[Rule] = []
"""The rules of all modules that have been imported."""
_R = TypeVar("_R", bound=Rule)


def _registered(new: _R) -> _R:
    REGISTERED.append(new)
    return new


def declare(
    name: str,
    numerics: Numerics,
    summary: str,
    *,
    floats: Numerics | None = None,
    needs: Feature | None = None,
) -> Rule:
    """Register a rule that its pass applies by itself."""
    module = sys._getframe(1).f_globals["__name__"]
    return _registered(Rule(name, numerics, floats or numerics, summary, module, needs))


def rule(
    pattern: str,
    numerics: Numerics,
    *,
    floats: Numerics | None = None,
    needs: Feature | None = None,
    where: Callable[[Op], object] = bool,
) -> Callable[[_Function], PatternRule]:
    """Register a function that takes a `Builder`, and the pattern's captures by name.

    The first paragraph of its docstring is the rule's summary.
    """

    def decorate(function: _Function) -> PatternRule:
        summary = " ".join((function.__doc__ or "").partition("\n\n")[0].split())
        about = function.__name__, numerics, floats or numerics, summary, function.__module__, needs
        return _registered(PatternRule(*about, function, pattern, where))

    return decorate


def _element_kind(op: Op) -> str | None:
    is_uniform = op.attr("Ta") is op.attr("Tb") is op.attr("Tout")  # As BatchMatMulV3 may be.
    return getattr(op.attr("T") or (is_uniform and op.attr("Tout")), "kind", None)


algebra = functools.partial(rule, where=lambda op: _element_kind(op) in ("float", "int", "uint"))
"""As `rule`, for integer and real operands only."""


class RuleSet:
    """The pattern rules of some modules, tried in the order in which they are written."""

    def __init__(self, *modules: ModuleType) -> None:
        self.rules = [r for m in modules for r in vars(m).values() if isinstance(r, PatternRule)]
        self.admitting = functools.lru_cache(maxsize=4096)(self._admitting)

    @functools.cached_property
    def op_names(self) -> OpNames:
        """The ops at which some rule can fire."""
        roots = [rule.pattern.roots for rule in self.rules]
        return None if None in roots else frozenset().union(*filter(None, roots))

    def _admitting(
        self, name: str, commutative: bool, producers: tuple[str, ...] = ()
    ) -> list[PatternRule]:
        """The rules that could match such an op, whose leading operands come from these ops."""
        rules = self.admitting(name, commutative) if producers else self.rules
        return [rule for rule in rules if rule.pattern.admits(name, commutative, producers)]
