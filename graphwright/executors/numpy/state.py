"""What a session keeps from step to step and from run to run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from graphwright.errors import RunError
from graphwright.executors.numpy.memory import MemoryTracker, is_exclusive
from graphwright.ir import Array, FunctionRef, Node
from graphwright.ops.resource_keys import is_anonymous, resource_key
from graphwright.ops.strict import relaxed

T = TypeVar("T")

Suspendable: TypeAlias = Generator[str, None, list[Any]]
"""Work that yields, saying what it waits for, whenever only other work can help it along."""
Callee: TypeAlias = Callable[[list[Any]], Suspendable]
"""Takes its arguments out of the list, so that it can free them early."""


class VariableBuffer:
    """Stands for a resource handle or a reference. A value that was read never changes."""

    def __init__(self, name: str, tracker: MemoryTracker) -> None:
        self.name = name
        self._tracker = tracker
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
        self._tracker.enter(self._held[0])

    def clear(self) -> None:
        self._held = []

    def writable(self) -> Array:
        """The value, to be changed in place. It is copied first if anything else sees it."""
        if not self._held or not is_exclusive(self._held, 0):
            self.assign(self.read().copy())
        return self._held[0]


@dataclass(eq=False)
class SessionState:
    tracker: MemoryTracker = field(default_factory=MemoryTracker)
    resources: dict[Hashable, Any] = field(default_factory=dict)
    scratch: dict[Hashable, Any] = field(default_factory=dict)
    """Emptied after each run. Nodes that wait for each other meet here."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress: int = 0
    """Grows whenever a step that may suspend starts or ends."""

    def resource(self, node: Node, make: Callable[[], T]) -> T:
        """Find the resource that a node refers to, or create it."""
        return make() if is_anonymous(node.op) else self.kept(resource_key(node), make)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """Find what the session keeps under this key, or create it."""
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
class KernelContext:
    """A node as one session runs it."""

    node: Node
    device: int
    """The number of its logical CPU."""
    state: SessionState
    callee: Callable[[FunctionRef], Callee]

    def attr(self, name: str) -> Any:
        return self.node.op.attr(name)

    def own(self, make: Callable[[], T]) -> T:
        """What this node alone remembers."""
        return self.state.kept((self.node, self.device), make)
