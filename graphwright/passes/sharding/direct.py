"""Replaces collectives by ordinary ops on the first member's device, in Python's functions.

There, all models and all calls share the keys of collectives. One call that fails aborts them for
the whole process, and a call waits forever if a device is missing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphwright.analysis import collectives
from graphwright.ir import Graph, Node, Tensor, Value, dtypes
from graphwright.ops import OpTable
from graphwright.ops.collectives import AllReduce, Collective, Exchange
from graphwright.ops.families import Combiner
from graphwright.ops.reductions import reduction_by


def replace_collectives(graph: Graph, ops: OpTable) -> None:
    """Rewrite the collectives that lowering has put in a graph. Broadcasts only fill mirrors."""
    for instance in collectives.instances(graph.ordered()):
        members = instance.members
        results = _Exchange(graph, ops, members).results(instance.op)
        for member, result in zip(members, results, strict=True):
            graph.replace_uses(member.outputs[0], result)
            for successor in list(member.control_successors):
                is_chained = isinstance(successor.op, Collective)
                graph.swap_control(successor, member, [] if is_chained else [result.node])
            graph.remove(member)


class _Exchange:
    def __init__(self, graph: Graph, ops: OpTable, members: Sequence[Node]) -> None:
        self._graph, self._ops, self._first, self._count = graph, ops, members[0], len(members)
        self._sent = [member.inputs[0] for member in members]
        self._controls = [control for member in members for control in member.controls]
        zero = ops.constant(Tensor.of(0, dtypes.INT32))
        self._axis = graph.add(f"{self._first.name}/axis", zero, (), (), members[0].device).outputs

    def results(self, op: Collective) -> list[Value]:
        if isinstance(op, AllReduce):
            total = self._merged(Combiner(op.merge))
            return [total] * self._count if op.kind is Exchange.ALL_REDUCE else self._parts(total)
        if op.kind is Exchange.ALL_GATHER:
            return self._joined(self._sent) * self._count
        assert op.kind is Exchange.ALL_TO_ALL
        columns = zip(*map(self._parts, self._sent), strict=True)
        return [self._joined(column)[0] for column in columns]

    def _merged(self, merge: Combiner) -> Value:
        if merge is Combiner.ADD:
            return self._add("AddN", self._sent, N=self._count)[0]
        stacked = self._add("Pack", self._sent, N=self._count)
        return self._add(reduction_by(merge), [*stacked, *self._axis])[0]

    def _joined(self, parts: Sequence[Value]) -> list[Value]:
        return self._add("ConcatV2", [*parts, *self._axis], N=self._count)

    def _parts(self, x: Value) -> list[Value]:
        return self._add("Split", [*self._axis, x], num_split=self._count)

    def _add(self, name: str, inputs: Sequence[Value], **attrs: Any) -> list[Value]:
        op, first = self._ops.get(name, {"T": self._sent[0].dtype, **attrs}), self._first
        stem = first.name.rpartition("/")[0]
        return self._graph.add(f"{stem}/{name}", op, inputs, self._controls, first.device).outputs
