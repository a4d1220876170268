"""The call graph: which functions a module needs, and in what order they call each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from graphwright.analysis.traversal import closure, topological_sort
from graphwright.ir import Function, Module, Node, Op, Role, ShapeAttr, TensorType
from graphwright.ir.module import referenced_names
from graphwright.ops import signatures
from graphwright.ops.registry import Misfit


class CallGraph:
    """Answers which functions may call which. It assumes that every node of a body runs."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._implementations: dict[str, list[str]] = defaultdict(list)
        self._inner_nodes: dict[tuple[Op, bool], list[Node]] = {}
        for function in module.functions.values():
            if interface := function.attrs.get("api_implements"):
                self._implementations[interface].append(function.name)

    def companions(self, function: Function) -> list[str]:
        """List the functions that TensorFlow may call in this one's place, or for its gradient."""
        attrs = function.attrs
        names = [attrs.get("forward_function_name"), attrs.get("backward_function_name")]
        names.append(self.module.gradients.get(function.name))
        names += self._implementations.get(attrs.get("api_implements", ""), ())
        return [name for name in names if name is not None and name in self.module.functions]

    def callees(self, function: Function) -> list[str]:
        """List the functions that this one refers to directly."""
        return [name for name in function.references() if name in self.module.functions]

    def reachable(self, roots: Iterable[str], companions: bool = True) -> set[str]:
        """Find the functions among `roots`, and all that they may call."""
        functions = self.module.functions

        def successors(name: str) -> list[str]:
            function = functions[name]
            return self.callees(function) + (self.companions(function) if companions else [])

        return set(closure((name for name in roots if name in functions), successors))

    def needed(self) -> set[str]:
        """Find the functions that the main graph or the file's header leads to."""
        return self.reachable([*referenced_names(self.module.main), *self.module.exported])

    def inner_nodes(self, op: Op, companions: bool = True) -> list[Node]:
        """List the nodes of all functions that an op may call.

        Of an opaque function only the names of its ops are known, so it gives opaque ops.
        """
        if (op, companions) not in self._inner_nodes:
            nodes = self._inner_nodes[op, companions] = []
            for name in sorted(self.reachable((op.written_name, *op.functions), companions)):
                if (function := self.module.functions[name]).body is None:
                    nodes += (Node(name, _by_name(used)) for used in function.opaque_references)
                else:
                    nodes += function.body.nodes.values()
        return self._inner_nodes[op, companions]

    def with_inner_nodes(self, nodes: list[Node], companions: bool = True) -> list[Node]:
        """List these nodes, and then those of all functions that they may call."""
        ops = dict.fromkeys(node.op for node in nodes)
        return [*nodes, *dict.fromkeys(n for op in ops for n in self.inner_nodes(op, companions))]

    def callees_first(self) -> tuple[list[Function], list[Function]]:
        """Sort the functions, callees first. Those that lead into recursion are returned apart."""
        functions = self.module.functions
        edges = [(functions[name], f) for f in functions.values() for name in self.callees(f)]
        order = dict.fromkeys(topological_sort(list(functions.values()), edges))
        return list(order), [function for function in functions.values() if function not in order]


def _by_name(name: str) -> Op:
    """Make an opaque op whose attributes are unknown, and so not taken for their defaults."""
    signature = signatures.signature(name)
    return Misfit(name, dict.fromkeys(signature.attr_kinds if signature else ()), "is not read")


def drop_unneeded(module: Module) -> None:
    """Remove the functions that nothing leads to."""
    needed = CallGraph(module).needed()
    module.functions = {name: each for name, each in module.functions.items() if name in needed}
    module.gradients = {name: each for name, each in module.gradients.items() if name in needed}


def traced_types(function: Function) -> list[TensorType] | None:
    """The signature of a SavedModel's concrete function, which Python checks calls against."""
    stated = function.attrs.get("_input_shapes")
    if type(stated) is not tuple or len(stated) != len(function.arguments):
        return None
    if not all(type(shape) is ShapeAttr for shape in stated):
        return None
    dtypes = [node.outputs[0].dtype for node in function.arguments]
    return [
        TensorType(dtype, None if dtype.numpy is None else shape.dims)
        for dtype, shape in zip(dtypes, stated, strict=True)
    ]


def keep_result_shapes(function: Function) -> None:
    """Pin the nodes from which Python reads a function's result shapes, as its gradients do."""
    for result in function.results:
        if (source := result.inputs[0].node).op.name == "Identity":
            source.role |= Role.KEPT | Role.PINNED
