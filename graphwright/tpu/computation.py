"""The part of a graph that goes into a TPU cluster."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from graphwright.analysis.reachability import ancestors
from graphwright.config.option_forms import names
from graphwright.formats import linking
from graphwright.ir import Effect, Node, Value
from graphwright.ops.collectives import CLUSTER
from graphwright.ops.sources import Placeholder, RequiredInput
from graphwright.ops.state import Variable
from graphwright.passes.sharding.clusters import ClusterBuilder
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import edits
from graphwright.support.errors import InputError
from graphwright.tpu import groups, options
from graphwright.tpu.editing import GraphEditor, checked_name
from graphwright.tpu.infeed import Infeed
from graphwright.tpu.marking import CORE, OUTSIDE

Names = Iterable[str] | None


class Computation:
    """The nodes that some outputs need, apart from variables and placeholders."""

    def __init__(
        self,
        source: Any,
        outputs: Iterable[str],
        count: int,
        *,
        inputs: Names,
        infeed_queue: Any,
        infeed_inputs: Names,
        device_assignment: Any,
        name: str | None,
        xla_options: Any,
    ) -> None:
        self.count = count = options.at_least(1, count, "the number of replicas")
        self.editor = editor = GraphEditor(source)
        self.xla_options = options.xla_options(xla_options)
        self.outputs = [self._output(name) for name in names(outputs, "outputs")]
        self.output_nodes = [x if isinstance(x, Node) else x.node for x in self.outputs]
        needed = ancestors(self.output_nodes)
        self._original = list(editor.graph.ordered())
        self._body = [n for n in self._original if n in needed and n.op.effect is not Effect.SOURCE]
        self._check(needed)
        self._infeed = None if infeed_queue is None else Infeed(infeed_queue, count)
        self.inputs, self._dequeued = self._parameters(needed, inputs, infeed_inputs)
        self._replaced = self._replaced_nodes()
        metadata = options.metadata(self.xla_options, device_assignment, count)
        self.cluster = ClusterBuilder(editor.context, self._free_scope(name), count, **metadata)
        self.enclosed: list[Node] = []
        """What is in the cluster besides the computation."""

    def _output(self, name: str) -> Value | Node:
        node = linking.find_named(self.editor.graph, name, "fetch")
        return linking.find_value(self.editor.graph, name) if node.outputs else node

    def _check(self, needed: set[Node]) -> None:
        for node in (node for node in self._original if node in needed):
            if CLUSTER in node.op.attrs:
                raise InputError(f"{node.name!r} is in a TPU cluster already")
            if isinstance(node.op, Variable) and node.op.name != "VarHandleOp":
                raise InputError(f"{node.name!r} is a reference variable, which a TPU cannot use")
            if node.op.effect is Effect.FLOW:
                raise InputError(f"{node.name!r} is Switch/Merge control flow: use If and While")
        if not self._body:
            raise InputError("the outputs must be computed: there is nothing to replicate")

    def _parameters(
        self, needed: set[Node], inputs: Names, infeed_inputs: Names
    ) -> tuple[list[Value], list[Value]]:
        """Find the placeholders that are passed in, and those that are dequeued."""
        fed = self._placeholders(inputs, "inputs")
        dequeued = self._placeholders(infeed_inputs, "infeed_inputs")
        if len(set(named := [*fed, *dequeued])) < len(named):
            raise InputError(
                f"{max(named, key=named.count).node.name!r} is given as an input twice"
            )
        nodes = (node for node in self.editor.graph.nodes.values() if node in needed)
        rest = [x for n in nodes if isinstance(n.op, Placeholder) for x in n.outputs]
        rest = [x for x in rest if x not in named]
        if self._infeed is None and dequeued:
            raise InputError("infeed_inputs needs an infeed_queue")
        if self._infeed:
            wanted = len(self._infeed.types)
            if infeed_inputs is None:  # As in TensorFlow, the queue's elements follow the inputs.
                required = [x for x in rest if isinstance(x.node.op, RequiredInput)]
                dequeued = required[-wanted:] if inputs is None else required
            if len(dequeued) != wanted:
                raise InputError(
                    f"the infeed queue has {wanted} elements, for the placeholders {dequeued}: "
                    "name one for each element in infeed_inputs, and leave those out of inputs"
                )
        return [x for x in rest if x not in dequeued] if inputs is None else fed, dequeued

    def _placeholders(self, given: Names, argument: str) -> list[Value]:
        listed = () if given is None else names(given, argument)
        values = [self.editor.value(name, "replicate") for name in listed]
        for value in values:
            if not isinstance(value.node.op, Placeholder):
                raise InputError(f"the input {value.node.name!r} must be a placeholder")
        return values

    def _replaced_nodes(self) -> set[Node]:
        """Find what needs the inputs. Enqueue ops may go on reading a dequeued placeholder."""
        readers = {user for value in self._dequeued for user in value.users}
        found = {*(x.node for x in self.inputs), *self.output_nodes, *readers & set(self._body)}
        for node in self._original:
            if not found.isdisjoint(node.predecessors()):
                found.add(node)
        return found | {value.node for value in self._dequeued}

    def _free_scope(self, wanted: str | None) -> str:
        name, nodes = checked_name(wanted) or "cluster_0", self.editor.graph.nodes
        taken = {f"{each}/" for each in nodes} | {f"{n.op.attr(CLUSTER)}/" for n in nodes.values()}
        number = 0
        while any(scope.startswith(f"{name}/") for scope in taken):
            number += 1
            name = f"{wanted or 'cluster'}_{number}"
        return name

    def per_input(self, given: Any, default: Any, argument: str) -> Sequence[Any]:
        """Check that an argument has an entry for each input. None is the default for each."""
        return _entries(given, default, len(self.inputs), argument)

    def per_output(self, given: Any, default: Any, argument: str) -> Sequence[Any]:
        """Likewise for the outputs. Those without a value need no entry."""
        valued = [isinstance(item, Value) for item in self.outputs]
        if isinstance(given, Sequence) and len(given) == sum(valued):
            supply = iter(given)
            return [next(supply) if has_value else default for has_value in valued]
        return _entries(given, default, len(valued), argument)

    def run(
        self, arguments: Sequence[Value], are_whole: bool
    ) -> tuple[list[list[Value] | None], list[Node]]:
        """Copy it into the cluster. `are_whole` says that a placeholder stands for all shards.

        Returns each output's value on each replica, and the copies of outputs that have no value.
        """
        graph, values = self.editor.graph, dict(zip(self.inputs, arguments, strict=True))
        if self._infeed:
            op = self._infeed.dequeue(self.editor, self._dequeued, are_whole)
            self.enclosed.append(graph.add(f"{self._infeed.name}/dequeue", op, device=f"{CORE}0"))
            values.update(zip(self._dequeued, self.enclosed[-1].outputs, strict=True))
        copies: dict[Node, Node] = {}
        for node in self._body:
            operands = [values.get(value, value) for value in node.inputs]
            controls = [copies[control] for control in node.controls if control in copies]
            name = f"{self.cluster.name}/{node.name}"
            copy = copies[node] = graph.add(name, node.op, operands, controls)
            self.enclosed += groups.resolve(self.editor, copy, node.name, self.count)
            values.update((value, copy.output(value.index)) for value in node.outputs)
        self._place(copies)
        self.cluster.enclose([*self.enclosed, *copies.values()])
        results = [
            self._result(values.get(x, x)) if isinstance(x, Value) else None for x in self.outputs
        ]
        return results, [copies[item] for item in self.outputs if isinstance(item, Node)]

    def _place(self, copies: dict[Node, Node]) -> None:
        """Carry devices and colocation over. A host op's core is stated by the metadata."""
        context, host_cores = self.editor.context, dict[str, None]()
        renamed = {f"loc:@{node.name}": f"loc:@{copy.name}" for node, copy in copies.items()}
        for node, copy in copies.items():
            label, (_, is_on_core, core) = node.op.attr(OUTSIDE), node.device.partition(CORE)
            if label and is_on_core:
                host_cores[f"{label}:{core}"] = None
            elif label or is_on_core:
                context.graph.set_device(copy, node.device)
            if colocated := node.op.colocation_groups:
                edits.set_attrs(context, copy, _class=tuple(renamed.get(x, x) for x in colocated))
        if host_cores:
            edits.set_attrs(context, self.cluster.metadata, host_compute_core=tuple(host_cores))

    def _result(self, value: Value) -> list[Value]:
        """Pass a value out from its core, which is for the partitioner to choose under SPMD."""
        each, metadata = self.cluster.output(value), self.cluster.metadata.op
        (identity,) = each[0].node.predecessors()
        if (
            metadata.attr("num_cores_per_replica") > 1
            and self.xla_options.use_spmd_for_xla_partitioning
        ):
            self.editor.graph.set_device(identity, "")
        elif CORE in value.node.device:
            self.editor.graph.set_device(identity, value.node.device)
        return each

    def finished(self, results: Iterable[Node], keeps_inputs: bool) -> GraphDef:
        """Serialize, without the original nodes that need the inputs. Initializers stay."""
        graph, body = self.editor.graph, set(self._body)
        others = (n for n in self._original if n not in self._replaced and n not in body)
        inputs = (value.node for value in self.inputs if keeps_inputs)
        dequeues = self.enclosed if self._infeed else ()
        needed = ancestors([*results, *others, *inputs, *dequeues, self.cluster.status])
        for node in [node for node in graph.nodes.values() if node not in needed]:
            graph.remove(node)
        for node in graph.nodes.values():  # TensorFlow refuses colocation with a missing node.
            stated = node.op.colocation_groups
            if (
                kept := tuple(x for x in stated if x.removeprefix("loc:@") in graph.nodes)
            ) != stated:
                edits.set_attrs(self.editor.context, node, _class=kept or None)
        if self._infeed:
            self._infeed.freeze()
        return self.editor.finished()


def _entries(given: Any, default: Any, count: int, argument: str) -> Sequence[Any]:
    listed = [default] * count if given is None else given
    if not hasattr(listed, "__len__"):
        raise options.wrong_kind(argument, "a list", given)
    if len(listed) != count:
        raise InputError(f"{argument} must have {count} entries, not {len(listed)}")
    return list(listed)
