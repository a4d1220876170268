"""The xla executor. Each set of feeds and fetches becomes one compiled program."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from graphwright.analysis.program import Program
from graphwright.analysis.subgraph import Subgraph
from graphwright.executors.interface import CancelledError, Executable, Executor, ExecutorSession
from graphwright.executors.setup import Device, MemoryStats, Setup
from graphwright.executors.xla import devices, transfers
from graphwright.executors.xla.arrays import abstract, has_xla_type, is_known, is_static
from graphwright.executors.xla.host import HostRunner
from graphwright.executors.xla.lowerings.tapes import NESTING
from graphwright.executors.xla.multi_device import MultiDeviceStep
from graphwright.executors.xla.schedule import Schedules, with_whole_clusters
from graphwright.executors.xla.step import Inputs, StepResult, TracedStep
from graphwright.executors.xla.tracing import TraceOptions, lowering_of
from graphwright.executors.xla.values import ENTROPY, FAILURE, START, NeedsValueError, Operand
from graphwright.ir import Array, Node, Value, dtypes
from graphwright.ops.collectives import Collective
from graphwright.ops.random import Sample
from graphwright.ops.resource_keys import is_anonymous
from graphwright.support.errors import InputError, PeerError, RunError

_MAX_COMPILED_IN_ELEMENTS = 1024
"""Larger constants are arguments: XLA takes long over them, and would keep a copy."""


class XlaExecutor(Executor):
    """Compiles a program with JAX. Ops without a lowering run on the executor named `host`."""

    name = "xla"

    def __init__(self, host: str = "numpy", calls_back: bool = False) -> None:
        self.host, self._calls_back = host, calls_back

    def devices(self, setup: Setup) -> list[Device]:
        if setup.hosts is not None:
            devices.join_processes(setup.hosts, setup.cpu_devices)
        return [
            Device(kind, number, device.device_kind, devices.memory_limit(device))
            for kind in ("cpu", "gpu", "tpu")
            for number, device in enumerate(devices.of_kind(kind, setup))
        ]

    def unsupported(self, program: Program, subgraph: Subgraph) -> set[str]:
        host, lists = HostRunner(self.host, program.module.producer), set[str]()

        def supports(node: Node) -> bool:
            op = node.op
            element = op.attr("element_dtype")
            is_tape = element is dtypes.VARIANT and op.name in NESTING
            if element and not (has_xla_type(element) or is_tape):
                lists.add(f"{op.name} of {element}")
                return True
            is_lowered = isinstance(op, Collective) or lowering_of(op) is not None
            return is_lowered or not host.lacks(node, self._calls_back)

        return program.bodies.unsupported(with_whole_clusters(subgraph), supports) | lists

    def open(self, program: Program, setup: Setup) -> XlaSession:
        setup = devices.started(setup, program)
        return XlaSession(self, program, setup, self.devices(setup))


class XlaSession(ExecutorSession):
    """Holds the variables on the devices, and the compiled steps."""

    def __init__(
        self, executor: XlaExecutor, program: Program, setup: Setup, present: list[Device]
    ) -> None:
        super().__init__(executor, program)
        self._setup = setup
        self._assignment = devices.DeviceAssignment(program.module, setup, present)
        self.device = self._assignment.local_device
        self._multi_device: dict[TracedStep, MultiDeviceStep] = {}
        self.schedules = Schedules(program.bodies)
        self.host = HostRunner(executor.host, program.module.producer)
        self._op_by_op: set[TracedStep] = set()
        main = program.module.main.nodes
        self._handles = {n: h for n, h in self.schedules.handles.items() if main.get(n.name) is n}
        self._unread: dict[str, Callable[[], Array]] = {}
        locate = self._assignment.location
        self._locations = {h.name: locate(n) for n, h in reversed(self._handles.items())}
        """The device of each entry of the state."""
        self._state: dict[str, Operand] = {ENTROPY: self._assignment.entropy()}
        self._weights: dict[str, Operand] = {}
        self._programs: dict[Any, tuple[Any, int]] = {}
        self._cancelled: threading.Event | None = None
        self._peak = 0

    def write_variables(self, values: Mapping[str, Array]) -> None:
        for node, handle in self._handles.items():
            if node.name in values:
                self._state.pop(handle.name, None)
                self._unread[handle.name] = functools.partial(values.__getitem__, node.name)

    def compile(self, subgraph: Subgraph) -> Executable:
        options = TraceOptions(
            is_cancelled=self._is_cancelled, mesh=self._assignment.mesh, changes_tables=True
        )
        step = TracedStep(self.schedules, subgraph, self.host, options)
        if locations := self._assignment.split(step):
            random = (node for node in locations if isinstance(node.op, Sample))
            self._locations |= {step.names[node]: locations[node] for node in random}
            split = MultiDeviceStep(step, locations, self._locations, self.device)
            self._multi_device[step] = split
        large = step.constants(lambda t: t.size > _MAX_COMPILED_IN_ELEMENTS and not t.is_compact)
        with jax.enable_x64(True):
            self._weights |= {k: self._placed(large[k]) for k in large if k not in self._weights}
        kinds = [value.dtype for value in (*subgraph.feeds, *subgraph.results)]
        kinds += (node.op.attr("dtype") for node in step.variables.values())
        if not all(map(has_xla_type, kinds)):
            self._op_by_op.add(step)
        return functools.partial(self._run, step, {name: self._weights[name] for name in large})

    def _run(
        self,
        step: TracedStep,
        weights: dict[str, Operand],
        feeds: list[Any],
        cancelled: threading.Event | None,
    ) -> list[Any]:
        with jax.enable_x64(True), jax.default_device(self.device):
            self._cancelled = cancelled
            arrays = list(map(self._fed, step.schedule.parameters, feeds))
            state = {name: x for name in step.variables if (x := self.value(name)) is not None}
            state |= {k: self._state.get(k, START) for k in (*step.counters, ENTROPY)}
            try:
                outcome = jax.block_until_ready(self._execute(step, Inputs(arrays, state, weights)))
                jax.effects_barrier()
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if self._setup.hosts is not None and "Gloo" in str(error):
                    message = f"another process has stopped or fallen silent: {error}"
                    raise PeerError(message) from None
                if not isinstance(error, jax.errors.JaxRuntimeError):
                    raise
                raise RunError(f"XLA failed: {error}") from None
            if self._is_cancelled():
                raise CancelledError
            if number := int(outcome.changes.pop(FAILURE, 0)):
                raise step.context.failure(number)
            for name in (name for name, node in step.variables.items() if is_anonymous(node.op)):
                outcome.changes.pop(name, None)
            self._state |= {k: self._kept(k, x) for k, x in outcome.changes.items()}
            fed = dict(zip(step.schedule.parameters, arrays, strict=True))  # XLA would copy these.
            return list(map(self._placed, map(fed.get, step.schedule.results, outcome.results)))

    def _is_cancelled(self) -> bool:
        return self._cancelled is not None and self._cancelled.is_set()

    def _execute(self, step: TracedStep, inputs: Inputs) -> StepResult:
        def compiled(*arguments: Any) -> StepResult:
            fixed, free = arguments[:2], arguments[2:]
            arrays, structure = jax.tree.flatten(free)
            key = step, fixed, structure, *((x.shape, x.dtype) for x in arrays)
            if key not in self._programs:
                program = step.jitted.lower(*arguments).compile()
                use: Any = program.memory_analysis()
                needs = use.temp_size_in_bytes + use.output_size_in_bytes if use else 0
                self._programs[key] = program, needs
            program, needs = self._programs[key]
            self._peak = max(self._peak, self._held() + needs + sum(x.nbytes for x in inputs.feeds))
            outcome: StepResult = program(*free)
            return outcome

        if step in self._multi_device and step not in self._op_by_op:
            try:
                kept = {k: self._kept(k, x) if x is START else x for k, x in inputs.state.items()}
                return self._multi_device[step].run(inputs._replace(state=kept))
            except NeedsValueError:
                del self._multi_device[step]
        if self._setup.hosts is not None and self._assignment.mesh is None:
            raise RunError(
                "across processes, no shape may depend on values, and no value be a string"
            )
        placed = {k: self._placed(x) for k, x in inputs.state.items() if self._locations.get(k)}
        inputs = inputs._replace(state={**inputs.state, **placed})
        if step not in self._op_by_op:
            try:
                return step.specialized(compiled, inputs)
            except NeedsValueError:
                self._op_by_op.add(step)
        try:
            return step.evaluate(inputs)
        except NeedsValueError as error:
            raise RunError(error.explain("cannot run")) from None

    def _placed(self, x: Operand) -> Operand:
        if is_static(x) and (x.dtype == object or x.dtype.names):
            return np.asarray(x)
        return jax.device_put(x, self._assignment.everywhere)

    def _kept(self, name: str, x: Operand) -> Operand:
        """Put an entry of the state on its device. Of another process's, keep the shape."""
        location = self._locations.get(name)
        if location is None or x.dtype == object:
            return self._placed(x)
        if not transfers.is_local(location):
            return abstract(x)
        is_there = isinstance(x, jax.Array) and x.committed and x.device == location
        return x if is_there else jax.device_put(x, location)

    def _fed(self, value: Value, x: Any) -> Operand:
        if not isinstance(x, np.ndarray | jax.Array) and hasattr(x, "__dlpack__"):
            x = jax.dlpack.from_dlpack(x)
        elif not isinstance(x, jax.Array):
            x = np.asarray(x, object if value.dtype.kind == "string" else None)
        if value.dtype.numpy is not None and x.dtype != value.dtype.numpy:
            raise InputError(f"{value!r} takes {value.dtype.numpy}, but it is fed {x.dtype}")
        return self._placed(x)

    def value(self, variable: str) -> Operand:
        """Return a variable's value, if it has one. The checkpoint is read on first use."""
        if variable not in self._state and variable in self._unread:
            with jax.enable_x64(True):
                self._state[variable] = self._kept(variable, self._unread[variable]())
        return self._state.get(variable)

    def read_variables(self) -> dict[str, Array]:
        values = {node.name: self.value(handle.name) for node, handle in self._handles.items()}
        return {name: np.asarray(x) for name, x in values.items() if is_known(x)}

    def _held(self) -> int:
        held = *self._state.values(), *self._weights.values()
        return sum(x.nbytes for x in held if is_known(x))

    def memory(self) -> MemoryStats:
        """The CPU has no allocator to ask, so there the compiler's own figures serve."""
        if stats := self.device.memory_stats():
            return MemoryStats(stats["bytes_in_use"], stats["peak_bytes_in_use"])
        return MemoryStats(self._held(), max(self._peak, self._held()))

    def close(self) -> None:
        super().close()
        self.host.close()
        for held in self._state, self._weights, self._programs, self._multi_device:
            held.clear()
