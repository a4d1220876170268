"""The part of a graph that goes into a TPU cluster."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphwright.analysis.reachability import ancestors
from graphwright.config.option_forms import names
from graphwright.formats import linking
from graphwright.ir import Effect, Node, Tensor, Value, dtypes
from graphwright.ops.collectives import CLUSTER, CrossReplica
from graphwright.ops.sources import Placeholder
from graphwright.ops.state import Variable
from graphwright.passes.sharding.clusters import ClusterBuilder
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import constant
from graphwright.support.errors import InputError
from graphwright.tpu.editing import GraphEditor


class XlaOptions(NamedTuple):
    """The options of `tf.tpu.XLAOptions`."""

    use_spmd_for_xla_partitioning: bool = True
    enable_xla_dynamic_padder: bool = True
    """Whether the computation sees a padded input at its real size."""


class Computation:
    """The nodes that some outputs need, apart from variables and placeholders."""

    def __init__(
        self,
        source: Any,
        outputs: Iterable[str],
        inputs: Iterable[str] | None,
        count: int,
        device_assignment: Any,
        xla_options: XlaOptions | None,
    ) -> None:
        if type(count) is not int or count < 1:
            raise InputError(f"the number of replicas must be at least 1, not {count!r}")
        self.editor = editor = GraphEditor(source)
        self.count, self.xla_options = count, xla_options or XlaOptions()
        self.outputs = [self._output(name) for name in names(outputs, "outputs")]
        self.output_nodes = [x if isinstance(x, Node) else x.node for x in self.outputs]
        needed = ancestors(self.output_nodes)
        self._original = list(editor.graph.ordered())
        self._body = [n for n in self._original if n in needed and n.op.effect is not Effect.SOURCE]
        sources = [n.name for n in self._original if n in needed and isinstance(n.op, Placeholder)]
        listed = names(sources if inputs is None else inputs, "inputs")
        self.inputs = [editor.value(name, "replicate") for name in listed]
        self._check(needed)
        self._replaced = {*(value.node for value in self.inputs), *self.output_nodes}
        for node in self._original:
            if not self._replaced.isdisjoint(node.predecessors()):
                self._replaced.add(node)
        metadata = {"use_spmd_for_xla_partitioning": self.xla_options.use_spmd_for_xla_partitioning}
        if device_assignment is not None:
            metadata |= _assignment(device_assignment, count)
        self.cluster = ClusterBuilder(editor.context, self._free_scope(), count, **metadata)
        self.enclosed: list[Node] = []

    def _output(self, name: str) -> Value | Node:
        node = linking.find_named(self.editor.graph, name, "fetch")
        return linking.find_value(self.editor.graph, name) if node.outputs else node

    def _check(self, needed: set[Node]) -> None:
        for value in self.inputs:
            if not isinstance(value.node.op, Placeholder):
                raise InputError(f"the input {value.node.name!r} must be a placeholder")
        for node in (node for node in self._original if node in needed):
            if CLUSTER in node.op.attrs:
                raise InputError(f"{node.name!r} is in a TPU cluster already")
            if isinstance(node.op, Variable) and node.op.name != "VarHandleOp":
                raise InputError(f"{node.name!r} is a reference variable, which a TPU cannot use")
            if node.op.effect is Effect.FLOW:
                raise InputError(f"{node.name!r} is Switch/Merge control flow: use If and While")
        if not self._body:
            raise InputError("the outputs must be computed: there is nothing to replicate")

    def _free_scope(self) -> str:
        taken = {name.partition("/")[0] for name in self.editor.graph.nodes}
        return next(s for i in range(len(taken) + 1) if (s := f"cluster_{i}") not in taken)

    def run(self, arguments: Sequence[Value]) -> tuple[list[list[Value] | None], list[Node]]:
        """Copy it into the cluster, on these arguments.

        Returns each output's value on each replica, and the copies of outputs that have no value.
        """
        graph, values = self.editor.graph, dict(zip(self.inputs, arguments, strict=True))
        copies: dict[Node, Node] = {}
        for node in self._body:
            operands = [values.get(value, value) for value in node.inputs]
            if isinstance(node.op, CrossReplica):
                operands[1] = self._groups(node, operands[1])
            controls = [copies[control] for control in node.controls if control in copies]
            device = node.device if "TPU_REPLICATED_CORE" in node.device else ""
            name = f"{self.cluster.name}/{node.name}"
            copy = copies[node] = graph.add(name, node.op, operands, controls, device)
            values.update((value, copy.output(value.index)) for value in node.outputs)
        self.cluster.enclose([*self.enclosed, *copies.values()])
        results = [
            self.cluster.output(values.get(x, x)) if isinstance(x, Value) else None
            for x in self.outputs
        ]
        return results, [copies[item] for item in self.outputs if isinstance(item, Node)]

    def _groups(self, node: Node, given: Value) -> Value:
        if (stated := constant(given)) is None:
            return given
        if not stated.size:
            everyone = Tensor.of([range(self.count)], dtypes.INT32)
            self.enclosed.append(self.editor.builder(given.node.name).const(everyone).node)
            return self.enclosed[-1].outputs[0]
        replicas = list(range(self.count))
        if node.op.name != "CollectivePermute" and sorted(stated.array.flat) != replicas:
            raise InputError(
                f"the groups of {node.name!r} must list each of {self.count} replicas once"
            )
        return given

    def finished(self, results: Iterable[Node], keeps_inputs: bool) -> GraphDef:
        """Serialize, without the original nodes that need the inputs. Initializers stay."""
        graph, body = self.editor.graph, set(self._body)
        others = (n for n in self._original if n not in self._replaced and n not in body)
        inputs = (value.node for value in self.inputs if keeps_inputs)
        needed = ancestors([*results, *others, *inputs, self.cluster.status])
        for node in [node for node in graph.nodes.values() if node not in needed]:
            graph.remove(node)
        return self.editor.finished()


def _assignment(given: Any, count: int) -> dict[str, Any]:
    """Convert a `tf.tpu.experimental.DeviceAssignment` to the cluster's attributes."""
    if given.num_replicas != count:
        raise InputError(f"the device assignment is for {given.num_replicas} replicas, not {count}")
    return {
        "topology": given.topology.serialized().decode(errors="surrogateescape"),
        "device_assignment": tuple(np.ravel(given.core_assignment).tolist()),
        "num_cores_per_replica": int(given.num_cores_per_replica),
    }
