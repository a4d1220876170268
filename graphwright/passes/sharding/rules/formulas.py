"""Lets a formula that is written for arrays, as the optimizers' are, build nodes instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphwright.ir import Value
from graphwright.rewrite import Builder


def _op(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(first: Term, *others: Any) -> Term:
        return first.build(name, *((*others, first) if is_reflected else (first, *others)))

    return apply


class Term:
    """A value with Python's operators. It also serves as its own array namespace."""

    def __init__(self, b: Builder, value: Value) -> None:
        self._b, self.value = b, value

    def build(self, name: str, *operands: Term | float) -> Term:
        """Apply an op to terms, and to numbers of this one's type."""
        b, dtype = self._b, self.value.dtype
        values = (x.value if isinstance(x, Term) else b.const(x, dtype) for x in operands)
        return Term(b, b.build(name, *values))

    __add__ = __radd__ = _op("AddV2")
    __mul__ = __rmul__ = _op("Mul")
    __sub__, __rsub__ = _op("Sub"), _op("Sub", is_reflected=True)
    __truediv__, __pow__, __eq__ = _op("RealDiv"), _op("Pow"), _op("Equal")
    __neg__, __abs__ = _op("Neg"), _op("Abs")

    def __array_namespace__(self) -> Term:
        return self

    def __getattr__(self, function: str) -> Callable[..., Term]:
        name = {"clip": "ClipByValue", "where": "SelectV2"}.get(function, function.title())
        return lambda *operands: self.build(name, *operands)
