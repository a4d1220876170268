"""Keeps every `Value.type` true while the graph changes.

A type only ever becomes more precise. Each size that no rule can name gets a symbol of its own,
so two values with the same symbol have the same size in every run.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphwright.ir import (
    FunctionRef,
    Graph,
    Module,
    Node,
    Role,
    Symbolic,
    TensorType,
    Value,
    symbols,
)
from graphwright.ir.op import SOURCE, Inferred, Op
from graphwright.ir.shapes import UNKNOWN_TYPE
from graphwright.ops.control_flow import Functional
from graphwright.ops.sources import Const
from graphwright.support import limits

Declared = Mapping[Node, Sequence[TensorType]]
"""The types of sources and feeds that are to be believed."""

INFERENCE_ERRORS = ValueError, IndexError, ArithmeticError
"""What `Op.infer` raises for operands that the op does not take."""

_BODY_VISITS_PER_NODE = 30
_TYPE = operator.attrgetter("type")


class Inference:
    """Shape and value inference for one module, memoized on each op and its operand types."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.declared: dict[Node, Sequence[TensorType]] = {}
        self._outputs: dict[tuple[Any, ...], tuple[Sequence[TensorType], bool]] = {}
        self._results: dict[tuple[Any, ...], list[TensorType] | None] = {}
        self._positive: set[Symbolic] = set()
        self._depth = 0
        size = sum(len(graph.nodes) for graph in module.graphs())
        self._budget = _BODY_VISITS_PER_NODE * size

    def suppose_positive(self, sizes: Iterable[Symbolic]) -> None:
        """From now on, infer what holds if none of these sizes is 0."""
        self._positive.update(sizes)
        self._outputs.clear()

    def _plain(self, known: TensorType) -> TensorType:
        if not known.shape:
            return known
        plain = functools.partial(symbols.if_positive, positive=self._positive)
        return known._replace(
            shape=tuple(plain(d) if type(d) is Symbolic else d for d in known.shape)
        )

    def run(self, graph: Graph) -> None:
        """Infer everything afresh."""
        order = graph.ordered()
        for node in order:
            for value in node.outputs:
                value.type = UNKNOWN_TYPE
        for node in order:
            self.refresh(node)

    def refresh(self, node: Node) -> list[Node]:
        """Infer one node's outputs. Returns the readers that this made stale."""
        node.stale = False
        op = node.op
        if node.role & Role.FED or op.effect is SOURCE or op.signature is None:
            types, has_gaps = self.declared.get(node) or _unknown_outputs(node), True
        elif type(op) is Const and not op.value.dtype.is_ref:
            types, has_gaps = (op.value.type,), False
        else:
            key = (op, *map(_TYPE, node.inputs))
            types, has_gaps = self._outputs.get(key) or self._apply_rule(key)
        affected: list[Node] = []
        for value, new in zip(node.outputs, types):  # noqa: B905 (hot)
            old = value.type
            if old is UNKNOWN_TYPE:
                value.type = _refined(old, new) if has_gaps else new
            elif old != new and (new := _refined(old, new)) != old:
                value.type = new
                for user in value.users:
                    user.stale = True
                affected += value.users
        return affected

    def output_types(self, op: Op, inputs: Sequence[TensorType]) -> Sequence[TensorType]:
        """The types that this op gives for operands of these types."""
        key = (op, *inputs)
        return (self._outputs.get(key) or self._apply_rule(key))[0]

    def _apply_rule(self, key: tuple[Any, ...]) -> tuple[Sequence[TensorType], bool]:
        op, *inputs = key
        inferred: Inferred
        try:
            is_functional = isinstance(op, Functional)
            inferred = op.infer_through(self, inputs) if is_functional else op.infer(*inputs)
        except INFERENCE_ERRORS:
            inferred = None  # TensorFlow would fail here, should the node ever run.
        listed = [inferred] if isinstance(inferred, TensorType) else inferred or []
        if len(listed) != len(op.output_dtypes):
            listed = [UNKNOWN_TYPE] * len(op.output_dtypes)
        types = [
            found if found.dtype is dtype else TensorType(dtype.base, found.shape)
            for found, dtype in zip(listed, op.output_dtypes, strict=True)
        ]
        if self._positive:
            types = list(map(self._plain, types))
        has_gaps = any(found.shape and None in found.shape for found in types)
        known = self._outputs[key] = types, has_gaps
        return known

    def suppose(self, graph: Graph, declared: Declared) -> dict[Value, TensorType]:
        """The types that values would have with other sources, leaving the graph as it is."""
        types: dict[Value, TensorType] = {}
        for node in graph.ordered():
            op = node.op
            if op.effect is SOURCE or node.role & Role.FED or op.signature is None:
                outputs = declared.get(node) or _unknown_outputs(node)
            else:
                outputs = self.output_types(op, [types.get(v, UNKNOWN_TYPE) for v in node.inputs])
            types.update(zip(node.outputs, outputs, strict=False))
        return types

    def result_types(
        self, function: FunctionRef, arguments: Sequence[TensorType]
    ) -> list[TensorType] | None:
        """The types that a function returns for these arguments, if they can be inferred."""
        key = (function.name, *arguments)
        if key in self._results:
            return self._results[key]
        self._results[key] = None  # What a recursive call sees.
        callee = self.module.functions.get(function.name)
        if callee is None or callee.body is None or len(callee.arguments) != len(arguments):
            return None
        self._budget -= len(callee.body.nodes)
        if self._budget < 0 or self._depth >= limits.MAX_CALL_DEPTH:
            return None
        self._depth += 1
        declared = {node: [given] for node, given in zip(callee.arguments, arguments, strict=True)}
        types = self.suppose(callee.body, declared)
        self._depth -= 1
        results = self._results[key] = [types[node.inputs[0]] for node in callee.results]
        return results


def _unknown_outputs(node: Node) -> list[TensorType]:
    if node.op.signature is not None:
        return [TensorType(dtype.base) for dtype in node.op.output_dtypes]
    return [_expected_by_readers(value) for value in node.outputs]


def _expected_by_readers(value: Value) -> TensorType:
    for user in value.users:
        if expected := user.op.input_dtypes:
            return TensorType(expected[user.inputs.index(value)].base)
    return UNKNOWN_TYPE


def assume(value: Value, known: TensorType) -> None:
    """Add what is known from elsewhere to a value's type."""
    value.type = _refined(value.type, known)


def _refined(old: TensorType, new: TensorType) -> TensorType:
    """Both types are true of the value; keep the best of each."""
    if new.shape is None:
        return new if old.shape is None else old
    before = old.shape if old.rank == len(new.shape) else None
    shape = tuple(
        (symbols.fresh() if known is None else known)
        if dim is None or isinstance(known, int)
        else dim
        for known, dim in zip(before or (None,) * len(new.shape), new.shape, strict=True)
    )
    items = old.items if new.items is None or old.ints is not None else new.items
    return TensorType(new.dtype, shape, items, new.held or old.held)
