"""Runs jobs on a Dask cluster whose workers see the same files under the same paths."""

from __future__ import annotations

import contextlib
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graphwright.service.batch import work
from graphwright.service.batch.planning import BatchJob
from graphwright.service.batch.runners import Results
from graphwright.service.batch.work import JobOutcome, Status, Task
from graphwright.support.errors import GraphwrightError, InputError, OptimizationError
from graphwright.support.version import VERSION

_MUST_SHARE = "Workers must share this machine's files and paths."


def run(address: str, warn: Callable[[str], None], tasks: Sequence[Task]) -> Results:
    """Runs the tasks on the cluster. The scheduler hands a lost worker's jobs to the others."""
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
        batch, running = uuid.uuid4().hex, distributed.as_completed(loop=client.loop)
        numbers: dict[str, int] = {}

        def collect(future: Any) -> tuple[int, JobOutcome]:
            number = numbers[future.key]
            return number, _confirmed(tasks[number].job, _outcome(future))

        for number, task in enumerate(tasks):
            try:
                task = replace(task, inputs=work.input_digests(task.job))
            except (OSError, GraphwrightError) as error:
                yield number, JobOutcome(Status.FAILED, error=work.describe(error))
                continue
            numbers[key := f"graphwright-{batch}-{number}"] = number
            running.add(client.submit(_perform, task, VERSION, key=key))
            while running.has_ready():  # Hashing all the inputs takes a while.
                yield collect(next(running))
        yield from map(collect, running)


def _outcome(future: Any) -> JobOutcome:
    try:
        outcome: JobOutcome = future.result()
    except _import_dask().KilledWorker:
        return JobOutcome(Status.FAILED, error="every worker that took the job died")
    except Exception as error:
        return JobOutcome(Status.FAILED, error=f"on the cluster: {work.describe(error)}")
    return outcome


def _confirmed(job: BatchJob, outcome: JobOutcome) -> JobOutcome:
    """Fails a job whose output this machine does not see as the worker does."""
    if outcome.record is None or work.is_intact(job, outcome.record.output_digest):
        return outcome
    # NFS remembers that a name was missing until its folder is opened again.
    for folder in (*reversed(job.output.parents), job.output):
        with contextlib.suppress(OSError):
            os.scandir(folder).close()
    if work.is_intact(job, outcome.record.output_digest):
        return outcome
    seen = "sees other bytes there" if os.path.lexists(job.output) else "cannot see it"
    error = f"the worker has the output, but this machine {seen}. {_MUST_SHARE}"
    return JobOutcome(Status.FAILED, outcome.seconds, error=error)


def _import_dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'graphwright[dask]'") from None
    logging.getLogger("distributed").setLevel(logging.ERROR)
    return distributed


def _perform(task: Task, version: str) -> JobOutcome:
    if version != VERSION:
        cause = f"the worker has graphwright {VERSION}, not {version}"
        return JobOutcome(Status.FAILED, error=cause)
    if not task.job.input.exists():
        cause = f"the worker cannot see it. {_MUST_SHARE}"
        return JobOutcome(Status.FAILED, error=f"{task.job.input}: {cause}")
    return work.perform(task)
