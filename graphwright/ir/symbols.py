"""Unknown sizes, and those that a broadcast or a Reshape derives from them.

A model takes its batch size from one input and its mask's from another, and either may be 1 or 0.
So such sizes are not equal. But a derived size is named by how it is derived, and so the second
layer of a transformer has the same sizes as all later ones.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple, TypeAlias

_MOST_TERMS = 48
"""A derivation that never comes to rest is given up, as types are hashed all the time."""


class Symbolic(NamedTuple):
    """A positive factor times a product of unknown sizes, each of which may be 0 or 1."""

    factor: int
    symbols: tuple[Symbol, ...]
    may_wrap: bool = False
    """The graph multiplies it out in int32 or int64, so it holds only modulo 2**32."""

    def __repr__(self) -> str:
        names = [f"s{symbol}" if type(symbol) is int else repr(symbol) for symbol in self.symbols]
        return "*".join(names if self.factor == 1 else [str(self.factor), *names])


class _Kind(enum.IntEnum):
    BROADCAST = enum.auto()
    """Of any number of sizes: the one that is not 1."""
    STRETCH = enum.auto()
    """Of a and b: a / b, where a is a broadcast of b. It is 1 unless b is 1."""
    REST = enum.auto()
    """Of a and b: what Reshape's -1 makes of a beside b. That is a, but 1 if both are 0."""


class Derived(NamedTuple):
    """A size that is a function of others."""

    kind: _Kind
    operands: tuple[Symbolic, ...]
    terms: int

    def __repr__(self) -> str:
        return f"{self.kind.name.lower()}({', '.join(map(repr, self.operands))})"


Symbol: TypeAlias = int | Derived
_numbers = itertools.count()


def fresh() -> Symbolic:
    """A size that is not known to equal any other."""
    return Symbolic(1, (next(_numbers),))


def in_order(symbols: Iterable[Symbol]) -> tuple[Symbol, ...]:
    """The order in which equal products compare equal. It differs from run to run."""
    return tuple(sorted(symbols, key=hash))


def _derived(kind: _Kind, *operands: Symbolic) -> Symbolic | None:
    symbols = (symbol for operand in operands for symbol in operand.symbols)
    terms = 1 + sum(symbol.terms if isinstance(symbol, Derived) else 1 for symbol in symbols)
    return Symbolic(1, (Derived(kind, operands, terms),)) if terms <= _MOST_TERMS else None


def _operands(size: Symbolic, kind: _Kind) -> tuple[Symbolic, ...]:
    """What a size of this kind is derived from; nothing for any other."""
    first, *others = size.symbols
    is_such = size.factor == 1 and not others and isinstance(first, Derived) and first.kind is kind
    return first.operands if is_such and isinstance(first, Derived) else ()


def _ones(size: Symbolic) -> Iterator[Symbol]:
    """The symbols that are 1 whenever this size is."""
    for symbol in size.symbols:
        yield symbol
        if isinstance(symbol, Derived) and symbol.kind is _Kind.BROADCAST:
            yield from itertools.chain(*map(_ones, symbol.operands))


def _is_one(size: Symbolic, ones: set[Symbol]) -> bool:
    def holds(symbol: Symbol) -> bool:
        if symbol in ones or not isinstance(symbol, Derived):
            return symbol in ones
        deciding = symbol.operands if symbol.kind is _Kind.BROADCAST else symbol.operands[:1]
        return all(_is_one(operand, ones) for operand in deciding)

    return size.factor == 1 and all(map(holds, size.symbols))


def _absorbs(a: Symbolic, b: Symbolic) -> bool:
    """Whether a broadcast of the two gives a, as a is 1 only if b is."""
    return a.factor > 1 or _is_one(b, set(_ones(a)))


def broadcast(a: Symbolic, b: Symbolic) -> Symbolic | None:
    """The size that two broadcast to."""
    if a.may_wrap or b.may_wrap:
        return None
    if _absorbs(a, b):
        return a
    if _absorbs(b, a):
        return b
    parts = {part for size in (a, b) for part in _operands(size, _Kind.BROADCAST) or (size,)}
    return _derived(_Kind.BROADCAST, *sorted(parts, key=hash))


def is_product(size: Symbolic) -> bool:
    """Whether the size has several factors, or is a broadcast of one that has."""
    is_plain = size.factor == 1 and len(size.symbols) == 1
    return not is_plain or any(map(is_product, _operands(size, _Kind.BROADCAST)))


def stretch(wider: Symbolic, size: Symbolic) -> Symbolic | None:
    """The factor by which a broadcast has multiplied a size, if `wider` is such a broadcast."""
    is_broadcast = size in _operands(wider, _Kind.BROADCAST)
    return _derived(_Kind.STRETCH, wider, size) if is_broadcast else None


def rest(size: Symbolic, stated: Symbolic) -> Symbolic | None:
    """What a size of Reshape's operand adds to the -1 of a target that states another."""
    is_resolved = _operands(size, _Kind.REST)[1:] == (stated,)
    return size if is_resolved else _derived(_Kind.REST, size, stated)


def if_positive(size: Symbolic, positive: Container[Symbolic]) -> Symbolic:
    """The plainest name of a size in the runs where none of these sizes is 0."""
    factor, symbols = size.factor, list[Symbol]()
    for symbol in size.symbols:
        own = Symbolic(1, (symbol,))
        operands = _operands(own, _Kind.REST)
        plain = operands[0] if any(operand in positive for operand in operands) else own
        factor, symbols = factor * plain.factor, [*symbols, *plain.symbols]
    return Symbolic(factor, in_order(symbols), size.may_wrap)


def if_several(size: Symbolic, count: Symbolic) -> Symbolic:
    """The plainest name of a size in the runs where `count` is at least 2."""
    factor, symbols = size.factor, list[Symbol]()
    for symbol in size.symbols:
        if (plain := _symbol_if_several(symbol, count)) is not None:
            factor, symbols = factor * plain.factor, [*symbols, *plain.symbols]
    return Symbolic(factor, in_order(symbols))


def _symbol_if_several(symbol: Symbol, count: Symbolic) -> Symbolic | None:
    """None stands for 1."""
    own = Symbolic(1, (symbol,))
    if not isinstance(symbol, Derived):
        return own
    kind, operands, _ = symbol
    if kind is _Kind.BROADCAST:
        plain = {if_several(operand, count) for operand in operands}
        return count if count in plain else plain.pop() if len(plain) == 1 else own
    if operands[1] != count:
        return own
    return if_several(operands[0], count) if kind is _Kind.REST else None
