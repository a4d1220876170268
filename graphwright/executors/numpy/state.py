"""What a session keeps from step to step and from run to run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from graphwright.errors import RunError
from graphwright.executors.numpy.memory import Ledger, is_exclusive
from graphwright.ir import Array, FunctionRef, Node
from graphwright.ops.strict import relaxed

T = TypeVar("T")

Suspendable: TypeAlias = Generator[str, None, list[Any]]
"""Work that yields, saying what it waits for, whenever only other work can help it along."""
Callee: TypeAlias = Callable[[list[Any]], Suspendable]
"""Takes its arguments out of the list, so that it can free them early."""


class Variable:
    """Stands for a resource handle or a reference. A value that was read never changes."""

    def __init__(self, name: str, ledger: Ledger) -> None:
        self.name = name
        self._ledger = ledger
        self._held: list[Array] = []

    @property
    def is_initialized(self) -> bool:
        return bool(self._held)

    def read(self) -> Array:
        if not self._held:
            raise ValueError(f"the variable {self.name!r} is not initialized")
        return self._held[0]

    def assign(self, value: Any) -> None:
        self._held = [np.asarray(value)]
        self._ledger.enter(self._held[0])

    def clear(self) -> None:
        self._held = []

    def writable(self) -> Array:
        """The value, to be changed in place. It is copied first if anything else sees it."""
        if not self._held or not is_exclusive(self._held, 0):
            self.assign(self.read().copy())
        return self._held[0]


@dataclass(eq=False)
class State:
    ledger: Ledger = field(default_factory=Ledger)
    resources: dict[Hashable, Any] = field(default_factory=dict)
    scratch: dict[Hashable, Any] = field(default_factory=dict)
    """Emptied after each run. Nodes that wait for each other meet here."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress: int = 0
    """Grows whenever a step that may suspend starts or ends."""

    def kept(self, key: Hashable | None, make: Callable[[], T]) -> T:
        if key is None:
            return make()
        if key not in self.resources:
            self.resources[key] = make()
        return cast("T", self.resources[key])

    def finish(self, work: Suspendable) -> list[Any]:
        """Resume the work until it is done, or until all that is left of it waits."""
        try:
            with relaxed():
                while True:
                    before = self.progress
                    reason = next(work)
                    if self.progress == before:
                        raise RunError(f"the run cannot go on: {reason}")
        except StopIteration as done:
            return cast("list[Any]", done.value)
        finally:
            work.close()
            self.scratch.clear()


@dataclass(eq=False)
class Site:
    """A node as one session runs it."""

    node: Node
    device: int
    """The number of its logical CPU."""
    state: State
    callee: Callable[[FunctionRef], Callee]

    def attr(self, name: str) -> Any:
        return self.node.op.attr(name)

    def own(self, make: Callable[[], T]) -> T:
        """What this node alone remembers."""
        return self.state.kept((self.node, self.device), make)
