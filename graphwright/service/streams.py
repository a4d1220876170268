"""The server's end of one call. Waiting for the client takes no thread, and has a time limit."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeAlias

import grpc

from graphwright.support.errors import OptimizationError
from graphwright.support.pool import TaskCancelledError

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_SLOWEST_BYTES_PER_SECOND = 1024
"""A transfer that is faster than this may take any time."""


class StalledError(OptimizationError):
    """The client has stopped sending or reading, or all but."""


class Stream:
    """Reads and writes one call's messages. Only time spent waiting for the client is limited."""

    def __init__(self, context: Context, stall_seconds: float, most_seconds: float) -> None:
        self._context = context
        self._stall_seconds, self._most_seconds = stall_seconds, most_seconds
        self._loop = asyncio.get_running_loop()
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._writing: asyncio.Task[None] | None = None
        self._idle_seconds = self._waited_seconds = 0.0
        self._bytes_moved = 0

    def is_open(self) -> bool:
        """Tells whether the client is still there."""
        return not self._closed.done()

    def close(self) -> None:
        """Ends every wait, on any thread, with a `TaskCancelledError`."""
        self._closed.set_result(None)

    def progressed(self, size: int) -> None:
        """Counts useful bytes. Only a message's reader can tell whether it held any."""
        self._bytes_moved += size
        if size:
            self._idle_seconds = 0.0

    async def read(self) -> bytes | None:
        """Returns the next message, or None once the client has sent its last."""
        message = await self._wait(_started(self._context.read()), "upload")
        return message if isinstance(message, bytes) else None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (message := await self.read()) is not None:
            yield message

    def __iter__(self) -> Iterator[bytes]:
        """Reads from a thread other than the event loop's."""
        return iter(
            lambda: asyncio.run_coroutine_threadsafe(self.read(), self._loop).result(), None
        )

    async def write(self, message: Any) -> None:
        """Sends a protobuf message, and returns when flow control has let it through."""
        data = message.SerializeToString()
        self._idle_seconds = 0.0
        await self.flush()
        self._start_writing(data)
        await self.flush()
        self.progressed(len(data))

    def offer(self, message: Any) -> None:
        """Sends a message from any thread without waiting, or drops it if the client is behind."""

        def send() -> None:
            if self.is_open() and (self._writing is None or self._writing.done()):
                self._start_writing(message.SerializeToString())

        self._loop.call_soon_threadsafe(send)

    async def flush(self) -> None:
        """Waits for the message that is on its way, if there is one."""
        if self._writing:
            await self._wait(self._writing, "download")

    def _start_writing(self, data: bytes) -> None:
        async def send(is_first: bool) -> None:
            # Apart, or gRPC sends the headers again with the status if this message is stuck.
            if is_first:
                await self._context.send_initial_metadata(())
            await self._context.write(data)

        self._writing = _started(send(self._writing is None))

    async def _wait(self, operation: asyncio.Task[Any], transfer: str) -> Any:
        until_stalled = self._stall_seconds - self._idle_seconds
        earned = self._bytes_moved / _SLOWEST_BYTES_PER_SECOND
        until_overdue = self._most_seconds + earned - self._waited_seconds
        timeout, start = min(until_stalled, until_overdue), time.monotonic()
        if timeout > 0 and not operation.done():
            either = operation, self._closed
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        waited = time.monotonic() - start
        self._idle_seconds += waited
        self._waited_seconds += waited
        if not self.is_open() or (operation.done() and operation.exception()):
            raise TaskCancelledError("the client has hung up")
        if operation.done():
            return operation.result()
        if until_stalled <= until_overdue:
            raise StalledError(
                f"the {transfer} made no progress for {self._stall_seconds:g} s "
                "(the server's --stall-seconds)"
            )
        raise StalledError(
            f"the {transfer} is slower than 1 KiB/s, and has passed the time limit of "
            f"{self._most_seconds:g} s (the server's --max-seconds)"
        )


def _started(operation: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Starts a read or a write, which gRPC cannot cancel. One given up fails when its call ends."""
    task = asyncio.create_task(operation)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task
