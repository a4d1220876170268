"""Which functions a module needs, and in what order they call each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from graphwright.ir import Function, Module
from graphwright.ir.module import referenced_names


class CallGraph:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._implementations: dict[str, list[str]] = defaultdict(list)
        for function in module.functions.values():
            if interface := function.attrs.get("api_implements"):
                self._implementations[interface].append(function.name)

    def companions(self, function: Function) -> list[str]:
        """Functions that TensorFlow may call in the place of this one, or for its gradient."""
        attrs = function.attrs
        names = [attrs.get("forward_function_name"), attrs.get("backward_function_name")]
        names.append(self.module.gradients.get(function.name))
        names += self._implementations.get(attrs.get("api_implements", ""), ())
        return [name for name in names if name is not None and name in self.module.functions]

    def callees(self, function: Function) -> list[str]:
        return [name for name in function.references() if name in self.module.functions]

    def reachable(self, roots: Iterable[str]) -> set[str]:
        functions = self.module.functions
        found = {name for name in roots if name in functions}
        pending = list(found)
        while pending:
            function = functions[pending.pop()]
            fresh = {*self.callees(function), *self.companions(function)} - found
            found |= fresh
            pending += fresh
        return found

    def needed(self) -> set[str]:
        return self.reachable([*referenced_names(self.module.main), *self.module.exported])

    def callees_first(self) -> tuple[list[Function], list[Function]]:
        """Functions after all that they call; and apart, those that lead into recursion."""
        functions = self.module.functions
        callers: dict[str, list[str]] = defaultdict(list)
        waiting = {}
        for function in functions.values():
            callees = self.callees(function)
            waiting[function.name] = len(callees)
            for callee in callees:
                callers[callee].append(function.name)
        order = [name for name, count in waiting.items() if not count]
        for name in order:
            for caller in callers[name]:
                waiting[caller] -= 1
                if not waiting[caller]:
                    order.append(caller)
        return [functions[n] for n in order], [functions[n] for n in waiting if waiting[n]]


def drop_unneeded(module: Module) -> None:
    needed = CallGraph(module).needed()
    module.functions = {name: each for name, each in module.functions.items() if name in needed}
    module.gradients = {name: each for name, each in module.gradients.items() if name in needed}
