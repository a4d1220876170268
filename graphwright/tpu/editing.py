"""A user's graph, opened for edits."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from graphwright.analysis.guesses import declared_types
from graphwright.config.option_forms import names
from graphwright.config.options import Options
from graphwright.formats import graph_def, linking, loading
from graphwright.formats.model import Kind
from graphwright.ir import Graph, Node, Op, Value
from graphwright.ops import OpTable
from graphwright.ops.sources import Placeholder
from graphwright.passes.sharding import name_patterns
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import Builder, Context, Workspace
from graphwright.support.errors import InputError
from graphwright.tpu.options import Dims

_NODE_NAME = re.compile(r"[A-Za-z0-9.][\w./-]*(?<!/)", re.ASCII)


def checked_name(name: str | None) -> str | None:
    """Raise `InputError` unless this is None or can name a node."""
    if name is not None and not (isinstance(name, str) and _NODE_NAME.fullmatch(name)):
        raise InputError(f"name must be fit for a node, such as 'step', not {name!r}")
    return name


class GraphEditor:
    """Loads a GraphDef, edits it, and writes it again."""

    def __init__(self, source: Any) -> None:
        self.ops = OpTable()
        if source is None:
            module = graph_def.of_body(Graph())
        elif (model := loading.load(source)).kind is Kind.GRAPH_DEF:
            module = graph_def.read(model.parts[0].graph_bytes, self.ops)
        else:
            raise InputError(f"{model.origin}: this takes a GraphDef, not a {model.kind.value}")
        workspace = Workspace(module, self.ops, Options())
        self.graph, self.context = module.main, Context(workspace, module.main)

    def finished(self) -> GraphDef:
        """Serialize the edited graph."""
        return GraphDef.FromString(b"".join(graph_def.write(self.context.workspace.module)))

    def matching(self, patterns: Iterable[str], verb: str) -> list[Node]:
        """Find the nodes that match these patterns, or raise `InputError`."""
        listed = names(patterns, "nodes")
        name_patterns.check_names(self.graph, listed, verb)
        return [node for pattern in listed for node in name_patterns.matching(self.graph, pattern)]

    def value(self, name: str, verb: str) -> Value:
        """Find the tensor of this name, or raise `InputError`."""
        linking.find_named(self.graph, name, verb)
        return linking.find_value(self.graph, name)

    def declared_dims(self, placeholder: Value) -> Dims | None:
        """Read the shape that a placeholder declares."""
        op = placeholder.node.op
        assert isinstance(op, Placeholder)
        dims = op.declared_dims(self.context.workspace.module.producer)
        return dims if dims is None else tuple(n if type(n) is int else None for n in dims)

    def ranks(self) -> dict[Value, int | None]:
        """Infer each value's rank from the declared shapes, as TensorFlow's Python does."""
        nodes = self.graph.nodes.values()
        declared = {node: declared_types(node) for node in nodes}
        for node in (node for node in nodes if isinstance(node.op, Placeholder)):
            declared[node] = [declared[node][0].with_shape(self.declared_dims(node.outputs[0]))]
        types = self.context.workspace.inference.suppose(self.graph, declared)
        return {x: types[x].rank if x in types else None for n in nodes for x in n.outputs}

    def builder(self, name: str) -> Builder:
        """Make a builder for nodes under this name scope."""
        return Builder(self.context, Node(name, Op("NoOp", {})))

    def insert_after(self, value: Value, then: Callable[[Value], Value]) -> None:
        """Make a value's name stand for what `then` builds from it."""
        node = value.node
        name = f"{node.name}/before"
        first = self.graph.add(name, node.op, node.inputs, node.controls, node.device)
        self.forward(node, [then(x) if x.index == value.index else x for x in first.outputs])

    def forward(self, node: Node, values: list[Value], controls: Iterable[Node] = ()) -> None:
        """Replace a node by an identity of these values."""
        kinds = tuple(value.dtype for value in values)
        self.graph.set_op(node, self.ops.identity(kinds))
        self.graph.set_inputs(node, values)
        self.graph.set_controls(node, controls)
