"""Worker processes that can be stopped in mid-task, and are replaced when they die."""

from __future__ import annotations

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from graphwright.support.errors import GraphwrightError, OptimizationError

T = TypeVar("T")

_POLL_SECONDS = 0.02
_STEP_SECONDS = 0.1
"""A step is passed on at most this often."""


class WorkerDiedError(OptimizationError):
    """The process ended before its task did."""


class MemoryLimitError(OptimizationError):
    """The task needed more memory than a worker may have."""


class TimeLimitError(OptimizationError):
    """The task needed more time than it may have."""


class TaskCancelledError(OptimizationError):
    """Nobody waits for the task any more."""


@dataclass(frozen=True)
class WorkerLimits:
    """The limits past which a task is stopped. Memory is resident memory, in bytes."""

    seconds: float = math.inf
    """In a worker. The wait for one does not count."""
    worker_memory: float = math.inf
    total_memory: float = math.inf
    """Of all workers together. The task that holds the most is the one to go."""


class WorkerPool(contextlib.AbstractContextManager["WorkerPool"]):
    """A pool of processes. Any thread may submit tasks, which are served in order of arrival."""

    def __init__(
        self, size: int, limits: WorkerLimits | None = None, preload: Sequence[str] = ()
    ) -> None:
        """Each worker imports the modules in `preload` while it waits for its first task."""
        self._limits, self._preload = limits or WorkerLimits(), tuple(preload)
        self._most_idle_memory = min(self._limits.worker_memory, self._limits.total_memory / size)
        self._changed = threading.Condition()
        self._idle = deque(_Worker(self._preload) for _ in range(size))
        self._busy: set[_Worker] = set()
        self._queue: deque[object] = deque()
        self._closed = False
        self.replaced = 0

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def waiting(self) -> int:
        """The number of tasks that wait for a worker."""
        return len(self._queue)

    @property
    def busy(self) -> int:
        """The number of workers that have a task."""
        return len(self._busy)

    def run(
        self,
        function: Callable[..., T],
        *arguments: Any,
        wanted: Callable[[], bool] = lambda: True,
        on_step: Callable[[str], None] = lambda _: None,
    ) -> T:
        """Calls `function(*arguments)` in a worker. Both, and the result, must be picklable.

        A `GraphwrightError` is raised again here. Any other failure is an `OptimizationError`.
        The task is stopped when `wanted` turns false. `on_step` gets what it tells `report_step`,
        and must not block, as the limits are checked on the same thread.
        """
        worker, reusable = self._take(wanted), False
        try:
            succeeded, value = self._watch(worker, (function, arguments), wanted, on_step)
            is_bloated = worker.measure() > self._most_idle_memory
            reusable = not isinstance(value, MemoryLimitError) and not is_bloated
        except (EOFError, OSError):
            raise WorkerDiedError(f"the worker process {worker.cause_of_death()}") from None
        finally:
            self._give_back(worker, reusable)
        if not succeeded:
            raise value
        result: T = value
        return result

    def close(self) -> None:
        """Stops every worker, busy or not."""
        with self._changed:
            self._closed = True
            for worker in [*self._idle, *self._busy]:
                worker.kill()
            self._changed.notify_all()

    def _watch(
        self,
        worker: _Worker,
        task: object,
        wanted: Callable[[], bool],
        on_step: Callable[[str], None],
    ) -> tuple[bool, Any]:
        start = time.monotonic()
        worker.pipe.send(task)
        step, next_step_at, next_check_at = None, 0.0, 0.0
        while True:
            if worker.pipe.poll(_POLL_SECONDS):
                message = worker.pipe.recv()
                if not isinstance(message, str):
                    return message  # type: ignore[no-any-return]
                step = message
            if (now := time.monotonic()) >= next_check_at:
                next_check_at = now + _POLL_SECONDS
                self._check_wanted(wanted)
                self._check_limits(worker, now - start)
            if step is not None and now >= next_step_at:
                on_step(step)
                step, next_step_at = None, now + _STEP_SECONDS

    def _check_wanted(self, wanted: Callable[[], bool]) -> None:
        if self._closed or not wanted():
            raise TaskCancelledError("the work was cancelled")

    def _check_limits(self, worker: _Worker, seconds: float) -> None:
        limits, held = self._limits, worker.measure()
        if seconds > limits.seconds:
            raise TimeLimitError(f"the work passed the time limit of {limits.seconds:g} s")
        if held > limits.worker_memory:
            limit = f"{limits.worker_memory:,} bytes"
            raise MemoryLimitError(f"the work passed a worker's memory limit of {limit}")
        with self._changed:
            total = sum(other.memory for other in (*self._idle, *self._busy))
            if total > limits.total_memory and all(held >= other.memory for other in self._busy):
                raise MemoryLimitError(
                    f"the work held {held:,} bytes, the most of any, when the workers together "
                    f"passed their memory limit of {limits.total_memory:,} bytes"
                )

    def _take(self, wanted: Callable[[], bool]) -> _Worker:
        with self._changed:
            self._queue.append(ticket := object())
            try:
                self._check_wanted(wanted)
                while not (self._idle and self._queue[0] is ticket):
                    self._changed.wait(_POLL_SECONDS * 5)
                    self._check_wanted(wanted)
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
            if not self._idle[0].is_alive():
                self._idle[0] = self._replacement(self._idle[0])
            self._busy.add(worker := self._idle.popleft())
            return worker

    def _give_back(self, worker: _Worker, reusable: bool) -> None:
        with self._changed:
            self._busy.remove(worker)
            self._idle.append(worker)  # Should no process start now, `_take` tries again.
            self._changed.notify_all()
            if not reusable and not self._closed:
                self._idle[-1] = self._replacement(worker)

    def _replacement(self, worker: _Worker) -> _Worker:
        worker.kill()
        self.replaced += 1
        return _Worker(self._preload)


class _Worker:
    def __init__(self, preload: Sequence[str]) -> None:
        context = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork.
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, preload))
        self._process.start()
        theirs.close()
        self.memory = 0
        """As it was last measured."""

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def measure(self) -> int:
        with contextlib.suppress(psutil.Error):
            self.memory = psutil.Process(self._process.pid).memory_info().rss
        return self.memory

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def cause_of_death(self) -> str:
        self._process.join(1)
        code = self._process.exitcode
        if code is None:
            return "stopped answering"
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


_parent: Connection | None = None


def report_step(step: str) -> None:
    """Tells the pool what the running task is doing. Outside a worker, it does nothing."""
    if _parent is not None:
        _parent.send(step)


def _work(pipe: Connection, preload: Sequence[str]) -> None:
    global _parent
    _parent = pipe
    # Terminals and service managers signal the whole group. The parent decides when work ends.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # Should Linux run out of memory first, it kills a worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for name in preload:
        importlib.import_module(name)
    gc.freeze()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send(_attempt(*pipe.recv()))
            gc.collect()


def _attempt(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[bool, Any]:
    try:
        return True, function(*arguments)
    except GraphwrightError as error:
        return False, error
    except MemoryError:
        return False, MemoryLimitError("there is not enough memory for this model")
    except Exception as error:
        return False, OptimizationError(f"the work failed with {type(error).__name__}: {error}")


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
