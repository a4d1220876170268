"""Runs jobs on a Dask cluster whose workers see the same files under the same paths."""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from graphwright.batch import work
from graphwright.batch.runners import Results
from graphwright.batch.work import Outcome, Status, Task
from graphwright.errors import InputError, OptimizationError
from graphwright.version import VERSION


def run(address: str, warn: Callable[[str], None], tasks: Sequence[Task]) -> Results:
    """The scheduler hands a lost worker's jobs to the others."""
    distributed = _import_dask()
    try:
        client = distributed.Client(address, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"--scheduler {address}: {error}") from None
    except OSError as error:
        raise OptimizationError(f"cannot reach the Dask scheduler: {error}") from None
    with contextlib.closing(client):
        if not client.nthreads():
            warn(f"the scheduler at {address} has no worker; waiting for one")
        batch = uuid.uuid4().hex
        numbers = {f"graphwright-{batch}-{number}": number for number in range(len(tasks))}
        futures = client.map(_perform, tasks, key=list(numbers), version=VERSION)
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except distributed.KilledWorker:
                outcome = Outcome(Status.FAILED, error="every worker that took the job died")
            except Exception as error:
                outcome = Outcome(Status.FAILED, error=f"on the cluster: {work.describe(error)}")
            yield numbers[future.key], outcome


def _import_dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'graphwright[dask]'") from None
    logging.getLogger("distributed").setLevel(logging.ERROR)
    return distributed


def _perform(task: Task, version: str) -> Outcome:
    if version != VERSION:
        return Outcome(Status.FAILED, error=f"the worker has graphwright {VERSION}, not {version}")
    if not task.job.input.exists():
        cause = "the worker cannot see it. Workers must share this machine's files and paths."
        return Outcome(Status.FAILED, error=f"{task.job.input}: {cause}")
    return work.perform(task)
