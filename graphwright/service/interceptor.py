"""Stands between gRPC and the handlers: checks the token, turns errors into statuses, and logs.

Calls live on the event loop, which never blocks, so no number of them can starve health checks.
Only the handlers' own work runs on threads.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import traceback
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from graphwright.service.handlers import QueueFullError
from graphwright.service.monitoring import Monitor, Rpc
from graphwright.service.security import Credentials
from graphwright.service.streams import Context, StalledError, Stream
from graphwright.service.transfer import TooLargeError
from graphwright.support import pool
from graphwright.support.errors import GraphwrightError, InputError, OptimizationError

Handler: TypeAlias = Callable[[Rpc, Iterator[bytes]], Generator[Message, None, None]]
_Answer: TypeAlias = Callable[[Rpc], Awaitable[None]]

_OPEN_TO_ALL = "/grpc.health.v1.Health/"
"""Load balancers rarely hold a token."""
_MAX_DETAIL_BYTES = 2000
"""Escaped, it must still fit in gRPC's 8 KiB of headers."""


class _TokenError(GraphwrightError):
    pass


_STATUSES = {
    _TokenError: StatusCode.UNAUTHENTICATED,
    InputError: StatusCode.INVALID_ARGUMENT,
    QueueFullError: StatusCode.RESOURCE_EXHAUSTED,
    TooLargeError: StatusCode.RESOURCE_EXHAUSTED,
    StalledError: StatusCode.DEADLINE_EXCEEDED,
    pool.TimeLimitError: StatusCode.DEADLINE_EXCEEDED,
    pool.MemoryLimitError: StatusCode.RESOURCE_EXHAUSTED,
    pool.WorkerDiedError: StatusCode.INTERNAL,
    OptimizationError: StatusCode.FAILED_PRECONDITION,
}
"""The first that fits."""


class Interceptor(grpc.aio.ServerInterceptor):
    """Serves every method as a stream of bytes, as a unary call is a stream of one message.

    So a handler can refuse a call before reading it, and a malformed message with a proper status.
    """

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        credentials: Credentials,
        monitor: Monitor,
        threads: Executor,
        open_stream: Callable[[Context], Stream],
    ) -> None:
        self._handlers, self._credentials, self._monitor = handlers, credentials, monitor
        self._threads, self._open_stream = threads, open_stream
        self.calls: set[asyncio.Task[None]] = set()
        """Those in progress or still cleaning up, health checks and reflection aside."""

    async def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        path = handler_call_details.method
        handler = self._handlers.get(path)
        method = path.rpartition("/")[2] if handler else "other"
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if not path.startswith(_OPEN_TO_ALL) and not self._credentials.accepts(str(authorization)):
            behavior = functools.partial(self._run, method, _refuse)
        elif handler:
            behavior = functools.partial(self._run, method, functools.partial(self._relay, handler))
        elif standard := await continuation(handler_call_details):
            behavior = functools.partial(self._run_standard, standard)
        else:
            return None
        return grpc.stream_stream_rpc_method_handler(behavior)

    async def _run(self, method: str, answer: _Answer, _: object, context: Context) -> None:
        """Runs a call. If the client hangs up, gRPC cancels this, but the work still cleans up."""
        call = Rpc(method, context.peer(), self._open_stream(context))
        self.calls.add(task := asyncio.create_task(self._conclude(answer, call, context)))
        task.add_done_callback(self.calls.remove)
        with contextlib.closing(call.stream):
            await asyncio.shield(task)

    async def _conclude(self, answer: _Answer, call: Rpc, context: Context) -> None:
        status = None
        try:
            await answer(call)
            status = StatusCode.OK
        except Exception as error:
            if call.stream.is_open() and not isinstance(error, pool.TaskCancelledError):
                status = _fail(context, error, call.facts)
        status = status or _why_abandoned(context, call.seconds)
        context.set_code(status)
        await self._on_thread(self._monitor.finished, call, status)  # The log may block.
        with contextlib.suppress(StalledError, pool.TaskCancelledError):
            await call.stream.flush()  # The status must not overtake a step.

    async def _relay(self, handler: Handler, call: Rpc) -> None:
        """Runs the handler on a thread from one response to the next, and sends each."""
        stream = call.stream
        first = await stream.read()
        stream.progressed(len(first or b""))
        responses = handler(call, iter(()) if first is None else itertools.chain([first], stream))
        upcoming = self._on_thread(next, responses, None)
        try:
            while (response := await upcoming) is not None:
                upcoming = self._on_thread(next, responses, None)
                await stream.write(response)
        finally:
            await asyncio.gather(upcoming, return_exceptions=True)
            await self._on_thread(responses.close)

    async def _run_standard(self, handler: Any, _: object, context: Context) -> None:
        """Gives a method of gRPC's health or reflection service the same limits on waiting."""
        stream = self._open_stream(context)
        try:
            if handler.stream_stream:
                requests = (handler.request_deserializer(data) async for data in stream)
                async for response in handler.stream_stream(requests, context):
                    await stream.write(response)
                return
            request = handler.request_deserializer(await stream.read() or b"")
            if handler.unary_unary:
                await stream.write(await handler.unary_unary(request, context))
            else:  # Health's Watch, which uses nothing of its context but `write`.
                await handler.unary_stream(request, stream)
        except DecodeError:
            _fail(context, InputError("the request is not a valid message"), {})
        except (StalledError, pool.TaskCancelledError) as error:
            _fail(context, error, {})

    def _on_thread(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._threads.submit(function, *arguments))


async def _refuse(call: Rpc) -> None:
    raise _TokenError("the bearer token is missing or wrong")


def _fail(context: Context, error: Exception, facts: dict[str, Any]) -> StatusCode:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None)
    message = str(error)
    if status is None:
        status, message = StatusCode.INTERNAL, "the server failed; its log says why"
        facts["traceback"] = "".join(traceback.format_exception(error))
    details = message.encode(errors="backslashreplace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    facts["error"] = details
    context.set_code(status)
    context.set_details(details)
    return status


def _why_abandoned(context: Context, seconds: float) -> StatusCode:
    """Tells a deadline from a cancellation. The deadline reached the server late, rounded up."""
    remaining = context.time_remaining()
    expired = remaining is not None and remaining < 0.1 + 0.03 * seconds
    return StatusCode.DEADLINE_EXCEEDED if expired else StatusCode.CANCELLED
