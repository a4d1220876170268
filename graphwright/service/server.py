"""Starts the server, and drains it when it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import prometheus_client
import psutil
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from graphwright.protos import service_pb2
from graphwright.service import results
from graphwright.service.cache import Cache
from graphwright.service.cache_key import installed_software
from graphwright.service.handlers import MAX_MESSAGE_BYTES, Handlers
from graphwright.service.interceptor import Interceptor
from graphwright.service.monitoring import Monitor, log
from graphwright.service.security import Address, Credentials
from graphwright.service.streams import Stream
from graphwright.support import machine
from graphwright.support.errors import InputError, OptimizationError
from graphwright.support.pool import WorkerLimits, WorkerPool
from graphwright.support.version import VERSION

SERVICE = service_pb2.DESCRIPTOR.services_by_name["Optimizer"].full_name

_SPARE_THREADS = 8
"""For listings, refusals and the log, while the queue is full."""
_WORKERS_SHARE = 0.75
"""Of the memory, by default. The rest is for the server, and for growth between two samples."""
_MEMORY_FOR_A_WORKER = 2**29
"""By default there are no more workers than can have this much each."""
_SHUTDOWN_GRACE_SECONDS = 2
_ALLOCATOR_THRESHOLD_BYTES = 8 * 2**20
_GRPC_SETTINGS = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 60_000),  # A client that vanishes gives up its place.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),  # Clients may send keepalives as often as they like.
    # In a burst of calls gRPC would drop some at random, health checks among them.
    ("grpc.server.max_pending_requests", 2**20),
    ("grpc.server.max_pending_requests_hard_limit", 2**20),
]


@dataclass(frozen=True)
class ServerSettings:
    """The flags of `graphwright serve`."""

    listen: Address
    metrics: Address | None
    credentials: Credentials
    allow_unprotected: tuple[str, ...]
    workers: int | None
    queue: int
    worker_memory: int | None
    max_seconds: float
    stall_seconds: float
    max_upload: int
    cache: Path | None
    cache_size: int
    drain_seconds: float

    def __post_init__(self) -> None:
        safe = self.listen.is_loopback or self.credentials.protect_a_server
        if not safe and "service" not in self.allow_unprotected:
            raise InputError(
                f"{self.listen} is beyond loopback. Give --tls-cert and --tls-key, with a token or "
                "--tls-client-ca; or give --allow-unprotected service"
            )
        exposed = self.metrics and not self.metrics.is_loopback
        if exposed and "metrics" not in self.allow_unprotected:
            raise InputError(
                f"{self.metrics} is beyond loopback, and metrics are plain HTTP. "
                "Give --allow-unprotected metrics"
            )


def run(settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT, and then until the requests in progress have ended."""
    signals: list[int] = []  # A signal handler must take no lock, so this is no Event.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda received, _: signals.append(received))
    if sys.platform == "linux":  # Each connection is an open file, and the usual limit is 1,024.
        _, most_files = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (most_files, most_files))
    _keep_freed_chunks()
    asyncio.run(_serve(settings, signals))
    log("stopped")


def _keep_freed_chunks() -> None:
    """Keeps glibc from returning each chunk's memory to the system, only to fault it in again.

    Freeing one large block raises its thresholds for mapping and trimming; see mallopt(3).
    """
    bytes(_ALLOCATOR_THRESHOLD_BYTES)


async def _serve(settings: ServerSettings, signals: list[int]) -> None:
    tls, software = settings.credentials.for_server(), installed_software()
    cache = Cache(settings.cache, settings.cache_size, software) if settings.cache else None
    workers, limits = _pool_settings(settings)
    capacity = workers + settings.queue
    async with contextlib.AsyncExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(capacity + _SPARE_THREADS))
        pool = stack.enter_context(WorkerPool(workers, limits, [results.__name__]))
        monitor = Monitor(pool, cache)
        handlers = Handlers(pool, cache, monitor, capacity, settings.max_upload, software)
        interceptor = _interceptor(settings, handlers, monitor, threads)
        server, checks = await _assemble(interceptor)
        metrics = settings.metrics and stack.enter_context(_metrics(settings.metrics, monitor))
        address = _bind(server, settings.listen, tls)
        await server.start()
        stack.push_async_callback(_stop, server, interceptor)
        memory = min(limits.worker_memory, limits.total_memory)
        facts = {"workers": workers, "worker_memory": memory, "max_seconds": limits.seconds}
        log("listening", address=address, metrics=metrics, version=VERSION, **facts)
        while not signals:
            await asyncio.sleep(0.1)

        await checks.enter_graceful_shutdown()
        stopped = asyncio.create_task(server.stop(settings.drain_seconds))
        await asyncio.sleep(0)  # Now it refuses new calls.
        log("draining", requests=handlers.admitted)
        # Health watchers never hang up, so wait only for real work. A second signal ends the wait.
        while handlers.admitted and len(signals) == 1 and not stopped.done():
            await asyncio.sleep(0.05)


async def _stop(server: grpc.aio.Server, interceptor: Interceptor) -> None:
    await server.stop(_SHUTDOWN_GRACE_SECONDS)
    await asyncio.gather(*interceptor.calls)


def _pool_settings(settings: ServerSettings) -> tuple[int, WorkerLimits]:
    """Sizes the pool. Workers share their memory by default, as equal parts may be too small."""
    memory = int(machine.memory_bytes() * _WORKERS_SHARE)
    workers = settings.workers or max(1, min(machine.core_count(), memory // _MEMORY_FOR_A_WORKER))
    if settings.worker_memory is None:
        return workers, WorkerLimits(settings.max_seconds, total_memory=memory)
    return workers, WorkerLimits(settings.max_seconds, worker_memory=settings.worker_memory)


def _interceptor(
    settings: ServerSettings, handlers: Handlers, monitor: Monitor, threads: ThreadPoolExecutor
) -> Interceptor:
    methods = {
        f"/{SERVICE}/Optimize": handlers.optimize,
        f"/{SERVICE}/OptimizeStream": handlers.optimize_stream,
        f"/{SERVICE}/ListPasses": handlers.list_passes,
    }
    open_stream = functools.partial(
        Stream, stall_seconds=settings.stall_seconds, most_seconds=settings.max_seconds
    )
    return Interceptor(methods, settings.credentials, monitor, threads, open_stream)


async def _assemble(interceptor: Interceptor) -> tuple[grpc.aio.Server, health.aio.HealthServicer]:
    server = grpc.aio.server(interceptors=[interceptor], options=_GRPC_SETTINGS)
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server, checks


def _bind(server: grpc.aio.Server, address: Address, tls: grpc.ServerCredentials | None) -> str:
    try:
        text = str(address)
        port = server.add_secure_port(text, tls) if tls else server.add_insecure_port(text)
    except RuntimeError:
        raise OptimizationError(f"cannot listen on {address}. Is the port in use?") from None
    return str(Address(address.host, port))


@contextlib.contextmanager
def _metrics(address: Address, monitor: Monitor) -> Iterator[str]:
    try:
        http, _ = prometheus_client.start_http_server(address.port, address.host, monitor.registry)
    except OSError as error:
        raise OptimizationError(f"cannot listen on {address}: {error.strerror}") from None
    with http:
        try:
            yield str(Address(address.host, http.server_port))
        finally:
            http.shutdown()
