"""Runs jobs through a service, and retries with backoff while its queue is full."""

from __future__ import annotations

import functools
import random
import threading
import time
from collections.abc import Mapping
from typing import Any

import grpc

from graphwright.config.options import Options
from graphwright.formats.model import Model
from graphwright.service import client
from graphwright.service.batch import work
from graphwright.service.batch.work import JobOutcome, Task
from graphwright.support.errors import OptimizationError
from graphwright.tools.result import Result

_PATIENCE_SECONDS = 600
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0


class Remote:
    """A connection to the service, shared by the batch's threads."""

    def __init__(self, server: Mapping[str, Any]) -> None:
        self._client = client.Client(**server)
        self._closed = threading.Event()
        self._software = functools.cache(lambda: client.server_software(self._client))

    def perform(self, task: Task) -> JobOutcome:
        """Does one job, unless it is up to date."""
        return work.perform(task, self._optimize, self._software)

    def close(self) -> None:
        """Cancels the requests and the retries in progress."""
        self._closed.set()
        self._client.close()

    def _optimize(self, model: Model, options: Options) -> Result:
        pause, deadline = _FIRST_PAUSE_SECONDS, time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return client.optimize_model(self._client, model, options)
            except OptimizationError as error:
                if not _is_queue_full(error.__cause__) or time.monotonic() > deadline:
                    raise
                if self._closed.wait(pause * random.uniform(0.5, 1)):
                    raise
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _is_queue_full(cause: BaseException | None) -> bool:
    """A model past the server's limits has the same status, but waiting would not help it."""
    return (
        isinstance(cause, grpc.RpcError)
        and cause.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        and "the queue is full" in (cause.details() or "")
    )
