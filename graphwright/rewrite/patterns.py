"""Patterns over the graph, written as Python expressions.

    Neg(x)                  a Neg node; its operand is captured as the `Value` x
    Mul(x, x)               the same value twice
    (Add | AddV2)(x, _)     either op; `_` captures nothing
    Mul(x, const(c))        a constant, captured as its `Tensor`
    Neg(once(Neg(x)))       the inner value has no other use
    Neg(inner := Neg(x))    captures the inner `Value` too
    AddN(*terms)            a list of operands; one more may follow it
    _(*operands)            any op

A commutative op is also tried with its operands swapped. An inner node matches only by its
first output, if it may be rewritten and is on the same device as the root.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphwright.ir import Node, Role, Value
from graphwright.ops.sources import constant

Captures: TypeAlias = dict[str, Any]
OpNames: TypeAlias = frozenset[str] | None
"""None stands for any op."""
_Matcher: TypeAlias = Callable[[Any, Node, Captures], bool]

_OPAQUE = Role.PINNED | Role.FED


@dataclass(frozen=True)
class Pattern:
    roots: OpNames
    operands: tuple[OpNames, ...]
    """Which ops each leading operand must come from: enough to reject most nodes by a lookup."""
    _match: _Matcher

    @classmethod
    def parse(cls, text: str) -> Pattern:
        call = ast.parse(text, mode="eval").body
        assert isinstance(call, ast.Call), text
        leading = call.args[: _star(call.args)]
        return cls(_op_names(call.func), tuple(map(_producers, leading)), _operands(call.args))

    def admits(self, producers: Sequence[str]) -> bool:
        pairs = zip(self.operands, producers, strict=False)
        return all(allowed is None or name in allowed for allowed, name in pairs)

    def match(self, root: Node, operands: Sequence[Value]) -> Captures | None:
        captures: Captures = {}
        return captures if self._match(operands, root, captures) else None


def _op_names(func: ast.expr) -> OpNames:
    names = frozenset(part.id for part in ast.walk(func) if isinstance(part, ast.Name))
    return None if "_" in names else names


def _producers(expression: ast.expr) -> OpNames:
    match expression:
        case ast.NamedExpr(value=inner) | ast.Call(func=ast.Name(id="once"), args=[inner]):
            return _producers(inner)
        case ast.Call(func=ast.Name(id="const")):
            return frozenset(("Const",))
        case ast.Call(func=func):
            return _op_names(func)
    return None


def _star(arguments: list[ast.expr]) -> int | None:
    return next((i for i, a in enumerate(arguments) if isinstance(a, ast.Starred)), None)


def _operands(arguments: list[ast.expr]) -> _Matcher:
    star, matchers = _star(arguments), list(map(_compile, arguments))

    def match(operands: Sequence[Any], root: Node, captures: Captures) -> bool:
        if star is not None:
            stop = len(operands) - (len(matchers) - star - 1)
            if stop < star:
                return False
            operands = [*operands[:star], operands[star:stop], *operands[stop:]]
        if len(operands) != len(matchers):
            return False
        for matcher, operand in zip(matchers, operands):  # noqa: B905, SIM110 (hot)
            if not matcher(operand, root, captures):
                return False
        return True

    return match


def _compile(expression: ast.expr) -> _Matcher:
    match expression:
        case ast.Name(id="_") | ast.Starred(value=ast.Name(id="_")):
            return lambda value, root, captures: True
        case ast.Name(id=name) | ast.Starred(value=ast.Name(id=name)):
            return lambda value, root, captures: captures.setdefault(name, value) is value
        case ast.NamedExpr(target=target, value=inner):
            bind, rest = _compile(target), _compile(inner)
            return lambda *state: rest(*state) and bind(*state)
        case ast.Call(func=ast.Name(id="once"), args=[inner]):
            rest = _compile(inner)
            return lambda value, root, captures: value.has_one_use and rest(value, root, captures)
        case ast.Call(func=ast.Name(id="const"), args=[ast.Name(id="_")]):
            return lambda value, root, captures: constant(value) is not None
        case ast.Call(func=ast.Name(id="const"), args=[ast.Name(id=name)]):
            return lambda value, _, captures: captures.setdefault(name, constant(value)) is not None
        case ast.Call(func=func, args=arguments):
            return _inner_node(_op_names(func), _operands(arguments))
    raise SyntaxError(f"not a pattern: {ast.unparse(expression)}")


def is_open(node: Node, root: Node) -> bool:
    """Whether a rewrite of `root` may look through this node."""
    return not (node.role & _OPAQUE or node.op.effect) and node.device in ("", root.device)


def _inner_node(names: OpNames, operands: _Matcher) -> _Matcher:
    def match(value: Value, root: Node, captures: Captures) -> bool:
        node = value.node
        if value.index or (names and node.op.name not in names) or not is_open(node, root):
            return False
        for order in (node.inputs, node.inputs[::-1]) if node.op.commutative else (node.inputs,):
            attempt = dict(captures)
            if operands(order, root, attempt):
                captures.update(attempt)
                return True
        return False

    return match
