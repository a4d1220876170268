"""How a run reaches other machines. Every address is given: none is ever looked up."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphwright.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Hosts:
    """A coordinator for the xla executor, or a cluster for the tensorflow executor."""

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
