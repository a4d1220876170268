"""Recognizes GELU, in whatever order a framework multiplies its parts."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphwright.ir import Node, Value
from graphwright.rewrite import constant, may_look_through

_ADDITIONS = ("Add", "AddV2")


class Gelu(NamedTuple):
    """factor * x * (1 + f(slope * (x + cubic * x**3))), where f is tanh, or erf if cubic is 0."""

    x: Value
    factor: float
    slope: float
    cubic: float
    readers: int
    """How many operands within it are x."""
    keeps_tail: bool
    """Whether it is written with Erfc, which has all its digits for a negative x too."""

    @property
    def is_standard(self) -> bool:
        usual = (0.5, math.sqrt(2 / math.pi), 0.044715) if self.cubic else (0.5, math.sqrt(0.5), 0)
        own = self.factor, self.slope, self.cubic
        return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(own, usual, strict=True))


def _number(value: Value) -> float | None:
    tensor = constant(value)
    is_number = tensor is not None and not tensor.shape and tensor.dtype.is_float
    return float(tensor.array) if tensor is not None and is_number else None


def _inner(value: Value, root: Node, *names: str) -> list[Value] | None:
    """The operands of a node of one of these ops that only this pattern reads."""
    node = value.node
    return (
        node.inputs
        if node.op.name in names and value.has_one_use and may_look_through(node, root)
        else None
    )


def _factors(operands: list[Value], root: Node) -> tuple[float, list[Value]]:
    number, others, pending = 1.0, list[Value](), list(operands)
    for value in pending:
        inner = (
            _inner(value, root, "Mul", "Neg", "Square", "RealDiv") if len(pending) < 16 else None
        )
        name = value.node.op.name
        if (known := _number(value)) is not None:
            number *= known
        elif inner and name != "RealDiv":
            number, pending[len(pending) :] = (
                -number if name == "Neg" else number,
                inner * (2 if name == "Square" else 1),
            )
        elif inner and (divisor := _number(inner[1])):
            number, pending[len(pending) :] = number / divisor, inner[:1]
        else:
            others.append(value)
    return number, others


def _uses(operands: list[Value], x: Value, root: Node, depth: int = 0) -> int:
    below = (v.node.inputs for v in operands if v is not x and v.has_one_use and depth < 12)
    return operands.count(x) + sum(_uses(each, x, root, depth + 1) for each in below)


def match(root: Node) -> Gelu | None:
    if not any(
        v.node.op.name in ("Mul", "Erfc", *_ADDITIONS) and v.has_one_use for v in root.inputs
    ):
        return None
    factor, parts = _factors(root.inputs, root)
    for x, gate in (parts, parts[::-1]) if len(parts) == 2 else ():
        found = _gate(gate, x, root)
        if found and all(1e-3 < abs(number) < 1e3 for number in (factor, found[0], found[1] or 1)):
            return Gelu(x, factor, *found, _uses(root.inputs, x, root), gate.node.op.name == "Erfc")
    return None


def _gate(gate: Value, x: Value, root: Node) -> tuple[float, float] | None:
    """The slope and the cubic term."""
    if argument := _inner(gate, root, "Erfc"):
        slope, parts = _factors(argument, root)
        return (-slope, 0) if parts == [x] else None
    terms = [term for term in _inner(gate, root, *_ADDITIONS) or () if _number(term) != 1]
    if len(terms) != 1 or not (argument := _inner(terms[0], root, "Erf", "Tanh")):
        return None
    slope, parts = _factors(argument, root)
    if terms[0].node.op.name == "Erf":
        return (slope, 0) if parts == [x] else None
    terms = (
        [term for term in _inner(parts[0], root, *_ADDITIONS) or () if term is not x]
        if len(parts) == 1
        else []
    )
    cubic, parts = _factors(terms, root)
    power = _inner(parts[0], root, "Pow") if len(parts) == 1 else None
    is_cube = parts == [x] * 3 or (power and power[0] is x and _number(power[1]) == 3)
    return (slope, cubic) if len(terms) == 1 and is_cube and cubic > 0 and slope > 0 else None
