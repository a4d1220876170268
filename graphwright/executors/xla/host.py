"""Runs the ops that have no lowering on another executor, each as a graph of its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

import numpy as np

from graphwright import executors
from graphwright.analysis.program import Program
from graphwright.executors import host_arrays
from graphwright.executors.interface import ExecutorSession
from graphwright.executors.setup import Setup
from graphwright.executors.xla.arrays import known
from graphwright.executors.xla.values import Handle, LazyString, Operand
from graphwright.formats import attributes
from graphwright.formats.model import Part
from graphwright.ir import Array, DType, Effect, Node, Unsupported, dtypes
from graphwright.ops.runtime import TableRead, TableUpdate
from graphwright.ops.state import VariableGather
from graphwright.ops.strict import relaxed
from graphwright.ops.vocabularies import Entries
from graphwright.protos.graph_pb2 import GraphDef, VersionDef


class HostRunner:
    """Runs single nodes on the host, and holds the lookup tables."""

    def __init__(self, executor: str, producer: int) -> None:
        self.executor = executor
        self.tables: dict[str, Entries] = {}
        self._producer = producer
        self._sessions: dict[Node, ExecutorSession] = {}
        self._lock = threading.Lock()

    def lacks(self, node: Node, allow_effects: bool) -> bool:
        """Whether the node cannot run on the host either."""
        op = node.op
        if op.has_kernel:
            return False
        kinds = {value.dtype for value in (*node.inputs, *node.outputs)}
        takes_refs = any(dtype.is_ref for dtype in op.input_dtypes)
        is_bound = kinds & {dtypes.RESOURCE, dtypes.VARIANT} or takes_refs or op.functions
        if is_bound or op.effect is Effect.FLOW or (op.effect and not allow_effects):
            return True
        graph = self._graph()
        feeds = _add(graph, node, [None] * len(node.inputs))
        return bool(executors.load(self.executor).missing_ops(_program(graph), feeds, ["^op"]))

    def force(self, x: Operand) -> Operand:
        """Make an operand concrete, computing it if it is a lazy string."""
        if isinstance(x, LazyString):
            return self.compute(x.node, x.parts)[x.port]
        return x if isinstance(x, Handle) else known(x)

    def compute(self, node: Node, operands: Sequence[Operand]) -> list[Array]:
        """Run a node on known operands."""
        operands = list(map(self.force, operands))
        if isinstance(node.op, VariableGather):  # It is given the value, not the handle.
            return [host_arrays.gather_variable(node.op, *operands)]
        if isinstance(node.op, TableRead | TableUpdate):
            return self.tables[operands[0].name].apply(node.op, *operands[1:])
        if node.op.has_kernel:
            with contextlib.suppress(Unsupported), relaxed():
                return node.op.outputs_for(*operands)
        graph = self._graph()
        feeds = _add(graph, node, operands)
        with self._lock:
            if node not in self._sessions:
                self._sessions[node] = executors.load(self.executor).start(_program(graph), Setup())
        fetches = [f"op:{value.index}" for value in node.outputs]
        results = self._sessions[node].run(feeds, [*fetches, "^op"])
        return list(map(np.asarray, results[:-1]))

    def _graph(self) -> GraphDef:
        return GraphDef(versions=VersionDef(producer=self._producer))

    def close(self) -> None:
        """Close the sessions that it has opened."""
        for session in self._sessions.values():
            session.close()
        self._sessions.clear()


def _add(graph: GraphDef, node: Node, operands: Sequence[Operand]) -> dict[str, Operand]:
    """Add a copy of the node, named `op`, that reads placeholders, and return their feeds."""
    feeds = {}
    for index, (value, x) in enumerate(zip(node.inputs, operands, strict=True)):
        dtype: DType = value.dtype
        if dtype is dtypes.UNKNOWN:
            dtype = dtypes.FLOAT32 if x is None else dtypes.from_numpy(x.dtype)
        attr = {"dtype": attributes.to_proto(dtype)}
        graph.node.add(name=f"input_{index}", op="Placeholder", attr=attr)
        feeds[f"input_{index}"] = x
    attr = {key: attributes.to_proto(x) for key, x in node.op.attrs.items() if key[0] != "_"}
    graph.node.add(name="op", op=node.op.written_name, input=feeds, attr=attr)
    return feeds


def _program(graph: GraphDef) -> Program:
    return Program(Part([graph.SerializeToString(deterministic=True)]))
