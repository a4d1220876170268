"""Attribute values as plain, hashable Python.

A string is a `str` (bytes that are not UTF-8 survive as surrogates), a list is a `tuple`, and
numbers, booleans, `DType` and `Tensor` stand for themselves.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Attrs: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ShapeAttr:
    """A shape as an attribute states it. None is an unknown size, or an unknown rank."""

    dims: tuple[int | None, ...] | None


@dataclass(frozen=True, slots=True)
class FunctionRef:
    """A function's name, with the attributes that the reference binds."""

    name: str
    attrs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class AttrParameter:
    """In a polymorphic function, stands for the attribute of this name that the caller binds."""

    name: str


@dataclass(frozen=True, slots=True)
class RawAttr:
    """An AttrValue with parts that graphwright does not know, kept as it was encoded."""

    encoded: bytes
