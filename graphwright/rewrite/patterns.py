"""Patterns over the graph, written as Python expressions.

    Neg(x)                      a Neg node; its operand is captured as the `Value` x
    Mul(x, x)                   the same value twice
    Add(x, _)                   Add or AddV2, as a name stands for all versions; `_` is any value
    (Sum | Mean)(x, _)          either op
    _(*operands)                any op, and a list of operands; single ones may surround it
    Neg(x) | Sub(0, x)          either pattern; a number is a scalar constant
    Mul(x, const(c))            a constant, captured as its `Tensor`
    Neg(inner := Neg(x))        captures the inner `Value` too
    Neg(once(Neg(x)))           the inner value has no other use
    Sum(x, _, keep_dims=True)   an attribute has this value, or one of `"A" | "B"`
    Sum(x, _, keep_dims=keeps)  an attribute is captured, or equals an earlier capture
    maybe(Relu(BiasAdd(x, y)))  the Relu is optional: without it, its first operand must match
    product(c, x, Erf(_))       the number c times these factors, however the graph groups them

A commutative op is also tried with its operands swapped. An inner node matches only by its first
output, if it may be rewritten and is on the same device as the root. What the pattern names but
a match does not have is captured as None.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from graphwright.ir import Node, Role, Value
from graphwright.ops.sources import constant

Captures: TypeAlias = dict[str, Any]
OpNames: TypeAlias = frozenset[str] | None
"""None stands for any op."""
_Matcher: TypeAlias = Callable[[Any, Node, Captures], list[Captures]]
"""From a value, the root and the captures so far to the captures of each way to match."""

_MOST_FACTORS = 16
_PRODUCTS = frozenset(("Mul", "RealDiv", "Square", "Neg"))


def may_look_through(node: Node, root: Node) -> bool:
    """Whether a rewrite of `root` may read this node's operands in place of its result."""
    return not (node.role & Role.OPAQUE or node.op.effect) and node.device in ("", root.device)


class _Head(NamedTuple):
    """The op of a pattern's root, and those that its leading operands must come from."""

    ops: OpNames
    producers: tuple[OpNames, ...] = ()

    def admits(self, producers: Sequence[str]) -> bool:
        pairs = zip(self.producers, producers, strict=False)
        return all(allowed is None or name in allowed for allowed, name in pairs)


@dataclass(frozen=True)
class Pattern:
    """A parsed pattern. `roots` and `admits` reject most nodes by a lookup, before any matching."""

    roots: OpNames
    _heads: list[_Head]
    _match: _Matcher
    _absent: Captures

    @classmethod
    def parse(cls, text: str) -> Pattern:
        """Raises SyntaxError for text that is not a pattern."""
        tree = ast.parse(f"({text})", mode="eval").body
        heads = _heads(tree)
        return cls(_union(heads), heads, _compile(tree), dict.fromkeys(_captured_names(tree)))

    @property
    def names_producers(self) -> bool:
        """Whether it says more of a node than what its own op is."""
        return any(any(head.producers) for head in self._heads)

    def admits(self, name: str, commutative: bool, producers: Sequence[str]) -> bool:
        """Whether it could match such an op, whose leading operands come from these ops."""
        return any(
            head.admits(producers) or (commutative and head.admits(producers[::-1]))
            for head in self._heads
            if head.ops is None or name in head.ops
        )

    def matches(self, root: Node) -> list[Captures]:
        """The captures of each way in which the pattern fits at this node."""
        found: list[Captures] = []
        for captures in self._match(root.outputs[0], root, self._absent):
            if captures not in found:
                found.append(captures)
        return found


def _alternatives(tree: ast.expr) -> list[ast.expr]:
    is_choice = isinstance(tree, ast.BinOp)
    return [*_alternatives(tree.left), tree.right] if is_choice else [tree]  # type: ignore[attr-defined]


def _op_names(func: ast.expr) -> OpNames:
    names = [ast.unparse(each) for each in _alternatives(func)]
    return None if "_" in names else frozenset().union(*map(versions, names))


def _union(heads: list[_Head]) -> OpNames:
    each = [head.ops for head in heads]
    return None if None in each else frozenset().union(*filter(None, each))


def _heads(tree: ast.expr) -> list[_Head]:
    match tree:
        case ast.NamedExpr(value=inner) | ast.Call(func=ast.Name(id="once"), args=[inner]):
            return _heads(inner)
        case ast.BinOp(left=left, right=right):
            return _heads(left) + _heads(right)
        case ast.Call(func=ast.Name(id="maybe"), args=[inner]):
            return _heads(inner) + _heads(_first_operand(inner))
        case ast.Constant() | ast.Call(func=ast.Name(id="const")):
            return [_Head(frozenset(("Const",)))]
        case ast.Call(func=ast.Name(id="product"), args=[_, *factors]):
            return [_Head(_PRODUCTS), *(_heads(factors[0]) if len(factors) == 1 else ())]
        case ast.Call(func=func, args=operands):
            leading = itertools.takewhile(lambda x: not isinstance(x, ast.Starred), operands)
            return [_Head(_op_names(func), tuple(_union(_heads(x)) for x in leading))]
    return [_Head(None)]


def _first_operand(tree: ast.expr) -> ast.expr:
    match tree:
        case ast.NamedExpr(value=inner) | ast.Call(func=ast.Name(id="once"), args=[inner]):
            return _first_operand(inner)
        case ast.Call(args=[first, *_]):
            return first
    raise SyntaxError(f"only a node with an operand can be optional: {ast.unparse(tree)}")


def _captured_names(tree: ast.expr) -> list[str]:
    calls = (each.func for each in ast.walk(tree) if isinstance(each, ast.Call))
    ops = {name for func in calls for name in ast.walk(func)}
    names = (each for each in ast.walk(tree) if isinstance(each, ast.Name) and each not in ops)
    return [name.id for name in names if name.id != "_"]


def _compile(tree: ast.expr) -> _Matcher:
    match tree:
        case ast.Name(id="_") | ast.Starred(value=ast.Name(id="_")):
            return lambda value, root, captures: [captures]
        case ast.Name(id=name) | ast.Starred(value=ast.Name(id=name)):
            return _capture(name)
        case ast.Constant(value=number):
            return lambda value, root, captures: [captures] if _number(value) == number else []
        case ast.NamedExpr(target=target, value=inner):
            bind, rest = _compile(target), _compile(inner)
            return lambda value, root, captures: [
                whole for part in rest(value, root, captures) for whole in bind(value, root, part)
            ]
        case ast.BinOp(left=left, right=right):
            return _either(_compile(left), _compile(right))
        case ast.Call(func=ast.Name(id="maybe"), args=[inner]):
            return _either(_compile(inner), _compile(_first_operand(inner)))
        case ast.Call(func=ast.Name(id="once"), args=[inner]):
            rest = _compile(inner)
            return lambda value, root, captures: (
                rest(value, root, captures) if value.has_one_use or value.node is root else []
            )
        case ast.Call(func=ast.Name(id="const"), args=[name]):
            bind = _compile(name)
            return lambda value, root, captures: (
                [] if (tensor := constant(value)) is None else bind(tensor, root, captures)
            )
        case ast.Call(func=ast.Name(id="product"), args=[coefficient, *factors]):
            return _product(_compile(coefficient), _sequence(factors), len(factors))
        case ast.Call(func=func, args=operands, keywords=keywords):
            attrs = {str(each.arg): _attribute(each.value) for each in keywords}
            return _node(_op_names(func), _sequence(operands), attrs)
    raise SyntaxError(f"not a pattern: {ast.unparse(tree)}")


def _capture(name: str) -> _Matcher:
    def match(value: Any, root: Node, captures: Captures) -> list[Captures]:
        if (known := captures[name]) is None:
            return [{**captures, name: value}]
        return [captures] if known == value else []

    return match


def _either(first: _Matcher, second: _Matcher) -> _Matcher:
    return lambda *state: first(*state) + second(*state)


def _attribute(tree: ast.expr) -> _Matcher:
    if isinstance(tree, ast.Name):
        return _capture(tree.id)
    allowed = list(map(ast.literal_eval, _alternatives(tree)))
    return lambda value, root, captures: [captures] if value in allowed else []


def _sequence(trees: list[ast.expr]) -> _Matcher:
    matchers = list(map(_compile, trees))
    star = next((i for i, tree in enumerate(trees) if isinstance(tree, ast.Starred)), None)

    def match(values: Sequence[Any], root: Node, captures: Captures) -> list[Captures]:
        if star is not None:
            stop = len(values) - (len(matchers) - star - 1)
            if stop < star:
                return []
            values = [*values[:star], values[star:stop], *values[stop:]]
        if len(values) != len(matchers):
            return []
        found = [captures]
        for matcher, value in zip(matchers, values):  # noqa: B905 (hot)
            if len(found) == 1:
                found = matcher(value, root, found[0])
            else:
                found = [more for each in found for more in matcher(value, root, each)]
        return found

    return match


def _node(names: OpNames, operands: _Matcher, attrs: dict[str, _Matcher]) -> _Matcher:
    def match(value: Value, root: Node, captures: Captures) -> list[Captures]:
        node = value.node
        op = node.op
        if value.index or (names and op.name not in names) or not may_look_through(node, root):
            return []
        for key, test in attrs.items():
            if not (passed := test(op.attr(key), root, captures)):
                return []
            (captures,) = passed
        found = operands(node.inputs, root, captures)
        return found + operands(node.inputs[::-1], root, captures) if op.commutative else found

    return match


def _number(value: Value) -> float | None:
    tensor = constant(value)
    is_number = tensor is not None and not tensor.shape and tensor.dtype.is_float
    return float(tensor.array) if tensor is not None and is_number else None


def _product(coefficient: _Matcher, factors: _Matcher, count: int) -> _Matcher:
    def match(value: Value, root: Node, captures: Captures) -> list[Captures]:
        number, others = _factorized(value, root)
        orders = dict.fromkeys(itertools.permutations(others)) if len(others) == count else ()
        found = [each for order in orders for each in factors(order, root, captures)]
        return [whole for part in found for whole in coefficient(number, root, part)]

    return match


def _factorized(product: Value, root: Node) -> tuple[float, list[Value]]:
    """The product of the scalar constants in a tree of multiplications, and its other leaves."""
    coefficient, leaves, pending = 1.0, list[Value](), [product]
    for value in pending:
        node, name = value.node, value.node.op.name
        is_inner = name in _PRODUCTS and (node is root or value.has_one_use)
        if (number := _number(value)) is not None:
            coefficient *= number
        elif not (is_inner and len(pending) <= _MOST_FACTORS and may_look_through(node, root)):
            leaves.append(value)
        elif name != "RealDiv":
            coefficient *= -1 if name == "Neg" else 1
            pending += node.inputs * (2 if name == "Square" else 1)
        elif divisor := _number(node.inputs[1]):
            coefficient /= divisor
            pending.append(node.inputs[0])
        else:
            leaves.append(value)
    return coefficient, leaves


def versions(name: str) -> frozenset[str]:
    return frozenset((name,))
