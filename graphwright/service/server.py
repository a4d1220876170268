"""A server's life: start, listen, drain."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from graphwright.errors import InputError, OptimizationError
from graphwright.protos import service_pb2
from graphwright.service import results
from graphwright.service.cache import Cache
from graphwright.service.gate import Gate
from graphwright.service.handlers import MAX_MESSAGE_BYTES, Handlers
from graphwright.service.monitoring import Monitor, log
from graphwright.service.pool import WorkerPool
from graphwright.service.security import Address, Credentials
from graphwright.version import VERSION

SERVICE = service_pb2.DESCRIPTOR.services_by_name["Optimizer"].full_name

_SPARE_THREADS = 32
"""For health checks, listings and refusals, while the queue is full."""
_LAST_WORDS_SECONDS = 2
_GRPC_SETTINGS = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 60_000),  # A client that vanishes gives up its place.
]


@dataclass(frozen=True)
class Settings:
    """The flags of `graphwright serve`."""

    listen: Address
    metrics: Address | None
    credentials: Credentials
    allow_unprotected: tuple[str, ...]
    workers: int
    queue: int
    worker_memory: int | None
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


def run(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT, when the requests in progress have ended."""
    signals: list[int] = []  # A signal handler must take no lock, so this is no Event.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda received, _: signals.append(received))
    tls = settings.credentials.for_server()
    cache = Cache(settings.cache, settings.cache_size) if settings.cache else None
    places = settings.workers + settings.queue
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(places + _SPARE_THREADS))
        pool = WorkerPool(settings.workers, settings.worker_memory, [results.__name__])
        monitor = Monitor(stack.enter_context(pool), cache)
        handlers = Handlers(pool, cache, monitor, places, settings.max_upload)
        server, checks = _assemble(threads, handlers, settings.credentials, monitor)
        metrics = settings.metrics and stack.enter_context(_metrics(settings.metrics, monitor))
        address = _bind(server, settings.listen, tls)
        server.start()
        stack.callback(lambda: server.stop(_LAST_WORDS_SECONDS).wait())
        log("listening", address=address, metrics=metrics, version=VERSION)
        while not signals:
            time.sleep(0.1)

        checks.enter_graceful_shutdown()
        stopped = server.stop(settings.drain_seconds)
        log("draining", requests=handlers.admitted)
        # Health watchers never hang up, so wait only for real work. A second signal ends the wait.
        while handlers.admitted and len(signals) == 1 and not stopped.wait(0.05):
            pass
    log("stopped")


def _assemble(
    threads: ThreadPoolExecutor, handlers: Handlers, credentials: Credentials, monitor: Monitor
) -> tuple[grpc.Server, health.HealthServicer]:
    methods = {
        f"/{SERVICE}/Optimize": handlers.optimize,
        f"/{SERVICE}/OptimizeStream": handlers.optimize_stream,
        f"/{SERVICE}/ListPasses": handlers.list_passes,
    }
    gate = Gate(methods, credentials, monitor)
    server = grpc.server(threads, interceptors=[gate], options=_GRPC_SETTINGS)
    checks = health.HealthServicer()
    checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server, checks


def _bind(server: grpc.Server, address: Address, tls: grpc.ServerCredentials | None) -> str:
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
