"""A data-flow analysis of which results depend on the inputs, and on which float types."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from graphwright.analysis.call_sites import Summaries
from graphwright.analysis.calls import CallGraph
from graphwright.analysis.subgraph import Subgraph
from graphwright.ir import DType, Effect, Function, Node, Value, dtypes
from graphwright.ops.control_flow import Call, Conditional, Switch, While
from graphwright.ops.sources import Const, Identity, constant

_REAL_PARTS = {dtypes.COMPLEX64: dtypes.FLOAT32, dtypes.COMPLEX128: dtypes.FLOAT64}
_CONTAINERS = dtypes.RESOURCE, dtypes.VARIANT, dtypes.UNKNOWN


@dataclass(frozen=True, slots=True)
class Lineage:
    """What a value depends on. The union of two is that of a value computed from both."""

    inputs: bool = False
    """Whether the elements of a feed reach it."""
    selected: bool = False
    """Whether they may decide its shape, or a size that it is computed from."""
    unordered_sum: bool = False
    """Whether an AddN does, which TensorFlow starts from whichever operand it may overwrite."""
    computed: frozenset[DType] = frozenset()
    """The float types whose rounding reaches it."""
    stored: frozenset[DType] = frozenset()
    """The types of the constants, feeds and variables whose digits reach it."""
    discretized: frozenset[DType] = frozenset()
    """The types that reach it only through an integer or a flag, which rounding may flip."""

    def __or__(self, other: Lineage) -> Lineage:
        if other is self or other is CONSTANT:
            return self
        return Lineage(
            self.inputs or other.inputs,
            self.selected or other.selected,
            self.unordered_sum or other.unordered_sum,
            self.computed | other.computed,
            self.stored | other.stored,
            self.discretized | other.discretized,
        )


CONSTANT = Lineage()
_Transfer = tuple[list[Lineage], list[Lineage]]
"""The lineage of each result of a node, and of what it may write to each operand."""


def real_type(dtype: DType) -> DType:
    """Return the type of a complex number's parts, or any other type itself."""
    return _REAL_PARTS.get(dtype, dtype)


def trace(calls: CallGraph, run: Subgraph, inputs: Collection[Value]) -> dict[Value, Lineage]:
    """Find the lineage of the main graph's values in one run. `inputs` are the feeds that vary.

    A variable's handle has the lineage of all that the run writes to the variable.
    """
    fed = {x: Lineage(x in inputs, stored=frozenset([real_type(x.dtype)])) for x in run.feeds}
    return _Tracer(calls).propagate(run.ordered(), fed, fed)


def _union(lineages: Iterable[Lineage]) -> Lineage:
    return functools.reduce(operator.or_, lineages, CONSTANT)


def _joined(*rows: Sequence[Lineage]) -> list[Lineage]:
    return [_union(column) for column in zip(*rows, strict=False)]


class _Tracer:
    """A forward data-flow analysis. Each function is traced once for each set of arguments."""

    def __init__(self, calls: CallGraph) -> None:
        self._calls, self._summaries = calls, Summaries(calls.module, self._summarize)

    def propagate(
        self, nodes: Sequence[Node], given: dict[Value, Lineage], fed: Collection[Value] = ()
    ) -> dict[Value, Lineage]:
        """Iterate to a fixed point, as loops and writes to variables carry facts backwards."""
        known = defaultdict(lambda: CONSTANT, given)
        self._sweep(nodes, known, fed)
        first, before = dict(known), given
        while known != before:
            before = dict(known)
            self._sweep(nodes, known, fed)
        if not any(node.op.gives_back_edge for node in nodes):
            # Without a loop, a read does not respond to inputs that are written after it.
            for value, lineage in first.items():
                if known[value].inputs and not lineage.inputs and not value.is_handle:
                    known[value] = replace(known[value], inputs=False)
        return known

    def _sweep(
        self, nodes: Sequence[Node], known: dict[Value, Lineage], fed: Collection[Value]
    ) -> None:
        for node in nodes:
            results, written = self._transfer(node, known)
            for value, lineage in zip(node.outputs, results, strict=False):
                if value not in fed:
                    known[value] |= lineage
            for value, lineage in zip(node.inputs, written, strict=False):
                if value.is_handle:
                    known[value] |= lineage

    def _transfer(self, node: Node, known: dict[Value, Lineage]) -> _Transfer:
        operands = [known[value] for value in node.inputs]
        if node.op.name == "_Arg":
            return [], []
        if through := self._through_functions(node, operands):
            return through
        called = (v for n in self._calls.inner_nodes(node.op, companions=False) for v in n.outputs)
        whole = _union([*operands, *(_result(value, CONSTANT) for value in called)])
        if any(_is_live_by_inputs(control, known) for control in node.controls):
            whole |= Lineage(inputs=True)
        if node.op.name == "IdentityN":
            return operands, [known[value] for value in node.outputs]
        results = [_result(value, whole) for value in node.outputs]
        aliases = [known[value] for value in node.outputs if value.is_handle]
        written = _union([whole, *aliases] if node.op.effect is Effect.WRITES else aliases)
        return results, [written] * len(operands)

    def _through_functions(self, node: Node, operands: list[Lineage]) -> _Transfer | None:
        op = node.op
        if isinstance(op, Call):
            return self._summaries.of(op.callee.name, *operands)
        if isinstance(op, Conditional):
            fixed = constant(node.inputs[0]) if not operands[0].inputs else None
            selector = fixed.type.ints if fixed and not fixed.shape else None
            possible = [op.chosen(selector[0])] if selector else op.callees
            branches = [self._summaries.of(branch.name, *operands[1:]) for branch in possible]
            if not branches or None in branches:
                return None
            results, written = map(list, zip(*filter(None, branches), strict=True))
            chosen = [operands[0] | result for result in _joined(*results)]
            writes = _joined(*written)
            if not operands[0].inputs:  # A fixed flag may rule out the only branch that writes.
                columns = zip(writes, *written, strict=True)
                writes = [replace(w, inputs=all(x.inputs for x in each)) for w, *each in columns]
            return chosen, [CONSTANT, *writes]
        if isinstance(op, While):
            while (body := self._summaries.of(op.body.name, *operands)) and (
                cond := self._summaries.of(op.cond.name, *operands)
            ):
                trips = [_union(cond[0])] * len(operands)
                if (grown := _joined(operands, trips, *body, cond[1])) == operands:
                    return operands, operands
                operands = grown
        return None

    def _summarize(self, function: Function, *arguments: Lineage) -> _Transfer | None:
        if function.body is None or len(function.arguments) != len(arguments):
            return None
        values = [argument.outputs[0] for argument in function.arguments]
        known = self.propagate(function.body.ordered(), dict(zip(values, arguments, strict=True)))
        return [known[result.inputs[0]] for result in function.results], [known[x] for x in values]


def _is_live_by_inputs(control: Node, known: dict[Value, Lineage]) -> bool:
    """A constant in a Switch/Merge branch has only a control edge from what selects it."""
    switch = control.inputs[0].node if isinstance(control.op, Identity) else control
    return isinstance(switch.op, Switch) and known[switch.inputs[-1]].inputs


def _result(value: Value, operands: Lineage) -> Lineage:
    """Derive the lineage of one output from the union of its node's operands."""
    node, op, dtype = value.node, value.node.op, real_type(value.dtype)
    if op.reads_only_shape or _multiplies_by_zero(node):
        return Lineage(selected=operands.selected)
    if operands.inputs and op.has_dynamic_size:
        operands = replace(operands, selected=True)
    if dtype in _CONTAINERS:
        return operands
    if not node.inputs or op.effect is Effect.READS:
        return operands | Lineage(stored=frozenset([dtype]))
    is_mask = op.name == "Cast" and op.attr("SrcT") is dtypes.BOOL  # Every type holds 0 and 1.
    if op.moves_data or op.effect is Effect.FLOW or isinstance(op, Identity) or is_mask:
        return operands
    if not dtype.is_float:
        steps = operands.discretized | operands.computed
        return replace(operands, computed=frozenset(), stored=frozenset(), discretized=steps)
    is_unordered = op.name == "AddN" and len(node.inputs) > 2
    return operands | Lineage(unordered_sum=is_unordered, computed=frozenset([dtype]))


def _multiplies_by_zero(node: Node) -> bool:
    factors = (value.node.op for value in node.inputs) if node.op.name == "Mul" else ()
    return any(isinstance(op, Const) and op.value.is_all(0) for op in factors)
