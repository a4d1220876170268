"""Runs jobs on this machine: in worker processes, or as requests to a service."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeAlias

from graphwright.service.batch import work
from graphwright.service.batch.work import JobOutcome, Status, Task
from graphwright.support.errors import GraphwrightError
from graphwright.support.machine import core_count
from graphwright.support.pool import WorkerPool

Results: TypeAlias = Generator[tuple[int, JobOutcome], None, None]
"""Each task's index and outcome, as the tasks end. Closing it stops those that remain."""
Runner: TypeAlias = Callable[[Sequence[Task]], Results]

_REQUESTS_AT_ONCE = 4


def on_processes(workers: int | None, tasks: Sequence[Task]) -> Results:
    """Runs the tasks in a pool of worker processes."""
    size = min(workers or core_count(), len(tasks))

    def perform(task: Task) -> JobOutcome:
        try:
            return pool.run(work.perform, task)
        except GraphwrightError as error:
            return JobOutcome(Status.FAILED, error=str(error))

    with WorkerPool(size, preload=[work.__name__]) as pool:
        yield from _on_threads(perform, tasks, size, abort=pool.close)


def on_server(server: Mapping[str, Any], workers: int | None, tasks: Sequence[Task]) -> Results:
    """Runs the tasks as concurrent requests to a service."""
    from graphwright.service.batch.remote import Remote

    with contextlib.closing(Remote(server)) as remote:
        yield from _on_threads(remote.perform, tasks, workers or _REQUESTS_AT_ONCE, remote.close)


def _on_threads(
    perform: Callable[[Task], JobOutcome],
    tasks: Sequence[Task],
    size: int,
    abort: Callable[[], None],
) -> Results:
    with ThreadPoolExecutor(size) as threads:
        try:
            numbers = {threads.submit(perform, task): number for number, task in enumerate(tasks)}
            for future in as_completed(numbers):
                yield numbers[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            abort()
