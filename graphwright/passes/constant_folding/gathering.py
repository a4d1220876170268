"""Brings constants together, so that they fold."""

from __future__ import annotations

import itertools

from graphwright.ir import Node, Tensor, Value, dtypes
from graphwright.passes.constant_folding.trees import leaves
from graphwright.rewrite import EXACT, UNSAFE, Builder, Replacement, algebra, constant, rule

_SMALL = 1024
"""Constants up to this many elements can be combined or copied without a thought for size."""


def _is_small(value: Value) -> bool:
    tensor = constant(value)
    return tensor is not None and tensor.size <= _SMALL


def _regroup(b: Builder, x: Value, c: Tensor, d: Tensor) -> Replacement:
    """(x . c) . d  ->  x . (c . d). Three constants that did not fold would go round for ever."""
    grows = c.size > 1 and d.size > 1 and c.shape != d.shape
    if grows or max(c.size, d.size) > _SMALL or constant(x):
        return None
    return b.apply(b.root.op, x, b.apply(b.root.op, b.const(c), b.const(d)))


@algebra("Add(once(Add(x, const(c))), const(d))", EXACT, floats=UNSAFE)
def gather_addends(b: Builder, x: Value, c: Tensor, d: Tensor) -> Replacement:
    """(x + c) + d  ->  x + (c + d), for constants."""
    return _regroup(b, x, c, d)


@algebra("Mul(once(Mul(x, const(c))), const(d))", EXACT, floats=UNSAFE)
def gather_factors(b: Builder, x: Value, c: Tensor, d: Tensor) -> Replacement:
    """(x * c) * d  ->  x * (c * d), for constants."""
    return _regroup(b, x, c, d)


@algebra("BiasAdd(inner := once(BiasAdd(x, const(c))), const(d))", EXACT, floats=UNSAFE)
def gather_biases(b: Builder, inner: Value, x: Value, c: Tensor, d: Tensor) -> Replacement:
    """Two constant BiasAdds become one."""
    if inner.node.op.attr("data_format") != b.attr("data_format") or c.shape != d.shape:
        return None
    return b.apply(b.root.op, x, b.AddV2(b.const(c), b.const(d))) if c.size <= _SMALL else None


@algebra("AddN(*terms)", EXACT, floats=UNSAFE)
def gather_summands(b: Builder, terms: list[Value]) -> Replacement:
    """The constant terms of an AddN are summed apart."""
    known = list(filter(_is_small, terms))
    if not 1 < len(known) < len(terms):
        return None
    return b.AddN([*itertools.filterfalse(_is_small, terms), b.AddN(known)])


@rule("ConcatV2(*_, axis := const(_))", EXACT)
def flatten_concat(b: Builder, axis: Value) -> Replacement:
    """Nested concats along one axis become one."""

    def parts_of(node: Node) -> list[Value] | None:
        if node.op.name != "ConcatV2":
            return None
        ours, theirs = axis.type.ints, node.inputs[-1].type.ints
        is_same_axis = ours and theirs and abs(ours[0] - theirs[0]) in (0, b.type.rank)
        return node.inputs[:-1] if is_same_axis else None

    parts = leaves(b.root, parts_of)
    return None if parts is None else b.ConcatV2(parts, axis)


@rule("ConcatV2(*parts, const(_))", EXACT)
def join_adjacent_constants(b: Builder, parts: list[Value]) -> Replacement:
    """Neighbouring constants in a concat are joined apart."""
    if b.type.dtype is dtypes.STRING:  # Strings are never folded.
        return None
    runs = [(small, list(run)) for small, run in itertools.groupby(parts, _is_small)]
    if len(runs) == 1 or not any(small and len(run) > 1 for small, run in runs):
        return None
    joined: list[Value] = []
    for small, run in runs:
        joined += [b.ConcatV2(run, b.root.inputs[-1])] if small and len(run) > 1 else run
    return b.ConcatV2(joined, b.root.inputs[-1])
