"""Regrouping sums. That is exact for integers; a user's float additions keep their order."""

from __future__ import annotations

from graphwright.ir import Node, Value, dtypes, shapes
from graphwright.ops import versions
from graphwright.ops.binary import Add, AddN
from graphwright.passes.constant_folding.trees import leaves
from graphwright.rewrite import EXACT, ROUNDING, UNSAFE, Builder, Replacement, algebra, constant

_SUMMABLE = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64)


def may_reorder_sum(b: Builder) -> bool:
    """Whether the root's terms may be regrouped. Exact ones may cancel in the order they have."""
    return not b.type.dtype.is_float or b.context.origins.is_activation(b.root.outputs[0])


@algebra("AddN(*_)", EXACT, floats=ROUNDING)
def flatten_sums(b: Builder) -> Replacement:
    """Nested AddNs become one.

    AddN promises no order. But a float constant may be an epsilon, placed with care.
    """

    def terms_of(node: Node) -> list[Value] | None:
        if node.op.name != "AddN" or (b.type.dtype.is_float and any(map(constant, node.inputs))):
            return None
        return node.inputs

    terms = leaves(b.root, terms_of)
    return b.AddN(terms) if terms and may_reorder_sum(b) else None


@algebra("AddN(x, *others)", EXACT, floats=ROUNDING)
def repeated_addend(b: Builder, x: Value, others: list[Value]) -> Replacement:
    """AddN(x, x, x)  ->  3 * x"""
    if len(others) < 2 or any(other is not x for other in others) or x.dtype not in _SUMMABLE:
        return None
    return b.Mul(x, b.const(len(others) + 1))


@algebra("(Add | AddN)(*_)", EXACT, floats=UNSAFE)
def additions_to_sum(b: Builder) -> Replacement:
    """A tree of additions becomes one AddN."""

    def terms_of(node: Node) -> list[Value] | None:
        """AddN does not broadcast."""
        are_full = (shapes.same(term.type.shape, b.type.shape) for term in node.inputs)
        return node.inputs if isinstance(node.op, Add | AddN) and all(are_full) else None

    # Inference follows sizes through Add, but not through AddN.
    if b.type.dtype not in _SUMMABLE or b.type.items is not None:
        return None
    terms = leaves(b.root, terms_of)
    return None if terms is None else b.AddN(terms)


@algebra("Add(left := once(Mul(_, _)), right := once(Mul(_, _)))", EXACT, floats=UNSAFE)
def common_factor(b: Builder, left: Value, right: Value) -> Replacement:
    """a * x + a * y  ->  a * (x + y)"""
    for factor, x in (left.node.inputs, left.node.inputs[::-1]):
        for other, y in (right.node.inputs, right.node.inputs[::-1]):
            if factor is other:
                return b.Mul(factor, b.apply(b.root.op, x, y))
    return None


@algebra("(Add | Mul)(inner := once((Add | Mul)(_, _)), late)", EXACT, floats=UNSAFE)
def scalars_first(b: Builder, inner: Value, late: Value) -> Replacement:
    """(x * s) * t  ->  x * (s * t), so that x is gone over once."""
    op = b.root.op
    if inner.node.op.name not in versions(op.name) or late.type.shape != ():
        return None
    for x, early in (inner.node.inputs, inner.node.inputs[::-1]):
        if early.type.shape == () and x.type.shape:
            return b.apply(op, x, b.apply(op, early, late))
    return None
