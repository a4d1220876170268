"""Finds signatures that duplicate another, as the two of every model that Keras exports do."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

from graphwright.analysis import calls
from graphwright.analysis.reachability import ancestors
from graphwright.formats import graph_def, linking, references, startup
from graphwright.formats.model import Part
from graphwright.ir import FunctionRef, Graph, Module, Node, Value
from graphwright.ops import OpTable
from graphwright.ops.control_flow import Flow
from graphwright.ops.sources import RequiredInput
from graphwright.ops.state import makes_resource
from graphwright.protos.saved_model_pb2 import SignatureDef


def without_duplicates(part: Part) -> tuple[Part, dict[str, str]]:
    """Remove the duplicate signatures' nodes. Also map each duplicate to the one that stays."""
    signatures = startup.signatures(part.header)
    keys = [(*sorted(each.inputs), "", *sorted(each.outputs)) for each in signatures.values()]
    if len(set(keys)) == len(keys):
        return part, {}
    module = graph_def.read(part.graph_bytes, OpTable())
    numbers, firsts, duplicates = _ValueNumbering(module), dict[Hashable, str](), {}
    for name in sorted(signatures, key=lambda name: name != startup.DEFAULT_SIGNATURE):
        if (first := firsts.setdefault(numbers.of_signature(signatures[name]), name)) != name:
            duplicates[name] = first
    if not duplicates:
        return part, {}
    graph = module.main

    def interface(names: set[str]) -> set[Node]:
        sides = (side for k in names for side in (signatures[k].inputs, signatures[k].outputs))
        return {value.node for side in sides for _, value in _values(graph, side)}

    unneeded = ancestors(interface(set(duplicates)))
    others = [node for node in graph.nodes.values() if node not in unneeded]
    for node in unneeded - ancestors([*others, *interface(signatures.keys() - duplicates)]):
        graph.remove(node)
    calls.drop_unneeded(module)
    return Part(graph_def.write(module), part.header), duplicates


def _values(graph: Graph, side: Mapping[str, Any]) -> list[tuple[str, Value]]:
    return [
        (key, linking.find_value(graph, tensor))
        for key in sorted(side)
        for tensor, _ in references.tensors(side[key])
    ]


class _ValueNumbering:
    """Numbers computations, so that two have one number only if they differ in names alone."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._numbers: dict[Hashable, int] = {}
        self._of_function = functools.cache(self._function)
        self._recursive = {each.name for each in calls.CallGraph(module).callees_first()[1]}

    def of_signature(self, signature: SignatureDef) -> Hashable:
        graph = self._module.main
        inputs, outputs = _values(graph, signature.inputs), _values(graph, signature.outputs)
        fed = {value.node: (key, i, value.index) for i, (key, value) in enumerate(inputs)}
        numbers = self._of_nodes(graph, fed)
        return tuple((key, numbers[value.node], value.index) for key, value in outputs)

    def _function(self, name: str) -> Hashable:
        function = self._module.functions.get(name)
        if function is None or function.body is None or name in self._recursive:
            return name
        numbers = self._of_nodes(function.body, {n: i for i, n in enumerate(function.arguments)})
        results = tuple(numbers[node] for node in function.results)
        return results, frozenset(numbers[node] for node in function.control_results)

    def _of_nodes(self, graph: Graph, given: Mapping[Node, Hashable]) -> dict[Node, int]:
        numbers: dict[Node, int] = {}
        for node in graph.ordered():
            op = node.op
            attrs = tuple((key, self._attribute(op.attrs[key])) for key in sorted(op.attrs))
            form: Hashable = op.name, attrs if op.functions else op, node.device
            is_unique = isinstance(op, Flow | RequiredInput) or makes_resource(op)
            if node in given:
                form = form, given[node]
            elif is_unique:
                form = node
            else:
                inputs = tuple((numbers[value.node], value.index) for value in node.inputs)
                form = form, inputs, frozenset(numbers[control] for control in node.controls)
            numbers[node] = self._numbers.setdefault(form, len(self._numbers))
        return numbers

    def _attribute(self, value: Any) -> Any:
        if type(value) is FunctionRef:
            return self._of_function(value.name), value.attrs
        return tuple(map(self._attribute, value)) if type(value) is tuple else value
