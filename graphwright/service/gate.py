"""Stands between gRPC and the handlers: checks the token, turns errors into statuses, and logs."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from graphwright.errors import GraphwrightError, InputError, OptimizationError
from graphwright.service import pool
from graphwright.service.handlers import QueueFullError
from graphwright.service.monitoring import Call, Monitor
from graphwright.service.security import Credentials
from graphwright.service.transfer import TooLargeError

Handler: TypeAlias = Callable[[Call, Iterator[bytes]], Iterator[Message]]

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
    pool.MemoryLimitError: StatusCode.RESOURCE_EXHAUSTED,
    pool.WorkerDiedError: StatusCode.INTERNAL,
    OptimizationError: StatusCode.FAILED_PRECONDITION,
}
"""The first that fits."""


class Gate(grpc.ServerInterceptor):
    """On the wire, a unary call is a stream of one message. So every handler here is a stream of
    bytes, and can refuse a call before reading it, and a malformed message with a proper status."""

    def __init__(
        self, handlers: Mapping[str, Handler], credentials: Credentials, monitor: Monitor
    ) -> None:
        self._handlers, self._credentials, self._monitor = handlers, credentials, monitor

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        path = handler_call_details.method
        handler = self._handlers.get(path)
        method = path.rpartition("/")[2] if handler else "other"
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if not path.startswith(_OPEN_TO_ALL) and not self._credentials.accepts(str(authorization)):
            handler = _refuse
        if handler is None:
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(functools.partial(self._run, method, handler))

    def _run(
        self,
        method: str,
        handler: Handler,
        requests: Iterator[bytes],
        context: grpc.ServicerContext,
    ) -> Iterator[bytes]:
        call, status = Call(method, context), None
        try:
            for response in handler(call, requests):
                yield response.SerializeToString()
            status = StatusCode.OK
        except Exception as error:
            if context.is_active():
                status = _fail(call, error)
        finally:
            self._monitor.finished(call, status or _why_abandoned(call))


def _refuse(call: Call, requests: Iterator[bytes]) -> Iterator[Message]:
    raise _TokenError("the bearer token is missing or wrong")


def _fail(call: Call, error: Exception) -> StatusCode:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None)
    message = str(error)
    if status is None:
        status, message = StatusCode.INTERNAL, "the server failed; its log says why"
        call.facts["traceback"] = "".join(traceback.format_exception(error))
    details = message.encode(errors="backslashreplace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    call.facts["error"] = details
    call.context.set_code(status)
    call.context.set_details(details)
    return status


def _why_abandoned(call: Call) -> StatusCode:
    """A client hangs up at its deadline, which reached the server late and rounded up."""
    remaining = call.context.time_remaining()
    expired = remaining is not None and remaining < 0.1 + 0.03 * call.seconds
    return StatusCode.DEADLINE_EXCEEDED if expired else StatusCode.CANCELLED
