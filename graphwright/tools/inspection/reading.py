"""Reads a graph for inspection, which trusts every declared shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphwright.analysis.calls import traced_types
from graphwright.analysis.inference import Inference
from graphwright.analysis.variables import infer_with_variables
from graphwright.formats import graph_def
from graphwright.formats.model import Model, Part
from graphwright.ir import Graph, Module, Node, TensorType
from graphwright.ops import OpTable
from graphwright.ops.sources import Placeholder
from graphwright.support.errors import concerning


def module_of(model: Model, part: Part, ops: OpTable | None = None) -> Module:
    """Imports one part of a model."""
    with concerning(model.origin):
        return graph_def.read(part.graph_bytes, ops or OpTable())


def infer_types(module: Module) -> None:
    """Infers the types in all graphs, from the declared and traced shapes."""
    inference = Inference(module)
    for node in module.main.nodes.values():
        if isinstance(node.op, Placeholder):
            dims = node.op.declared_dims(module.producer)
            inference.declared[node] = [TensorType(node.op.dtype, dims)]
    infer_with_variables(module, inference)
    for function in module.functions.values():
        if function.body is not None:
            types = traced_types(function) or ()
            traced = zip(function.arguments, types, strict=False)
            inference.declared.update((node, [known]) for node, known in traced)
            inference.run(function.body)


def named_graphs(module: Module) -> Iterator[tuple[str, Graph]]:
    """Yields each graph after its function's name, which is empty for the main graph."""
    yield "", module.main
    yield from ((name, f.body) for name, f in module.functions.items() if f.body is not None)


def own_nodes(module: Module) -> list[Node]:
    """Lists all nodes but the arguments and results of functions."""
    functions = module.functions.values()
    boundary = {node for each in functions for node in (*each.arguments, *each.results)}
    return [n for graph in module.graphs() for n in graph.nodes.values() if n not in boundary]


def op_counts(module: Module) -> dict[str, int]:
    """Counts the nodes of each op, the commonest first."""
    counts = Counter(node.op.written_name for node in own_nodes(module))
    return dict(sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])))
