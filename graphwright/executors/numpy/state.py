"""The state that a session keeps from node to node and from run to run, and the memory it takes."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from graphwright.executors.setup import MemoryStats
from graphwright.ir import Array, FunctionRef, Node
from graphwright.ops.resource_keys import is_anonymous, resource_key
from graphwright.ops.strict import relaxed
from graphwright.support.errors import RunError

_NEGLIGIBLE_BYTES = 256


def _holders(items: list[Any], index: int) -> tuple[int, int]:
    base = items[index].base
    return sys.getrefcount(items[index]), sys.getrefcount(base)


# Measured, because how many references a call itself adds depends on the interpreter.
_ALONE, _BASE_ALONE = _holders([np.empty(1)[:]], 0)


def is_exclusive(items: list[Any], index: int) -> bool:
    """Whether `items` alone can see this array's memory, so that it may be overwritten."""
    holders, base_holders = _holders(items, index)
    x = items[index]
    if holders != _ALONE or not x.flags.writeable or not x.flags.c_contiguous:
        return False
    if x.base is None:
        return True
    return base_holders == _BASE_ALONE and type(x.base) is np.ndarray and x.base.flags.owndata


class MemoryTracker:
    """Counts each buffer that a kernel allocates until its last view is gone.

    Constants and feeds are read-only, and are not counted; nor is a kernel's scratch space.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, weakref.ref[Any]] = {}
        self._current = self._peak = 0

    def enter(self, x: Any) -> None:
        """Count an array's buffer, unless it is counted already."""
        if x.nbytes < _NEGLIGIBLE_BYTES or not x.flags.writeable:
            return
        owner = x.base if type(x.base) is np.ndarray else x
        if (key := id(owner)) not in self._buffers:
            release = functools.partial(self._release, key, owner.nbytes)
            self._buffers[key] = weakref.ref(owner, release)
            self._current += owner.nbytes
            self._peak = max(self._peak, self._current)

    def _release(self, key: int, size: int, _: object) -> None:
        del self._buffers[key]
        self._current -= size

    def stats(self) -> MemoryStats:
        """Report the current and the peak total."""
        return MemoryStats(self._current, self._peak)


T = TypeVar("T")

Suspendable: TypeAlias = Generator[str, None, list[Any]]
"""A coroutine that yields whenever it is blocked on other work, saying on what."""
Callee: TypeAlias = Callable[[list[Any]], Suspendable]
"""A planned function. It takes its arguments out of the list, so that it can free them early."""


class VariableBuffer:
    """A variable's storage, which handles and references share. It is copied on write."""

    def __init__(self, name: str, tracker: MemoryTracker) -> None:
        self.name, self._tracker = name, tracker
        self._held: list[Array] = []

    @property
    def is_initialized(self) -> bool:
        """Whether it has a value."""
        return bool(self._held)

    def read(self) -> Array:
        """Return the value, which will never change."""
        if not self._held:
            raise ValueError(f"the variable {self.name!r} is not initialized")
        return self._held[0]

    def assign(self, value: Any) -> None:
        """Replace the value, without copying it."""
        self._held = [np.asarray(value)]
        self._tracker.enter(self._held[0])

    def clear(self) -> None:
        """Drop the value."""
        self._held = []

    def writable(self) -> Array:
        """Return the value to change in place. It is copied first if anything else sees it."""
        if not self._held or not is_exclusive(self._held, 0):
            self.assign(self.read().copy())
        return self._held[0]


@dataclass(eq=False)
class SessionState:
    """The resources of a session, and the progress of its current run."""

    tracker: MemoryTracker = field(default_factory=MemoryTracker)
    resources: dict[Hashable, Any] = field(default_factory=dict)
    scratch: dict[Hashable, Any] = field(default_factory=dict)
    """Emptied after each run. It holds the rendezvous of collectives."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress: int = 0
    """Grows whenever an instruction that may suspend starts or ends."""

    def resource(self, node: Node, make: Callable[[], T]) -> T:
        """Find the resource that a node refers to, or create it."""
        return make() if is_anonymous(node.op) else self.kept(resource_key(node), make)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """Find what the session keeps under this key, or create it."""
        if key not in self.resources:
            self.resources[key] = make()
        return cast("T", self.resources[key])

    def finish(self, work: Suspendable) -> list[Any]:
        """Resume the work until it is done, or until all that is left of it is blocked."""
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
    """What a stateful kernel knows of its node and its session."""

    node: Node
    device: int
    """The number of its logical CPU."""
    state: SessionState
    callee: Callable[[FunctionRef], Callee]

    def own(self, make: Callable[[], T]) -> T:
        """Find the state that is private to this node, or create it."""
        return self.state.kept((self.node, self.device), make)
