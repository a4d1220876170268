"""Feeds in, fetches out, and the variables in between."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphwright.errors import InputError, RunError
from graphwright.executors.interface import (
    CancelledError,
    Device,
    MemoryStats,
    MissingOpsError,
    Session,
    Setup,
)
from graphwright.executors.numpy import kernels
from graphwright.executors.numpy.kernels.variables import VARIABLE_OPS, variable_of
from graphwright.executors.numpy.memory import is_exclusive
from graphwright.executors.numpy.planning import Planner
from graphwright.executors.numpy.state import State, Variable
from graphwright.executors.numpy.steps import DEAD, Block
from graphwright.executors.placement import Placement
from graphwright.executors.program import Program
from graphwright.ir import Array, Node, Value, dtypes

_POLL_SECONDS = 0.05


class NumpySession(Session):
    """Runs take turns."""

    def __init__(self, program: Program, setup: Setup, devices: list[Device]) -> None:
        self._placement, self._devices = Placement(setup, devices), devices
        self._state = State()
        self._planner = Planner(program.module, program.ops, self._state, self._place)
        self._plans: dict[tuple[tuple[str, ...], ...], tuple[Block, list[Value | Node]]] = {}
        self._turn = threading.Lock()
        if missing := self._planner.missing_ops(program.assets, program.initializers):
            raise MissingOpsError("numpy", missing)
        self._variables = {
            name: variable_of(node, self._state)
            for name, node in program.module.main.nodes.items()
            if node.op.name in VARIABLE_OPS and node.op.signature is not None
        }
        for name, value in program.saved.items():
            self._variables[name].assign(np.array(value, order="C"))
        for name in program.initializers:
            self.run(program.assets, [f"^{name.removeprefix('^')}"])

    def _place(self, node: Node, callers: int) -> int:
        device = self._placement.check(node) if node.device else self._devices[callers]
        self._placement.log(node.name, device)
        return device.number

    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        cancelled: threading.Event | None = None,
    ) -> list[Any]:
        with self._running(cancelled or threading.Event()):
            block, wanted = self._plan(tuple(feeds), tuple(fetches))
            given = [self._feed(name, value) for name, value in feeds.items()]
            results = self._state.finish(block.run(given.copy()))
            names = [str(key) for key in wanted if isinstance(key, Value)]
            fetched = iter([_fetched(name, results, i, given) for i, name in enumerate(names)])
            return [next(fetched) if isinstance(key, Value) else None for key in wanted]

    @contextmanager
    def _running(self, cancelled: threading.Event) -> Iterator[None]:
        while not self._turn.acquire(timeout=_POLL_SECONDS):
            if cancelled.is_set():
                raise CancelledError
        try:
            self._state.cancelled = cancelled
            yield
        finally:
            self._turn.release()

    def _plan(
        self, feeds: tuple[str, ...], fetches: tuple[str, ...]
    ) -> tuple[Block, list[Value | Node]]:
        if (feeds, fetches) not in self._plans:
            if missing := self._planner.missing_ops(feeds, fetches):
                raise MissingOpsError("numpy", missing)
            self._plans[feeds, fetches] = self._planner.main(feeds, fetches)
        return self._plans[feeds, fetches]

    def _feed(self, name: str, value: Any) -> Array:
        array, dtype = kernels.as_operand(value), self._planner.fed(name).dtype
        if dtype is not dtypes.UNKNOWN and array.dtype != kernels.storage(dtype):
            raise InputError(f"the feed {name!r} must be {dtype}, not {array.dtype}")
        return array

    def variables(self) -> dict[str, Array]:
        with self._turn:
            return {
                name: v.read().copy() for name, v in self._variables.items() if v.is_initialized
            }

    def memory(self) -> MemoryStats:
        return self._state.ledger.stats()


def _fetched(name: str, results: list[Any], index: int, feeds: list[Array]) -> Array:
    """An array through which the caller cannot change the session."""
    if results[index] is DEAD:
        raise RunError(f"{name} is in a branch that was not taken")
    if type(results[index]) is Variable:
        try:
            results[index] = results[index].read()
        except ValueError as error:
            raise RunError(f"cannot fetch {name}: {error}") from None
    if type(results[index]) is not np.ndarray:
        raise RunError(f"cannot fetch {name}: it is a handle or a list, not a tensor")
    is_own = is_exclusive(results, index)
    result: Array = results[index]
    is_fed = result.flags.c_contiguous and any(np.may_share_memory(result, x) for x in feeds)
    return result if is_own or is_fed else result.copy()
