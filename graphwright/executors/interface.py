"""What every executor offers."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from graphwright.errors import InputError, RunError
from graphwright.executors.program import Program
from graphwright.ir import Array


class MissingOpsError(InputError):
    """Raised before anything runs."""

    def __init__(self, executor: str, ops: Iterable[str]) -> None:
        self.ops = sorted(set(ops))
        super().__init__(f"the {executor} executor lacks these ops: {', '.join(self.ops)}")


class CancelledError(RunError):
    pass


class Device(NamedTuple):
    kind: str
    """cpu, gpu or tpu."""
    number: int
    description: str = ""
    memory_bytes: int | None = None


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


class Executor(abc.ABC):
    name: str

    @abc.abstractmethod
    def devices(self, setup: Setup) -> list[Device]: ...

    @abc.abstractmethod
    def missing_ops(
        self, program: Program, feeds: Iterable[str], fetches: Iterable[str]
    ) -> set[str]:
        """Among all that these fetches and the initializers need, in functions too."""

    @abc.abstractmethod
    def start(self, program: Program, setup: Setup) -> Session: ...
