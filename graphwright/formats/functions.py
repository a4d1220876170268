"""FunctionDef to `Function` and back."""

from __future__ import annotations

import itertools
from typing import NamedTuple, cast

from graphwright.formats import attributes, linking, wire
from graphwright.formats.nodes import NodeReader, NodeWriter
from graphwright.ir import Extras, Function, Graph, Node, Op, Role, Signature, Value, dtypes
from graphwright.ir.attributes import AttrParameter, Attrs, FunctionRef
from graphwright.ir.module import referenced_names
from graphwright.ops import OpTable, signatures
from graphwright.protos.graph_pb2 import FunctionDef, OpDef
from graphwright.support.errors import InputError

_NODE_DEF = 3


class FunctionSource(NamedTuple):
    """A FunctionDef, with its nodes still encoded."""

    header: FunctionDef
    """The definition without its nodes."""
    nodes: list[memoryview]
    encoded: memoryview


class Parameter(NamedTuple):
    """What the signature says of an `_Arg` or `_Retval` node."""

    definition: OpDef.ArgDef
    attrs: FunctionDef.ArgAttrs | None = None
    resource_id: int | None = None


class _UnresolvedError(Exception):
    """The function is written in a way that we cannot follow, although TensorFlow may."""


def outline(data: memoryview) -> FunctionSource:
    """Parse all of a FunctionDef but its nodes."""
    nodes, rest = wire.split(data, _NODE_DEF)
    return FunctionSource(FunctionDef.FromString(rest), nodes, data)


def blank(name: str, header: FunctionDef | None = None) -> Function:
    """Start a function that has no nodes yet."""
    header = header or FunctionDef()
    header.signature.is_stateful = True
    return Function(name, {}, Graph(), source=FunctionSource(header, [], memoryview(b"")))


def read(source: FunctionSource, reader: NodeReader) -> Function:
    """Build a function. One that cannot be followed gets no body, and passes through."""
    header = source.header
    attrs = {key: attributes.from_proto(header.attr[key]) for key in sorted(header.attr)}
    function = Function(header.signature.name, attrs, None, source=source)
    graph = Graph()
    try:
        unlinked = [reader.read(view) for view in source.nodes]
        linking.add_nodes(graph, unlinked)
        function.opaque_references = tuple(referenced_names(graph))
        if header.signature.attr:
            return function
        add_arguments(function, graph, header, reader.ops)
        linking.link(graph, unlinked, _resolve)
        _add_results(function, graph, header, reader.ops)
        _make_mistyped_opaque(graph)
    except _UnresolvedError:
        function.arguments, function.results, function.control_results = [], [], []
        return function
    except InputError as error:
        raise InputError(f"function {function.name!r}: {error}") from None
    function.body = graph
    return function


def add_arguments(function: Function, graph: Graph, header: FunctionDef, ops: OpTable) -> None:
    """Give a function the arguments that a header states."""
    for index, arg in enumerate(header.signature.input_arg):
        if arg.name in graph.nodes or not arg.type or arg.is_ref:
            raise _UnresolvedError
        op = ops.get("_Arg", {"T": dtypes.from_code(arg.type), "index": 0})
        stated = header.arg_attr.get(index), header.resource_arg_unique_id.get(index)
        node = graph.add(arg.name, op, extras=Extras(parameter=Parameter(arg, *stated)))
        node.role = Role.KEPT | Role.PINNED
        function.arguments.append(node)


def _add_results(function: Function, graph: Graph, header: FunctionDef, ops: OpTable) -> None:
    for arg in header.signature.output_arg:
        if not arg.type or arg.is_ref or arg.name not in header.ret:
            raise _UnresolvedError
        op = ops.get("_Retval", {"T": dtypes.from_code(arg.type), "index": 0})
        value, extras = _resolve(graph, header.ret[arg.name]), Extras(parameter=Parameter(arg))
        node = graph.add(f"result:{arg.name}", op, [value], extras=extras)
        node.role = Role.KEPT | Role.PINNED
        function.results.append(node)
    for name in sorted(set(header.control_ret.values())):
        node = linking.find_node(graph, name)
        node.role |= Role.KEPT
        function.control_results.append(node)


def _make_mistyped_opaque(graph: Graph) -> None:
    for node, op in linking.mistyped(graph).items():
        if node.op.name == "_Retval":
            raise _UnresolvedError
        ports = tuple(_spell(value).removeprefix(f"{node.name}:") for value in node.outputs)
        graph.set_op(node, op, (node.extras or Extras())._replace(ports=ports))


def _resolve(graph: Graph, text: str) -> Value:
    """Inside a function, an input is "argument" or "node:output:index"."""
    name, _, port = text.partition(":")
    node = linking.find_node(graph, name)
    if node.op.signature is None and port:
        extras = node.extras or Extras()
        if port not in extras.ports:
            graph.set_extras(node, extras := extras._replace(ports=(*extras.ports, port)))
            node.output(len(node.outputs))
        if port.count(":") == 1:
            return node.outputs[extras.ports.index(port)]
    elif node.op.name == "_Arg" and port in ("", "0"):
        return node.outputs[0]
    else:
        output, _, digits = port.partition(":")
        span = _spans(node.op).get(output, ())
        if digits.isascii() and digits.isdigit() and int(digits) < len(span):
            return node.outputs[span[int(digits)]]
    raise _UnresolvedError


def _spans(op: Op) -> dict[str, range]:
    """Which of a node's outputs each named output of its op stands for."""
    if op.signature is None:
        return {}
    outputs = op.signature.outputs
    if len(outputs) == 1:
        return {outputs[0].name: range(len(op.output_dtypes))}
    attrs, spans, start = {**op.signature.defaults, **op.attrs}, {}, 0
    for arg in outputs:
        spans[arg.name] = range(start, start := start + arg.count(attrs))
    return spans


def _spell(value: Value) -> str:
    node, index = value.node, value.index
    if node.op.name == "_Arg":
        return node.name
    for output, span in _spans(node.op).items():
        if index in span:
            return f"{node.name}:{output}:{index - span.start}"
    assert node.extras is not None
    return f"{node.name}:{node.extras.ports[index]}"


def write(function: Function, writer: NodeWriter) -> wire.Chunks:
    """Encode a function as a FunctionDef."""
    source: FunctionSource = function.source
    if function.body is None:
        return [source.encoded]
    chunks: wire.Chunks = [_header(function).SerializeToString(deterministic=True)]
    boundary = {*function.arguments, *function.results}
    for node in function.body.ordered():
        if node not in boundary:
            inputs = [*map(_spell, node.inputs), *(f"^{c.name}" for c in node.controls)]
            writer.write(chunks, b"\x1a", node, inputs, keep_hint=True)
    return chunks


def signature(function: Function) -> Signature:
    """The signature that a direct call of the function has now."""
    return signatures.from_op_def(_header(function).signature)


def _header(function: Function) -> FunctionDef:
    header = FunctionDef()
    header.CopyFrom(function.source.header)
    signature = header.signature
    signature.name = function.name
    del signature.input_arg[:], signature.output_arg[:]
    for field in ("ret", "arg_attr", "resource_arg_unique_id"):
        header.ClearField(field)
    for key in set(header.attr) - set(function.attrs):
        del header.attr[key]
    for key, value in function.attrs.items():
        if key not in header.attr or attributes.from_proto(header.attr[key]) != value:
            header.attr[key].CopyFrom(attributes.to_proto(value))
    required = {node.name for node in function.control_results}
    for key in [key for key, name in header.control_ret.items() if name not in required]:
        del header.control_ret[key]
    signature.control_output[:] = [k for k in signature.control_output if k in header.control_ret]
    keys = (key for i in itertools.count() if (key := f"effect{i}") not in header.control_ret)
    listed = set(header.control_ret.values())
    for node in (node for node in function.control_results if node.name not in listed):
        signature.control_output.append(key := next(keys))
        header.control_ret[key] = node.name
    for index, node in enumerate(function.arguments):
        parameter = _parameter(node, node.name)
        signature.input_arg.append(parameter.definition)
        if parameter.attrs is not None:
            header.arg_attr[index].CopyFrom(parameter.attrs)
        if parameter.resource_id is not None:
            header.resource_arg_unique_id[index] = parameter.resource_id
    for node in function.results:
        definition = _parameter(node, node.name.removeprefix("result:")).definition
        signature.output_arg.append(definition)
        header.ret[definition.name] = _spell(node.inputs[0])
    return header


def _parameter(node: Node, name: str) -> Parameter:
    known = cast("Parameter | None", node.extras and node.extras.parameter)
    code = node.op.attrs["T"].code
    if known is not None and known.definition.type == code:
        return known
    return Parameter(OpDef.ArgDef(name=name, type=code), known and known.attrs)


def instantiate(function: Function, name: str, bound: Attrs, ops: OpTable) -> Function | None:
    """A copy of a polymorphic function with its attributes bound; None if that is beyond us."""
    definition = FunctionDef.FromString(bytes(function.source.encoded))
    signature = definition.signature
    values = {**ops.functions[function.name].defaults, **bound}
    if any(attr.name not in values for attr in signature.attr):
        return None
    for arg in (*signature.input_arg, *signature.output_arg):
        if arg.type_attr:
            arg.type, arg.type_attr = values[arg.type_attr].code, ""
        if arg.number_attr or arg.type_list_attr:
            return None
    for node in definition.node_def:
        for proto in node.attr.values():
            proto.CopyFrom(attributes.to_proto(_bind(attributes.from_proto(proto), values)))
    signature.name = name
    del signature.attr[:]
    instance = read(outline(memoryview(definition.SerializeToString())), NodeReader(ops))
    return instance if instance.body is not None else None


def _bind(value: object, values: Attrs) -> object:
    match value:
        case AttrParameter(name):
            return values.get(name, value)
        case FunctionRef(name, attrs):
            return FunctionRef(name, tuple((key, _bind(item, values)) for key, item in attrs))
        case tuple():
            return tuple(_bind(item, values) for item in value)
    return value
