"""Converts a graph to networkx, for analyses and drawings of the user's own."""

from __future__ import annotations

import networkx

from graphwright.formats import ir_text, startup
from graphwright.formats.model import Model
from graphwright.support.errors import InputError, suggestion
from graphwright.tools.inspection import reading


def to_networkx(
    model: Model, function: str | None, tags: tuple[str, ...]
) -> networkx.MultiDiGraph[str]:
    """Converts the main graph, or a function's body. docs/looking.md lists the attributes."""
    module = reading.module_of(model, startup.tagged(model, tags))
    graphs = dict(reading.named_graphs(module))
    if (graph := graphs.get(name := function or "")) is None:
        cause = "cannot be read" if name in module.functions else "does not exist"
        hint = "" if name in module.functions else suggestion(name, graphs)
        raise InputError(f"{model.origin}: the function {name!r} {cause}.{hint}")
    reading.infer_types(module)
    result: networkx.MultiDiGraph[str] = networkx.MultiDiGraph()
    result.graph.update(name=name, functions=list(module.functions))
    for node in graph.ordered():
        result.add_node(
            node.name,
            op=node.op.written_name,
            device=node.device,
            dtypes=[str(value.dtype) for value in node.outputs],
            shapes=[value.type.static_dims for value in node.outputs],
            attrs={key: ir_text.attribute(value) for key, value in node.op.attrs.items()},
            functions=list(node.op.functions),
        )
    for node in graph.ordered():
        for port, x in enumerate(node.inputs):
            result.add_edge(x.node.name, node.name, control=False, output=x.index, input=port)
        for control in node.controls:
            result.add_edge(control.name, node.name, control=True)
    return result
