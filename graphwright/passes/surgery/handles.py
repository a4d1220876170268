"""Follows a variable's handle through all functions, and replaces it by the value once frozen."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple, TypeAlias

from graphwright.analysis.call_sites import Summaries, first_argument
from graphwright.ir import (
    DType,
    Function,
    FunctionRef,
    Graph,
    Module,
    Node,
    Op,
    ShapeAttr,
    Tensor,
    Value,
    dtypes,
)
from graphwright.ops.control_flow import Call, Enter, Switch, While
from graphwright.ops.families import Forwarding
from graphwright.ops.registry import class_of
from graphwright.ops.sources import FunctionResult, Identity, IdentityN
from graphwright.ops.state import VariableQuery, VariableRead
from graphwright.passes.functions import copying, resolution
from graphwright.rewrite import Workspace, edits

Held: TypeAlias = dict[Value, tuple[DType, ShapeAttr]]
"""The values that were handles, and are now tensors of these types and shapes."""
_ByPosition: TypeAlias = dict[int, tuple[DType, ShapeAttr]]

_STALE_ATTRS = ("_read_only_resource_inputs", "_handle_dtypes", "_handle_shapes")
_OF_INTERCHANGEABLE_FUNCTIONS = ("api_implements", "api_preferred_device")
_PASS_THROUGH = Identity, IdentityN, Enter, Switch


class Uses(NamedTuple):
    """Where a variable goes."""

    aliases: list[Value]
    """The values of the same graph that alias the variable."""
    escape: Node | None = None
    """A node, perhaps of a function, that does more than read it."""


class _EscapeError(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def _takes_variable(op: Op, position: int) -> bool:
    """Whether an operand is the variable itself, and not the value of a reference variable."""
    expected = op.input_dtypes
    return not expected or expected[position].is_handle


class HandleTracker:
    """Follows handles and references through calls, branches and loops."""

    def __init__(self, module: Module) -> None:
        self._summaries = Summaries(module, self._summarize)

    def follow(self, variable: Value, among: Container[Node] | None = None) -> Uses:
        """Find a variable's aliases, up to the first node that does more than read it."""
        aliases = [variable]
        try:
            for value in aliases:
                for user in (user for user in value.users if among is None or user in among):
                    for position in (i for i, each in enumerate(user.inputs) if each is value):
                        aliases += (user.outputs[i] for i in self.passed_on(user, position))
        except _EscapeError as error:
            return Uses(aliases, error.node)
        return Uses(aliases)

    def passed_on(self, node: Node, position: int) -> list[int]:
        """List the outputs that alias the variable at this operand."""
        op = node.op
        if op.signature is None:
            raise _EscapeError(node)
        is_read = isinstance(op, VariableRead | VariableQuery | FunctionResult)
        if is_read or not _takes_variable(op, position):
            return []
        if isinstance(op, Forwarding) and issubclass(class_of(op.value_form), _PASS_THROUGH):
            return [x.index for x in node.outputs if position in op.forwarded_operands(x.index)]
        each = [self._results(node, f.name, position - first_argument(op)) for f in op.callees]
        # An output must be this variable whichever branch runs, and however often a loop does.
        if isinstance(op, While) and each == [[], [position]]:
            return [position]
        if each and not isinstance(op, While) and each.count(each[0]) == len(each):
            return each[0]
        raise _EscapeError(node)

    def _results(self, caller: Node, name: str, index: int) -> list[int]:
        summary = self._summaries.of(name, index)
        if not isinstance(summary, list):
            raise _EscapeError(summary or caller)
        return summary

    def _summarize(self, function: Function, index: int) -> list[int] | Node | None:
        """Find which results alias an argument, or else the node through which it escapes."""
        if index >= len(function.arguments):
            return None
        aliases, escape = self.follow(function.arguments[index].outputs[0])
        return escape or [i for i, node in enumerate(function.results) if node.inputs[0] in aliases]


class ByValueConverter:
    """Rewrites the ops that take a frozen variable's handle, so that they take its value."""

    def __init__(self, workspace: Workspace, tracker: HandleTracker) -> None:
        self._workspace, self._ops, self._tracker = workspace, workspace.ops, tracker
        self._copies: dict[tuple[str, tuple[tuple[int, DType], ...]], Function] = {}

    def convert(self, graph: Graph, held: Held) -> list[Node]:
        """Convert the readers of the `held` values, and return the nodes that changed."""
        changed = []
        for node in list(graph.ordered()):
            positions = [i for i, value in enumerate(node.inputs) if value in held]
            positions = [i for i in positions if _takes_variable(node.op, i)]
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
                axis = Tensor.of(attrs["batch_dims"], dtypes.INT32)
                inputs.append(self._constant(graph, node, axis))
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
            shapes = (passed[i][1] if i in passed else shape for i, shape in enumerate(stated))
            attrs["output_shapes"] = tuple(shapes)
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
