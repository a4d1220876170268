"""Clones function bodies: when a clone behaves as the original does, and the budget for clones."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from graphwright.analysis.effects import reads_mutable
from graphwright.analysis.traversal import closure
from graphwright.formats.functions import blank
from graphwright.ir import DType, Effect, Function, Graph, Node, Op, Role, Value
from graphwright.ops.sources import Const
from graphwright.ops.state import InPlace
from graphwright.rewrite import Context, Workspace

_Result = TypeVar("_Result")
_Analysis = Callable[[Context, Function], _Result]
_Visit = Callable[[Context, str], tuple[bool, Collection[str]]]
"""Tells whether the named function has some property, and lists the functions to visit next."""

_BYTES_PER_NODE = 100
"""Besides names and constants."""
_GROWTH_BYTES = 400_000
"""How much copies of functions may add to a module. TensorFlow inlines the rest as it loads."""
_FROZEN_GROWTH_BYTES, _FROZEN_SLACK_BYTES, _FROZEN_COPIES = 64_000_000, 4_000_000, 64
"""Converters need a frozen graph flat. These only stop nested calls from growing without end."""
_SIGNATURE_ATTRS = ("_input_shapes", "forward_function_name", "backward_function_name")
"""These describe a function's arguments and results, and a copy's will differ."""


def memoized(analysis: _Analysis[_Result]) -> _Analysis[_Result]:
    """Run an analysis once for all calls in a graph. Callees change only after their callers."""

    @functools.wraps(analysis)
    def cached(context: Context, function: Function) -> _Result:
        known: dict[Function, _Result] = context.cache.setdefault(analysis, {})
        if function not in known:
            known[function] = analysis(context, function)
        return known[function]

    return cached


def holds_transitively(context: Context, name: str, visit: _Visit) -> bool:
    """Whether `visit` finds its property in this function, or in one that it leads to.

    The answer is kept for all functions on the way, so a chain of calls takes linear time.
    """
    known: dict[str, bool] = context.workspace.cache.setdefault(visit, {})
    callers: dict[str, list[str]] = defaultdict(list)
    holders = []

    def callees(each: str) -> Collection[str]:
        has_it, names = (known[each], ()) if each in known else visit(context, each)
        if has_it:
            holders.append(each)
        for callee in names:
            callers[callee].append(each)
        return names

    known.update(dict.fromkeys(closure([name], callees), False))
    known.update(dict.fromkeys(closure(holders, callers.__getitem__), True))
    return known[name]


def copyable_callees(context: Context, node: Node, argument_count: int) -> list[Function]:
    """List the functions of a conditional or a loop, if edited copies may replace all of them."""
    if not node.alive or node.role & Role.OPAQUE or reads_mutable(node):
        return []
    workspace, found = context.workspace, list[Function]()
    for reference in node.op.callees:
        callee = workspace.module.functions.get(reference.name)
        if callee is None or callee.body is None or len(callee.arguments) != argument_count:
            return []
        if callee.name in workspace.effects.recursive or has_private_state(context, callee):
            return []
        found.append(callee)
    return found if len(set(found)) == len(found) else []


def has_private_state(context: Context, function: Function) -> bool:
    """Whether the function, or one that it calls, has state that a copy would not share."""
    return holds_transitively(context, function.name, _private_state)


def _private_state(context: Context, name: str) -> tuple[bool, Collection[str]]:
    if context.workspace.effects.of(name) <= Effect.READS:
        return False, ()
    function = context.workspace.module.functions.get(name)
    if function is None or function.body is None:
        return True, ()
    ops = {node.op for node in function.body.nodes.values()}
    return any(map(_owns_state, ops)), {callee for op in ops for callee in op.functions}


def _owns_state(op: Op) -> bool:
    """Whether the op owns a seeded generator, a resource, or a buffer that is written in place."""
    if op.signature is None or isinstance(op, InPlace):
        return True
    is_seeded = op.effect and (op.attr("seed") or op.attr("seed2"))
    return bool(is_seeded) or "shared_name" in op.signature.attr_kinds


@memoized
def _size(context: Context, function: Function) -> tuple[int, int]:
    """Estimate the bytes of the function's body in a file, and count the names among them."""
    nodes = [node for node in function.graph.nodes.values() if node.op.name != "_Arg"]
    constants = sum(node.op.value.stored_bytes for node in nodes if type(node.op) is Const)
    names = [named.name for node in nodes for named in (node, *node.predecessors())]
    return constants + _BYTES_PER_NODE * len(nodes) + sum(map(len, names)), len(names)


def reserve_growth(context: Context, *functions: Function, prefix: str = "") -> bool:
    """Take the room for one more copy of these functions from the budget, or return False.

    A copy for the last user of a private function is free, as the original then goes.
    """
    workspace = context.workspace
    sites, exported = workspace.call_sites(), workspace.module.exported
    sizes = (_size(context, f) for f in functions if sites[f.name] > 1 or f.name in exported)
    cost = sum(size + names * len(prefix) for size, names in sizes)
    copied = workspace.cache.get(reserve_growth, 0) + cost
    if copied > growth_budget(workspace):
        return False
    workspace.cache[reserve_growth] = copied
    return True


def growth_budget(workspace: Workspace) -> int:
    """Compute how many bytes all copies of functions may add to the module."""
    if not workspace.options.freeze:
        return _GROWTH_BYTES
    if growth_budget not in workspace.cache:
        nodes = sum(len(graph.nodes) for graph in workspace.module.graphs())
        workspace.cache[growth_budget] = _FROZEN_COPIES * _BYTES_PER_NODE * nodes
    return min(_FROZEN_GROWTH_BYTES, _FROZEN_SLACK_BYTES + int(workspace.cache[growth_budget]))


def update_call_sites(workspace: Workspace, old: Op, new: Iterable[Op]) -> None:
    """Keep the count of call sites current. Call it just before replacing `old` by `new`."""
    module, sites = workspace.module, workspace.call_sites()
    sites.update(name for op in new for name in op.functions)
    for name in old.functions:
        sites[name] -= 1
        if not sites[name] and name in module.functions and name not in module.exported:
            sites.subtract(_called_by(module.functions[name]))


def register(workspace: Workspace, function: Function) -> None:
    """Add a new function to the module, and count its calls."""
    workspace.call_sites().update(_called_by(function))
    workspace.add_function(function)


def _called_by(function: Function) -> list[str]:
    nodes = function.body.nodes.values() if function.body is not None else ()
    return [name for node in nodes for name in node.op.functions]


def start(workspace: Workspace, name: str) -> Function:
    """Reserve a name for a function without nodes. The caller fills it, then registers it."""
    function = blank(workspace.module.unique_function_name(name))
    workspace.module.functions[function.name] = function
    return function


def add_argument(workspace: Workspace, function: Function, stem: str, dtype: DType) -> Value:
    """Append an argument to a function, and return its value."""
    op = workspace.ops.get("_Arg", {"T": dtype, "index": 0})
    argument = function.graph.add(f"{stem}_{len(function.arguments)}", op)
    argument.role = Role.KEPT | Role.PINNED
    function.arguments.append(argument)
    return argument.outputs[0]


def add_result(workspace: Workspace, function: Function, name: str, value: Value) -> None:
    """Append a result to a function."""
    op = workspace.ops.get("_Retval", {"T": value.dtype, "index": 0})
    result = function.graph.add(f"result:{name}", op, [value])
    result.role = Role.KEPT | Role.PINNED
    function.results.append(result)


def clone(workspace: Workspace, function: Function, suffix: str) -> Function:
    """Copy a function under a new name. The caller edits the copy, then registers it."""
    graph = Graph()
    copies = {node: graph.add_clone(node, node.name) for node in function.graph.nodes.values()}
    for node, copy in copies.items():
        graph.set_inputs(copy, [copies[value.node].outputs[value.index] for value in node.inputs])
        graph.set_controls(copy, [copies[control] for control in node.controls])
    return replace(
        function,
        name=workspace.module.unique_function_name(f"{function.name}_{suffix}"),
        attrs={key: value for key, value in function.attrs.items() if key not in _SIGNATURE_ATTRS},
        body=graph,
        arguments=[copies[node] for node in function.arguments],
        results=[copies[node] for node in function.results],
        control_results=[copies[node] for node in function.control_results],
    )
