"""The IR as text, for people to read. Nothing parses it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from graphwright.ir import Graph, Module, Node, Tensor, TensorType, Value, shapes
from graphwright.ir.attributes import FunctionRef, RawAttr, ShapeAttr

_MOST_ELEMENTS = 8
_MOST_CHARACTERS = 200


def lines(module: Module) -> Iterator[str]:
    """Prints a module: the main graph, and then each function."""
    yield from ("graph {", *_body(module.main, set()), "}")
    for function in module.functions.values():
        if function.body is None:
            yield from ("", f"function {function.name}  # its body is not read")
            continue
        arguments = (f"%{node.name}: {types(node)}" for node in function.arguments)
        yield from ("", f"function {function.name}({', '.join(arguments)}) {{")
        yield from _body(function.body, {*function.arguments, *function.results})
        results = ", ".join(operand(node.inputs[0]) for node in function.results)
        yield from (f"  return {results}{_controls(function.control_results)}", "}")


def _body(graph: Graph, hidden: set[Node]) -> Iterator[str]:
    for node in graph.ordered():
        if node not in hidden:
            call = f"{node.op.written_name}({', '.join(map(operand, node.inputs))})"
            attrs = f" {{{stated}}}" if (stated := attributes(node)) else ""
            device = f" on {node.device}" if node.device else ""
            result = f" : {types(node)}" if node.outputs else ""
            yield f"  %{node.name} = {call}{attrs}{_controls(list(node.controls))}{device}{result}"


def _controls(nodes: list[Node]) -> str:
    return f" after {', '.join(f'%{node.name}' for node in nodes)}" if nodes else ""


def operand(value: Value) -> str:
    """Prints a value as an operand."""
    return f"%{value.node.name}" + (f":{value.index}" if value.index else "")


def _type(known: TensorType) -> str:
    """Prints a type, such as `f32[?,8]`."""
    held = f"<{_type(known.held)}>" if known.held else ""
    return f"{known.dtype}{held or shapes.spelled(known.shape)}"


def types(node: Node) -> str:
    """Prints the types of a node's outputs."""
    return ", ".join(_type(value.type._replace(dtype=value.dtype)) for value in node.outputs)


def attributes(node: Node) -> str:
    """Prints a node's attributes, but not defaults or what its operands and results show."""
    signature, implied = node.op.signature, set[str]()
    for arg in (*signature.inputs, *signature.outputs) if signature else ():
        implied |= {arg.type_attr, arg.number_attr, arg.type_list_attr}
    defaults = signature.defaults if signature else {}
    shown = {k: v for k, v in node.op.attrs.items() if k not in implied and v != defaults.get(k)}
    return ", ".join(f"{key}: {attribute(shown[key])}" for key in sorted(shown))


def attribute(value: Any) -> str:
    """Prints an attribute's value, shortened if it is long."""
    match value:
        case Tensor() if value.is_readable and (value.size <= _MOST_ELEMENTS or value.is_compact):
            shown = value.array if value.size <= _MOST_ELEMENTS else value.array.flat[0]
            return ("" if value.size <= _MOST_ELEMENTS else "all ") + _cut(_elements(shown))
        case Tensor():
            return f"{value.dtype}{shapes.spelled(value.shape)}"
        case ShapeAttr(dims):
            return shapes.spelled(dims)
        case FunctionRef(name):
            return f"@{name}"
        case RawAttr(encoded):
            return f"({len(encoded)} bytes)"
        case tuple():
            return _cut(f"[{', '.join(map(attribute, value))}]")
        case str():
            return _cut(json.dumps(value, ensure_ascii=False))
    return f"{value:.9g}" if type(value) is float else str(value).lower()


def _elements(x: Any) -> str:
    """NumPy spells each number with the digits of its own precision."""
    if getattr(x, "ndim", 0):
        return f"[{', '.join(map(_elements, x))}]"
    item = x[()] if hasattr(x, "ndim") else x
    if type(item) is bytes:
        return attribute(item.decode(errors="backslashreplace"))
    return str(item).lower()


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
