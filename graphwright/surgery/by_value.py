"""Passes frozen variables by value instead of by handle, in functions too."""

from __future__ import annotations

from typing import Any, TypeAlias

from graphwright.analysis.call_sites import first_argument
from graphwright.ir import DType, Graph, Node, ShapeAttr, Tensor, Value, dtypes
from graphwright.ir.attributes import FunctionRef
from graphwright.ir.module import Function
from graphwright.ops.control_flow import Call
from graphwright.ops.families import Forwarding
from graphwright.ops.state import VariableQuery, VariableRead
from graphwright.passes.functions import copying, resolution
from graphwright.rewrite import Workspace, edits
from graphwright.surgery import handles

Held: TypeAlias = dict[Value, tuple[DType, ShapeAttr]]
"""The values that were handles, and are now tensors of these types and shapes."""
_ByPosition: TypeAlias = dict[int, tuple[DType, ShapeAttr]]

_STALE_ATTRS = ("_read_only_resource_inputs", "_handle_dtypes", "_handle_shapes")
_OF_INTERCHANGEABLE_FUNCTIONS = ("api_implements", "api_preferred_device")


class ByValueConverter:
    """Rewrites the ops that take a frozen variable's handle, so that they take its value."""

    def __init__(self, workspace: Workspace, tracker: handles.HandleTracker) -> None:
        self._workspace, self._ops, self._tracker = workspace, workspace.ops, tracker
        self._copies: dict[tuple[str, tuple[tuple[int, DType], ...]], Function] = {}

    def convert(self, graph: Graph, held: Held) -> list[Node]:
        """Convert the readers of the `held` values, and return the nodes that changed."""
        changed = []
        for node in list(graph.ordered()):
            positions = [i for i, value in enumerate(node.inputs) if value in held]
            positions = [i for i in positions if handles.takes_variable(node.op, i)]
            if not positions:
                continue
            given = {i: held[node.inputs[i]] for i in positions}
            passed = {o: given[i] for i in positions for o in self._tracker.passed_on(node, i)}
            held.update((node.outputs[index], known) for index, known in passed.items())
            if isinstance(node.op, VariableRead | VariableQuery):
                self._read(graph, node, given[0][0])
            else:
                self._retype(graph, node, given, passed)
            changed.append(node)
        return changed

    def _read(self, graph: Graph, node: Node, dtype: DType) -> None:
        op, inputs = node.op, list(node.inputs)
        attrs: dict[str, Any]
        match op.name:
            case "ReadVariableOp":
                name, attrs = "Identity", {"T": dtype}
            case "ResourceGather":
                name, attrs = "GatherV2", {"Tparams": dtype, "Tindices": op.attr("Tindices")}
                attrs |= {"Taxis": dtypes.INT32, "batch_dims": op.attr("batch_dims")}
                inputs.append(
                    self._constant(graph, node, Tensor.of(attrs["batch_dims"], dtypes.INT32))
                )
            case "ResourceGatherNd":
                name, attrs = "GatherNd", {"Tparams": dtype, "Tindices": op.attr("Tindices")}
            case "VariableShape":
                name, attrs = "Shape", {"T": dtype, "out_type": op.attr("out_type")}
            case "DisableCopyOnRead":
                name, attrs, inputs = "NoOp", {}, []
            case _:
                name, attrs = "Identity", {"T": dtypes.BOOL}
                inputs = [self._constant(graph, node, Tensor.of(True))]
        graph.set_op(node, self._ops.get(name, edits.inherited_attrs(op) | attrs))
        graph.set_inputs(node, inputs)

    def _constant(self, graph: Graph, reader: Node, tensor: Tensor) -> Value:
        """Add a constant in the reader's branch and loop frame."""
        handle, controls = reader.inputs[0], []
        if handle.node.inputs:
            identity = self._ops.identity((handle.dtype,))
            controls = [graph.add(f"{reader.name}/anchor", identity, [handle])]
        op = self._ops.constant(tensor)
        return graph.add(f"{reader.name}/Const", op, (), controls, reader.device).outputs[0]

    def _retype(self, graph: Graph, node: Node, given: _ByPosition, passed: _ByPosition) -> None:
        op = node.op
        attrs = {key: value for key, value in op.attrs.items() if key not in _STALE_ATTRS}
        inputs = tuple(given[i][0] if i in given else t for i, t in enumerate(op.input_dtypes))
        first = first_argument(op)
        arguments = {position - first: known for position, known in given.items()}
        copies = {f.name: self._copy(f.name, arguments) for f in op.callees}
        if isinstance(op, Call):
            graph.set_op(node, resolution.call_of(self._workspace, op, copies[op.callee.name]))
            return
        attrs = {key: _retargeted(value, copies) for key, value in attrs.items()}
        if "Tin" in attrs:
            outputs = (passed[i][0] if i in passed else t for i, t in enumerate(op.output_dtypes))
            attrs |= {"Tin": inputs[first:], "Tout": tuple(outputs)}
        else:
            attrs["T"] = inputs if type(attrs["T"]) is tuple else inputs[0]
        if stated := attrs.get("output_shapes"):
            attrs["output_shapes"] = tuple(
                passed[i][1] if i in passed else shape for i, shape in enumerate(stated)
            )
        name = op.value_form if isinstance(op, Forwarding) else op.name
        graph.set_op(node, self._ops.get(name, attrs))

    def _copy(self, name: str, arguments: _ByPosition) -> Function:
        """Clone a function to take values. Calls with written variables keep the original."""
        key = name, tuple((index, dtype) for index, (dtype, _) in arguments.items())
        if key in self._copies:
            return self._copies[key]
        module = self._workspace.module
        copy = copying.clone(self._workspace, module.functions[name], "frozen")
        copy.attrs = {k: v for k, v in copy.attrs.items() if k not in _OF_INTERCHANGEABLE_FUNCTIONS}
        self._copies[key] = module.functions[copy.name] = copy
        held: Held = {}
        for index, (dtype, _) in arguments.items():
            argument = copy.arguments[index]
            copy.graph.set_op(argument, self._ops.get("_Arg", {"T": dtype, "index": 0}))
            held[argument.outputs[0]] = dtype, ShapeAttr(None)  # Other calls may give other shapes.
        changed = self.convert(copy.graph, held)
        idle = {node for node in changed if not node.op.functions and not node.controls}
        for node in idle.intersection(copy.control_results):
            node.role = 0
        copy.control_results = [node for node in copy.control_results if node.role]
        return copy


def _retargeted(value: Any, copies: dict[str, Function]) -> Any:
    if type(value) is FunctionRef and value.name in copies:
        return FunctionRef(copies[value.name].name, value.attrs)
    return tuple(_retargeted(item, copies) for item in value) if type(value) is tuple else value
