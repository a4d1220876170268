"""The executor: each set of feeds and fetches becomes one compiled program."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from graphwright.errors import InputError, PeerError, RunError
from graphwright.executors.interface import (
    CancelledError,
    Device,
    Executor,
    MemoryStats,
    Session,
    Setup,
)
from graphwright.executors.placement import Placement
from graphwright.executors.program import Program
from graphwright.executors.xla import devices, links, processes
from graphwright.executors.xla.host import Host
from graphwright.executors.xla.schedule import Plans
from graphwright.executors.xla.spread import Spread
from graphwright.executors.xla.step import Outcome, Step
from graphwright.executors.xla.tracing import Policy
from graphwright.executors.xla.values import (
    ENTROPY,
    FAILURE,
    START,
    NeedsValueError,
    Operand,
    is_known,
    is_static,
    wide_types,
)
from graphwright.ir import Array, Value
from graphwright.ops.random import Sample

_MAX_COMPILED_IN_ELEMENTS = 1024
"""Larger constants are arguments: XLA takes long over them, and would keep a copy."""


class XlaExecutor(Executor):
    name = "xla"

    def devices(self, setup: Setup) -> list[Device]:
        if setup.hosts is not None:
            processes.join(setup.hosts, setup.cpu_devices)
        return [
            Device(kind, number, device.device_kind, devices.memory_limit(device))
            for kind in ("cpu", "gpu", "tpu")
            for number, device in enumerate(devices.of_kind(kind, setup))
        ]

    def missing_ops(
        self, program: Program, feeds: Iterable[str], fetches: Iterable[str]
    ) -> set[str]:
        plans, host = Plans(program.module), Host("numpy", program.module.producer)
        runs = (feeds, fetches), (program.assets, [_target(n) for n in program.initializers])
        return {op for run in runs for op in Step(plans, *run, host, Policy()).missing_ops()}

    def open(self, program: Program, setup: Setup) -> XlaSession:
        setup = devices.started(setup, program)
        return XlaSession(program, setup, self.devices(setup))


def _target(name: str) -> str:
    return "^" + name.removeprefix("^")


class XlaSession(Session):
    def __init__(
        self, program: Program, setup: Setup, present: list[Device], host: str = "numpy"
    ) -> None:
        self._placement, self._setup = Placement(setup, present), setup
        self._layout = devices.Layout(program.module, setup, present, self._placement)
        self.device = self._layout.here
        self._spreads: dict[Step, Spread] = {}
        self.plans = Plans(program.module)
        self.host = Host(host, program.module.producer)
        self._op_by_op: set[Step] = set()
        main = program.module.main.nodes
        self._handles = {n: h for n, h in self.plans.handles.items() if main.get(n.name) is n}
        self._saved = {h.name: n.name for n, h in self._handles.items() if n.name in program.saved}
        self._program = program
        self._homes = {h.name: self._layout.home(n) for n, h in reversed(self._handles.items())}
        """Of the entries of the state."""
        self._state: dict[str, Operand] = {ENTROPY: self._layout.entropy()}
        self._weights: dict[str, Operand] = {}
        self._steps: dict[Any, tuple[Step, dict[str, Operand]]] = {}
        self._programs: dict[Any, tuple[Any, int]] = {}
        self._cancelled: threading.Event | None = None
        self._lock = threading.Lock()
        self._peak = 0
        targets = list(map(_target, program.initializers))
        self._step(tuple(program.assets), tuple(targets), weights=False)
        for target in targets:
            self.run(program.assets, [target])

    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        cancelled: threading.Event | None = None,
    ) -> list[Any]:
        with self._lock, wide_types(), jax.default_device(self.device):
            self._cancelled = cancelled
            step, weights = self._step(tuple(feeds), tuple(fetches))
            arrays = list(map(self._fed, step.plan.parameters, feeds.values()))
            state = {name: x for name in step.variables if (x := self.value(name)) is not None}
            state |= {k: self._state.get(k, START) for k in (*step.counters, ENTROPY)}
            try:
                outcome = jax.block_until_ready(self._execute(step, arrays, state, weights))
                jax.effects_barrier()
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if self._setup.hosts is not None and "Gloo" in str(error):
                    raise PeerError(
                        f"another process has stopped or fallen silent: {error}"
                    ) from None
                if not isinstance(error, jax.errors.JaxRuntimeError):
                    raise
                raise RunError(f"XLA failed: {error}") from None
            if self._is_cancelled():
                raise CancelledError
            if number := int(outcome.changes.pop(FAILURE, 0)):
                raise step.context.failure(number)
            self._state |= {k: self._kept(k, x) for k, x in outcome.changes.items()}
            fed = dict(zip(step.plan.parameters, arrays, strict=True))  # XLA would copy these.
            results = map(self._placed, map(fed.get, step.plan.results, outcome.results))
            return [next(results) if isinstance(item, Value) else None for item in step.fetched]

    def _is_cancelled(self) -> bool:
        return self._cancelled is not None and self._cancelled.is_set()

    def _step(
        self, feeds: tuple[str, ...], fetches: tuple[str, ...], weights: bool = True
    ) -> tuple[Step, dict[str, Operand]]:
        if (feeds, fetches) in self._steps:
            return self._steps[feeds, fetches]
        step = Step(
            self.plans,
            feeds,
            fetches,
            self.host,
            Policy(is_cancelled=self._is_cancelled, mesh=self._layout.mesh),
        )
        step.require_runnable()
        if homes := self._layout.spread(step):
            self._homes |= {step.names[n]: homes[n] for n in homes if isinstance(n.op, Sample)}
            self._spreads[step] = Spread(step, homes, self._homes, self.device)
        if not weights:
            return step, {}
        large = step.constants(lambda t: t.size > _MAX_COMPILED_IN_ELEMENTS and not t.is_compact)
        self._weights |= {k: self._placed(x) for k, x in large.items() if k not in self._weights}
        ends = (*step.plan.parameters, *step.plan.results)
        kinds = [*(v.dtype for v in ends), *(n.op.attr("dtype") for n in step.variables.values())]
        if any(dtype.kind in ("string", "opaque", "quantized") for dtype in kinds):
            self._op_by_op.add(step)
        self._steps[feeds, fetches] = step, {name: self._weights[name] for name in large}
        return self._steps[feeds, fetches]

    def _execute(
        self,
        step: Step,
        feeds: list[Operand],
        state: dict[str, Operand],
        weights: dict[str, Operand],
    ) -> Outcome:
        def compiled(*arguments: Any) -> Outcome:
            fixed, free = arguments[:2], arguments[2:]
            arrays, structure = jax.tree.flatten(free)
            key = step, fixed, structure, *((x.shape, x.dtype) for x in arrays)
            if key not in self._programs:
                program = step.jitted.lower(*arguments).compile()
                use: Any = program.memory_analysis()
                needs = use.temp_size_in_bytes + use.output_size_in_bytes if use else 0
                self._programs[key] = program, needs
            program, needs = self._programs[key]
            self._peak = max(self._peak, self._held() + needs + sum(x.nbytes for x in feeds))
            outcome: Outcome = program(*free)
            return outcome

        if step in self._spreads and step not in self._op_by_op:
            try:
                kept = {k: self._kept(k, x) if x is START else x for k, x in state.items()}
                return self._spreads[step].run(feeds, kept, weights)
            except NeedsValueError:
                del self._spreads[step]
        if self._setup.hosts is not None and self._layout.mesh is None:
            raise RunError("in many processes, no shape may depend on values, and none be a string")
        state = {
            name: x if self._homes.get(name) is None else self._placed(x)
            for name, x in state.items()
        }
        if step not in self._op_by_op:
            try:
                return step.specialized(compiled, feeds, state, weights)
            except NeedsValueError:
                self._op_by_op.add(step)
        try:
            return step.evaluate(feeds, state, weights)
        except NeedsValueError as error:
            raise RunError(f"node {error.node and error.node.name!r}: {error}") from None

    def _placed(self, x: Operand) -> Operand:
        if is_static(x) and (x.dtype == object or x.dtype.names):
            return np.asarray(x)
        return jax.device_put(x, self._layout.everywhere)

    def _kept(self, name: str, x: Operand) -> Operand:
        """An entry of the state, on its own device. Of another process's, just the shape."""
        home = self._homes.get(name)
        if home is None or x.dtype == object:
            return self._placed(x)
        if not links.is_local(home):
            return jax.ShapeDtypeStruct(x.shape, x.dtype)
        return (
            x
            if isinstance(x, jax.Array) and x.committed and x.device == home
            else jax.device_put(x, home)
        )

    def _fed(self, value: Value, x: Any) -> Operand:
        if not isinstance(x, np.ndarray | jax.Array) and hasattr(x, "__dlpack__"):
            x = jax.dlpack.from_dlpack(x)
        elif not isinstance(x, jax.Array):
            x = np.asarray(x, object if value.dtype.kind == "string" else None)
        if value.dtype.numpy is not None and x.dtype != value.dtype.numpy:
            raise InputError(f"{value!r} takes {value.dtype.numpy}, but it is fed {x.dtype}")
        return self._placed(x)

    def value(self, variable: str) -> Operand:
        """None if it is not initialized. The checkpoint is read only when it is needed."""
        if variable not in self._state and variable in self._saved:
            with wide_types():
                self._state[variable] = self._kept(
                    variable, self._program.saved[self._saved[variable]]
                )
        return self._state.get(variable)

    def variables(self) -> dict[str, Array]:
        values = {node.name: self.value(handle.name) for node, handle in self._handles.items()}
        return {name: np.asarray(x) for name, x in values.items() if is_known(x)}

    def _held(self) -> int:
        return sum(
            x.nbytes for x in (*self._state.values(), *self._weights.values()) if is_known(x)
        )

    def memory(self) -> MemoryStats:
        """The CPU has no allocator to ask, so there the compiler's own figures serve."""
        if stats := self.device.memory_stats():
            return MemoryStats(stats["bytes_in_use"], stats["peak_bytes_in_use"])
        return MemoryStats(self._held(), max(self._peak, self._held()))

    def close(self) -> None:
        self.host.close()
        for held in self._state, self._weights, self._steps, self._programs, self._spreads:
            held.clear()
