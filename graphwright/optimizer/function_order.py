"""Hands out the functions that a module still needs, callers first.

By the time a function is handed out, every call of it has been seen in its final form. So its body
can be optimized for the types that it is really called with, without believing any shape hint.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from graphwright.analysis import compilation
from graphwright.analysis.calls import CallGraph, traced_types
from graphwright.ir import (
    Dim,
    Function,
    Graph,
    Module,
    Node,
    Symbolic,
    TensorType,
    symbols,
)
from graphwright.ops.control_flow import Functional
from graphwright.ops.tables.kernels import kind_of
from graphwright.rewrite import Workspace

ArgumentTypes = list[TensorType] | None
"""None where a function may be called with anything."""


def callers_first(
    workspace: Workspace, concrete: Collection[str]
) -> Iterator[tuple[Function, ArgumentTypes]]:
    """The caller optimizes each function before it asks for the next."""
    module = workspace.module
    calls = CallGraph(module)
    ordered, recursive = calls.callees_first()
    frozen = calls.reachable(_left_to_tensorflow(module))
    arguments: dict[str, ArgumentTypes] = {}
    for function in module.functions.values():
        arguments.update(dict.fromkeys(calls.companions(function)))
        if function.body is None or function.name in workspace.effects.recursive:
            arguments.update(dict.fromkeys(calls.callees(function)))
    for name in (module.exported & module.functions.keys()) - arguments.keys():
        arguments[name] = traced_types(module.functions[name]) if name in concrete else None
    _note_calls(workspace, module.main, arguments)
    needed = calls.needed()
    for function in (each for each in module.functions.values() if each.name in needed):
        _note_placement(workspace, calls, function)
    _note_placement(workspace, calls, None)

    pending = [*ordered, *recursive]
    workspace.new_functions.clear()
    while pending:
        function = pending.pop()
        if function.name in arguments and function.body and function.name not in frozen:
            yield function, arguments[function.name]
            _note_calls(workspace, function.body, arguments)
            _note_placement(workspace, calls, function)
            pending += workspace.new_functions
            workspace.new_functions.clear()


def _note_placement(workspace: Workspace, calls: CallGraph, function: Function | None) -> None:
    """A function runs where its caller does, and is compiled with it. None is the main graph."""
    graph = function.body if function else workspace.module.main
    callers = [node for node in graph.nodes.values() if node.op.functions] if graph else []

    def spread(found: set[str], applies: Callable[[Node], bool]) -> None:
        is_inherited = function is not None and function.name in found
        names = {name for n in callers if is_inherited or applies(n) for name in n.op.functions}
        found |= calls.reachable(names - found)

    if function and compilation.is_compiled_function(function):
        workspace.compiled_functions |= calls.reachable([function.name])
    spread(workspace.compiled_functions, compilation.is_compiled)
    is_on_target = workspace.target.includes
    spread(workspace.off_target_functions, lambda node: not is_on_target(kind_of(node.device)))


def _left_to_tensorflow(module: Module) -> list[str]:
    names = [name for op in set(module.ops()) if op.keeps_functions for name in op.functions]
    return names + [f.name for f in module.functions.values() if f.attrs.get("_tf_data_function")]


def _note_calls(workspace: Workspace, graph: Graph, arguments: dict[str, ArgumentTypes]) -> None:
    own_sizes: dict[str, list[Dim]] = workspace.cache.setdefault(_note_calls, {})
    for node in [node for node in graph.nodes.values() if node.op.functions]:
        unexplained = set(node.op.functions)
        if isinstance(node.op, Functional):
            inputs = [value.type for value in node.inputs]
            types = node.op.argument_types(workspace.inference, inputs)
            for callee in node.op.callees:
                given = _renamed(types, own_sizes.setdefault(callee.name, []))
                arguments[callee.name] = _either(arguments.get(callee.name, given), given)
                unexplained.discard(callee.name)
        arguments.update(dict.fromkeys(unexplained))


def _either(known: ArgumentTypes, given: Sequence[TensorType]) -> ArgumentTypes:
    if known is None or len(known) != len(given):
        return None
    return list(map(TensorType.join, known, given))


def _renamed(types: Sequence[TensorType], own: list[Dim]) -> list[TensorType]:
    """The types in a function's own symbols, which are dealt out in the same order for each call.

    A caller's symbol means one size in one run of that graph. But arguments that share one have
    equal sizes, and what all calls agree on holds in the body.
    """
    names: dict[Dim, Dim] = {}

    def renamed(dim: Dim) -> Dim:
        if isinstance(dim, Symbolic) and dim not in names:
            own.extend([symbols.fresh()] * (len(names) == len(own)))
            names[dim] = own[len(names)]
        return names.get(dim, dim)

    return [
        TensorType(t.dtype, t.shape and tuple(map(renamed, t.shape)), t.ints, t.held) for t in types
    ]
