"""What every executor offers."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import platform
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from graphwright.errors import InputError, RunError, check_choice
from graphwright.executors.hosts import Hosts
from graphwright.executors.program import Program
from graphwright.formats import replicas
from graphwright.ir import Array

DEVICE_KINDS = ("cpu", "gpu", "tpu")
POLICIES = ("error", "warn", "silent")
MAX_COUNT = 1024


class MissingOpsError(InputError):
    """Raised before anything runs."""

    def __init__(self, executor: str, ops: Iterable[str]) -> None:
        self.ops = sorted(set(ops))
        super().__init__(f"the {executor} executor lacks these ops: {', '.join(self.ops)}")


class CancelledError(RunError):
    def __init__(self, message: str = "the run was cancelled") -> None:
        super().__init__(message)


class Device(NamedTuple):
    kind: str
    """cpu, gpu or tpu."""
    number: int
    description: str = ""
    memory_bytes: int | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.number}"


def logical_cpus(count: int) -> list[Device]:
    """They share the machine's cores and memory."""
    import psutil

    description = f"{platform.machine()}, {os.cpu_count()} threads"
    return [Device("cpu", n, description, psutil.virtual_memory().total) for n in range(count)]


def host_array(value: Any) -> Array:
    """An array of any library as NumPy's. One in the host's memory is not copied."""
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        # NumPy takes neither bfloat16 nor another device's memory through DLPack.
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
            return np.from_dlpack(value)
    return np.asarray(value)


class MemoryStats(NamedTuple):
    current_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class Setup:
    device: str = "cpu"
    """The kind of device that unplaced nodes run on."""
    cpu_devices: int = 1
    """Into how many logical devices the CPU is split."""
    threads: int | None = None
    """For each device. None leaves it to the engine."""
    absent_device: str = "warn"
    """What placing a node on a device that is not there leads to: error, warn or silent."""
    log_placement: Callable[[str, str], None] | None = None
    """Told the name of each node and of the device that runs it."""
    engine_optimizes: bool = True
    """Whether TensorFlow may run Grappler on the graph, as it does in production."""
    track_memory: bool = True
    """Whether `Session.memory` will be asked for the peak. Following it may slow a run."""

    hosts: Hosts | None = None

    def __post_init__(self) -> None:
        check_choice("device", self.device, DEVICE_KINDS)
        check_choice("policy for absent devices", self.absent_device, POLICIES)
        counts = {
            "CPU devices": self.cpu_devices,
            "threads": 1 if self.threads is None else self.threads,
        }
        for what, count in counts.items():
            if type(count) is not int or not 1 <= count <= MAX_COUNT:
                raise InputError(f"the number of {what} must be 1 to {MAX_COUNT}, not {count!r}")


class Session(abc.ABC):
    """A program with its variables restored and its initializers run. State lasts between runs."""

    @abc.abstractmethod
    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        cancelled: threading.Event | None = None,
    ) -> list[Any]:
        """Names are `node` or `node:0`. Fetching `^node`, or a node without outputs, gives None.

        Feeds are arrays of the right dtype, from any library that has DLPack. Results are the
        engine's own arrays, and are ready; strings are NumPy arrays of bytes objects.
        Raises `MissingOpsError`, `CancelledError`, or a `RunError` that names the node.
        """

    @abc.abstractmethod
    def variables(self) -> dict[str, Array]:
        """The initialized variables of the main graph, by node name."""

    @abc.abstractmethod
    def memory(self) -> MemoryStats: ...

    def close(self) -> None:  # noqa: B027 (most sessions hold only memory)
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Joined(Session):
    def __init__(self, session: Session, copies: Mapping[str, replicas.Copy]) -> None:
        self._session, self._copies = session, copies

    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        cancelled: threading.Event | None = None,
    ) -> list[Any]:
        return self._session.run(feeds, fetches, cancelled)

    def variables(self) -> dict[str, Array]:
        return replicas.joined(self._session.variables(), self._copies)

    def memory(self) -> MemoryStats:
        return self._session.memory()

    def close(self) -> None:
        self._session.close()


class Executor(abc.ABC):
    name: str

    @abc.abstractmethod
    def devices(self, setup: Setup) -> list[Device]: ...

    @abc.abstractmethod
    def missing_ops(
        self, program: Program, feeds: Iterable[str], fetches: Iterable[str]
    ) -> set[str]:
        """Among all that these fetches and the initializers need, in functions too."""

    def start(self, program: Program, setup: Setup) -> Session:
        """The copies of a variable in a lowered graph are restored, and shown, as the original."""
        copies = replicas.copies(program.module.main)
        if not copies:
            return self.open(program, setup)
        spread = dataclasses.replace(program, saved=replicas.Spread(program.saved, copies))
        spread.module = program.module
        return _Joined(self.open(spread, setup), copies)

    @abc.abstractmethod
    def open(self, program: Program, setup: Setup) -> Session: ...
