"""Copies of function bodies: when one behaves as the original does, and what it costs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from graphwright.ir import DType, Effect, Function, Graph, Op, Role, Value
from graphwright.ops.sources import Const
from graphwright.ops.state import InPlace
from graphwright.phrases import scaled
from graphwright.rewrite import Context, Workspace

_Fact = TypeVar("_Fact")
_Look = Callable[[Context, str], tuple[bool, Iterable[str]]]
"""From a function's name to whether it has some property, and the functions to look at next."""

_BYTES_PER_NODE = 100
"""Besides names and constants."""
_GROWTH_BYTES = 400_000
"""How much copies of functions may add to a module. TensorFlow inlines the rest as it loads."""
_FROZEN_GROWTH_BYTES, _FROZEN_SLACK_BYTES, _FROZEN_COPIES = 64_000_000, 4_000_000, 64
"""Converters need a frozen graph flat. These only stop nested calls from growing without end."""
_SIGNATURE_ATTRS = ("_input_shapes", "forward_function_name", "backward_function_name")
"""These describe a function's arguments and results, and a copy's will differ."""


def remembered(
    fact: Callable[[Context, Function], _Fact],
) -> Callable[[Context, Function], _Fact]:
    """Work a fact out once for all calls in a graph. Callees change only after their callers."""

    @functools.wraps(fact)
    def recall(context: Context, function: Function) -> _Fact:
        known: dict[Function, _Fact] = context.cache.setdefault(fact, {})
        if function not in known:
            known[function] = fact(context, function)
        return known[function]

    return recall


def is_or_calls(context: Context, name: str, look: _Look) -> bool:
    """Whether `look` finds something in this function, or in one that it leads to.

    The answer is kept for all functions on the way, so a chain of calls takes linear time.
    """
    known: dict[str, bool] = context.workspace.cache.setdefault(look, {})
    callers: dict[str, list[str]] = {name: []}
    found = []
    for each in (pending := [name]):
        has_it, callees = (known[each], ()) if each in known else look(context, each)
        found += [each] * has_it
        for callee in callees:
            pending += [callee] * (callee not in callers)
            callers.setdefault(callee, []).append(each)
    known.update(dict.fromkeys(pending, False))
    for each in found:
        if not known[each]:
            known[each] = True
            found += callers[each]
    return known[name]


def has_private_state(context: Context, function: Function) -> bool:
    """Whether the function, or one that it calls, has state that a copy would not share."""
    return is_or_calls(context, function.name, _private_state)


def _private_state(context: Context, name: str) -> tuple[bool, Iterable[str]]:
    if context.workspace.effects.of(name) <= Effect.READS:
        return False, ()
    function = context.workspace.module.functions.get(name)
    if function is None or function.body is None:
        return True, ()
    ops = {node.op for node in function.body.nodes.values()}
    return any(map(_owns_state, ops)), {callee for op in ops for callee in op.functions}


def _owns_state(op: Op) -> bool:
    """A seeded generator, a resource, or a buffer that is written in place."""
    if op.signature is None or isinstance(op, InPlace):
        return True
    is_seeded = op.effect and (op.attr("seed") or op.attr("seed2"))
    return bool(is_seeded) or "shared_name" in op.signature.attr_kinds


@remembered
def _size(context: Context, function: Function) -> tuple[int, int]:
    """Roughly the bytes of the function's body in a file, and how many names are among them."""
    assert function.body is not None
    nodes = [node for node in function.body.nodes.values() if node.op.name != "_Arg"]
    constants = sum(node.op.value.stored_bytes for node in nodes if type(node.op) is Const)
    names = [named.name for node in nodes for named in (node, *node.predecessors())]
    return constants + _BYTES_PER_NODE * len(nodes) + sum(map(len, names)), len(names)


def afford(context: Context, *functions: Function, prefix: str = "") -> bool:
    """Whether there is room for one more copy of these functions; if so, it is taken.

    A copy for the last user of a private function is free, as the original then goes.
    """
    workspace = context.workspace
    sites, exported = workspace.call_sites(), workspace.module.exported
    sizes = (_size(context, f) for f in functions if sites[f.name] > 1 or f.name in exported)
    cost = sum(size + names * len(prefix) for size, names in sizes)
    copied = workspace.cache.get(afford, 0) + cost
    if copied > (room := _room(workspace)):
        if workspace.options.freeze:
            workspace.warn(
                "the frozen graph still holds calls, as inlining them all would add more than "
                + scaled(room, "B")
            )
        return False
    workspace.cache[afford] = copied
    return True


def _room(workspace: Workspace) -> int:
    if not workspace.options.freeze:
        return _GROWTH_BYTES
    if _room not in workspace.cache:
        nodes = sum(len(graph.nodes) for graph in workspace.module.graphs())
        workspace.cache[_room] = _FROZEN_SLACK_BYTES + _FROZEN_COPIES * _BYTES_PER_NODE * nodes
    return min(_FROZEN_GROWTH_BYTES, int(workspace.cache[_room]))


def recount(workspace: Workspace, old: Op, new: Iterable[Op]) -> None:
    """Keep the count of call sites current. Call it just before replacing `old` by `new`."""
    module, sites = workspace.module, workspace.call_sites()
    sites.update(name for op in new for name in op.functions)
    for name in old.functions:
        sites[name] -= 1
        if not sites[name] and name in module.functions and name not in module.exported:
            sites.subtract(_called_by(module.functions[name]))


def register(workspace: Workspace, function: Function) -> None:
    workspace.call_sites().update(_called_by(function))
    workspace.add_function(function)


def _called_by(function: Function) -> list[str]:
    nodes = function.body.nodes.values() if function.body is not None else ()
    return [name for node in nodes for name in node.op.functions]


def add_argument(workspace: Workspace, function: Function, stem: str, dtype: DType) -> Value:
    assert function.body is not None
    op = workspace.ops.get("_Arg", {"T": dtype, "index": 0})
    argument = function.body.add(f"{stem}_{len(function.arguments)}", op)
    argument.role = Role.KEPT | Role.PINNED
    function.arguments.append(argument)
    return argument.outputs[0]


def clone(workspace: Workspace, function: Function, suffix: str) -> Function:
    """A private copy under a new name. The caller edits it, then registers it."""
    assert function.body is not None
    graph = Graph()
    copies = {node: graph.add_clone(node, node.name) for node in function.body.nodes.values()}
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
