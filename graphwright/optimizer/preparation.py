"""Gets a graph ready for passes, and tidies it afterwards."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from graphwright.analysis.calls import keep_result_shapes
from graphwright.analysis.effects import mark_taints
from graphwright.analysis.reachability import ancestors
from graphwright.analysis.variables import infer_with_variables
from graphwright.ir import Function, Graph, Node, TensorType
from graphwright.ops import OpTable
from graphwright.ops.sources import Const
from graphwright.optimizer.interface import Interface
from graphwright.rewrite import Context, Workspace


def fetches_backward_pass(interface: Interface, graph: Graph) -> bool:
    """Whether a fetch that the user or a signature names needs a gradient or an update."""
    backward = [node for node in graph.nodes.values() if node.op.is_backward]
    requested = (graph.nodes[name] for name in interface.requested)
    return bool(backward) and not ancestors(requested).isdisjoint(backward)


def prepare_main(workspace: Workspace, interface: Interface) -> Context:
    """Give the main graph its roles, taints and types."""
    graph = workspace.module.main
    interface.mark_functions(workspace.module)
    for name, role in interface.roles.items():
        graph.nodes[name].role |= role
    _analyze(workspace, graph)
    for name, types in (interface.trusted | interface.weights).items():
        workspace.inference.declared[graph.nodes[name]] = types
    infer_with_variables(workspace.module, workspace.inference)
    return Context(workspace, graph)


def prepare_function(
    workspace: Workspace, function: Function, arguments: Sequence[TensorType] | None
) -> Context:
    """The same for a function that is called with arguments of these types."""
    graph = function.body
    assert graph is not None
    if workspace.reloadable:
        keep_result_shapes(function)
    _analyze(workspace, graph, function.arguments)
    for node, known in zip(function.arguments, arguments or (), strict=False):
        workspace.inference.declared[node] = [known._replace(dtype=node.outputs[0].dtype)]
    workspace.inference.run(graph)
    return Context(workspace, graph, function)


def _analyze(workspace: Workspace, graph: Graph, arguments: Sequence[Node] = ()) -> None:
    graph.sort()
    role_of = functools.cache(workspace.role_of)
    for node in graph.nodes.values():
        if type(node.op) is not Const or len(node.op.attrs) > 2:
            node.role |= role_of(node.op)
    mark_taints(graph, workspace.effects, arguments)


def repair_colocation(graph: Graph, ops: OpTable) -> None:
    """Where the node that a group is named after has gone, name it after a remaining member."""
    leaders: dict[str, str] = {}
    for node in graph.nodes.values():
        if "_class" not in node.op.attrs:
            continue
        groups = node.op.colocation_groups
        repaired = tuple(
            group
            if not group.startswith("loc:@") or group[5:] in graph.nodes
            else leaders.setdefault(group, f"loc:@{node.name}")
            for group in groups
        )
        if repaired != groups:
            attrs = {**node.op.attrs, "_class": tuple(dict.fromkeys(repaired))}
            graph.set_op(node, ops.with_attrs(node.op, attrs), node.extras)
