"""Makes functions of parts of the main graph, which take its resources and weights as arguments."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence

from graphwright.analysis.traversal import closure
from graphwright.formats import attributes, functions
from graphwright.ir import DType, Extras, Function, FunctionRef, Graph, Module, Node, Value, dtypes
from graphwright.ops import OpTable
from graphwright.ops.sources import RequiredInput
from graphwright.protos.graph_pb2 import FunctionDef, OpDef


class OutliningError(Exception):
    """A function cannot hold these nodes, for this reason."""


class Outliner:
    """Adds functions to a module."""

    def __init__(self, module: Module, ops: OpTable, listed: Sequence[OpDef]) -> None:
        self._module, self._ops = module, ops
        self._listed = {op.name: op for op in listed}

    def dtype(self, value: Value) -> DType:
        """Find a value's type. The file's list of ops may tell that of an unknown op."""
        if value.node.op.signature is not None:
            return value.dtype
        output = self._outputs(value.node)[value.index]
        return (
            dtypes.from_code(output.type) if output.type else value.node.op.attrs[output.type_attr]
        )

    def _outputs(self, node: Node) -> Sequence[OpDef.ArgDef]:
        listed = self._listed.get(node.op.written_name)
        if listed is None or any(x.number_attr or x.type_list_attr for x in listed.output_arg):
            raise OutliningError(f"the outputs of {node.op.written_name} are not known")
        return listed.output_arg

    def outline(
        self,
        name: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        effects: Sequence[Node],
        is_captured: Callable[[Node], bool],
    ) -> tuple[Function, list[Value]]:
        """Copy what lies between the inputs and the outputs. Also list the values captured."""
        fed = {value.node for value in inputs}

        def predecessors(node: Node) -> list[Node]:
            return [] if node in fed or is_captured(node) else node.predecessors()

        found = closure([*(value.node for value in outputs), *effects], predecessors)
        captured = [
            x for node in found if node not in fed and is_captured(node) for x in node.outputs
        ]
        inner = [node for node in found if node not in fed and not is_captured(node)]
        if missing := [node for node in inner if isinstance(node.op, RequiredInput)]:
            raise OutliningError(f"a function needs {missing[0].name}, which is not its argument")
        function = self._start(name)
        graph = function.graph
        copies = {node: self._clone(graph, node) for node in inner}
        values = {x: self._argument(function, self.dtype(x)) for x in (*inputs, *captured)}
        values |= {x: copies[node].outputs[x.index] for node in inner for x in node.outputs}
        for node, twin in copies.items():
            graph.set_inputs(twin, [values[value] for value in node.inputs])
            graph.set_controls(twin, [copies[each] for each in node.controls if each in copies])
        for value in outputs:
            self._result(function, values[value], self.dtype(value))
        function.control_results = [copies[node] for node in effects if node in copies]
        return function, captured

    def wrap(
        self,
        header: FunctionDef,
        body: Function,
        operands: Sequence[int],
        results: Sequence[int],
        stated: Mapping[int, object],
    ) -> Function:
        """Make a function with this header that calls `body`, and passes its captures on.

        `operands` and `results` give positions: of the header's arguments, and the body's results.
        `stated` has the shapes that some of those arguments must have.
        """
        header = copy.deepcopy(header)
        hints = attributes.from_proto(header.attr["_output_shapes"])
        header.ClearField("attr")
        function = self._start(header.signature.name, header)
        graph = function.graph
        functions.add_arguments(function, graph, header, self._ops)
        values = [node.outputs[0] for node in function.arguments]
        for index, shape in stated.items():
            check = self._ops.get("EnsureShape", {"T": values[index].dtype, "shape": shape})
            values[index] = graph.add("EnsureShape", check, [values[index]]).outputs[0]
        inputs = [values[index] for index in operands]
        inputs += (self._argument(function, x.op.attrs["T"]) for x in body.arguments[len(inputs) :])
        attrs = {
            "f": FunctionRef(body.name, ()),
            "Tin": tuple(value.dtype for value in inputs),
            "Tout": tuple(node.op.attrs["T"] for node in body.results),
        }
        call = graph.add("call", self._ops.get("StatefulPartitionedCall", attrs), inputs)
        for index, hint in zip(results, hints or (), strict=True):
            value = call.outputs[index]
            identity = self._ops.identity((value.dtype,))
            node = graph.add("Identity", identity, [value], extras=Extras((hint,)))
            self._result(function, node.outputs[0], value.dtype)
        function.control_results = [call]
        return function

    def _start(self, name: str, header: FunctionDef | None = None) -> Function:
        function = functions.blank(self._module.unique_function_name(name), header)
        self._module.functions[function.name] = function
        return function

    def _clone(self, graph: Graph, node: Node) -> Node:
        twin = graph.add_clone(node, node.name)
        ports = () if node.op.signature else tuple(f"{x.name}:0" for x in self._outputs(node))
        graph.set_extras(twin, Extras(ports=ports) if ports else None)
        return twin

    def _argument(self, function: Function, dtype: DType) -> Value:
        op = self._ops.get("_Arg", {"T": dtype, "index": 0})
        function.arguments.append(node := function.graph.add(f"arg{len(function.arguments)}", op))
        return node.outputs[0]

    def _result(self, function: Function, value: Value, dtype: DType) -> None:
        op = self._ops.get("_Retval", {"T": dtype, "index": 0})
        name = f"result:output{len(function.results)}"
        function.results.append(function.graph.add(name, op, [value]))
