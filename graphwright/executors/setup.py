"""The machines and devices that a session runs on."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphwright.support.errors import InputError, check_choice

DEVICE_KINDS = ("cpu", "gpu", "tpu")
POLICIES = ("error", "warn", "silent")
MAX_COUNT = 1024


@dataclass(frozen=True, kw_only=True)
class Hosts:
    """A coordinator for the xla executor, or a cluster for the tensorflow executor.

    Every address is given: none is ever looked up.
    """

    coordinator: str | None = None
    """HOST:PORT, on which process 0 listens. All processes make the same calls and feeds."""
    num_processes: int | None = None
    process_id: int | None = None
    cluster: Mapping[str, Sequence[str]] | None = None
    """A cluster spec, from each job's name to the HOST:PORT of its running tasks."""
    timeout: float = 60
    """In seconds: how long to wait for a peer that is late, or has fallen silent."""

    def __post_init__(self) -> None:
        together = self.coordinator, self.num_processes, self.process_id
        if together.count(None) != (0 if self.cluster is None else 3):
            raise InputError(
                "give a coordinator, the number of processes and this one's id; or a cluster spec"
            )
        jobs = self.cluster if self.cluster is not None else {"": [self.coordinator]}
        is_spec = isinstance(jobs, Mapping) and jobs
        if not (is_spec and all(tasks and type(tasks) in (list, tuple) for tasks in jobs.values())):
            raise InputError('a cluster spec must be like {"worker": ["HOST:PORT", ...]}')
        for address in (address for tasks in jobs.values() for address in tasks):
            match = re.fullmatch(r"(?:\[[0-9a-fA-F:]+\]|[\w.-]+):([0-9]{1,5})", str(address))
            if match is None or not 0 < int(match[1]) < 2**16:
                raise InputError(f"{address!r} is not an address of the form HOST:PORT")
        if self.coordinator and self.process_id not in range(self.num_processes or 0):
            raise InputError(f"there is no process {self.process_id} among {self.num_processes}")
        if not 0 < self.timeout <= 86400:
            raise InputError(f"the timeout must be above 0 and at most a day, not {self.timeout}")


class Device(NamedTuple):
    """A device that an executor can run nodes on."""

    kind: str
    """cpu, gpu or tpu."""
    number: int
    description: str = ""
    memory_bytes: int | None = None

    @property
    def name(self) -> str:
        """Such as `cpu:0`."""
        return f"{self.kind}:{self.number}"


def logical_cpus(count: int) -> list[Device]:
    """Split the CPU into logical devices, which share its cores and memory."""
    import psutil

    description = f"{platform.machine()}, {os.cpu_count()} threads"
    return [Device("cpu", n, description, psutil.virtual_memory().total) for n in range(count)]


class MemoryStats(NamedTuple):
    """The memory that a session uses, as its executor counts it."""

    current_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class Setup:
    """How a session uses the machine."""

    device: str = "cpu"
    """The kind of device that unplaced nodes run on."""
    cpu_devices: int = 1
    """Into how many logical devices the CPU is split."""
    threads: int | None = None
    """For each device. None leaves it to the engine."""
    absent_device: str = "warn"
    """What placing a node on a device that is not there leads to: error, warn or silent."""
    log_placement: Callable[[str, str], None] | None = None
    """Called with the name of each node and of the device that runs it."""
    engine_optimizes: bool = True
    """Whether TensorFlow may run Grappler on the graph, as it does in production."""
    track_memory: bool = True
    """Whether `Session.memory` will be asked for the peak. Following it may slow a run."""
    hosts: Hosts | None = None

    def __post_init__(self) -> None:
        check_choice("device", self.device, DEVICE_KINDS)
        check_choice("policy for absent devices", self.absent_device, POLICIES)
        threads = 1 if self.threads is None else self.threads
        for what, count in ("CPU devices", self.cpu_devices), ("threads", threads):
            if type(count) is not int or not 1 <= count <= MAX_COUNT:
                raise InputError(f"the number of {what} must be 1 to {MAX_COUNT}, not {count!r}")
