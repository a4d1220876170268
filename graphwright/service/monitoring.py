"""What an operator sees: Prometheus metrics, and a line of JSON for each event."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import grpc
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from graphwright.protos.report_pb2 import Report
from graphwright.service.cache import Cache
from graphwright.service.streams import Stream
from graphwright.support.pool import WorkerPool

LOG_FORMAT_VERSION = 1
_BUCKETS = 0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 25, 100, 250, 1000


def log(event: str, **fields: Any) -> None:
    """Writes one event to standard error, as a line of JSON."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"format_version": LOG_FORMAT_VERSION, "time": now, "event": event, **fields})
    with suppress(OSError):  # A full disk or a closed pipe is no reason to fail a request.
        sys.stderr.write(line + "\n")
        sys.stderr.flush()


@dataclass
class Rpc:
    """One request, and what its log line will say."""

    method: str
    peer: str
    stream: Stream
    facts: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        """The time since the request arrived."""
        return time.monotonic() - self.started


class Monitor(Collector):
    """The server's metrics."""

    def __init__(self, pool: WorkerPool, cache: Cache | None) -> None:
        self._pool, self._cache = pool, cache
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)
        common: dict[str, Any] = {"namespace": "graphwright", "registry": self.registry}
        self._requests = prometheus.Counter(
            "requests", "Finished requests.", ["method", "status"], **common
        )
        self._request_seconds = prometheus.Histogram(
            "request_seconds", "Time from start to end.", ["method"], buckets=_BUCKETS, **common
        )
        self._pass_seconds = prometheus.Histogram(
            "pass_seconds", "Time in a pass, per request.", ["pass"], buckets=_BUCKETS, **common
        )
        self.cache_hits = prometheus.Counter("cache_hits", "Results found cached.", **common)
        self.cache_misses = prometheus.Counter("cache_misses", "Results not cached.", **common)

    def collect(self) -> Iterator[Metric]:
        pool, cached = self._pool, self._cache.size if self._cache else 0
        yield GaugeMetricFamily("graphwright_queue_depth", "Requests in line.", pool.waiting)
        yield GaugeMetricFamily("graphwright_workers_busy", "Workers with a task.", pool.busy)
        yield GaugeMetricFamily("graphwright_cache_bytes", "Size of the cached results.", cached)
        yield CounterMetricFamily("graphwright_workers_replaced", "Workers lost.", pool.replaced)

    def optimized(self, report: Report) -> None:
        """Records the time that each pass took."""
        for entry in report.passes:
            self._pass_seconds.labels(entry.name).observe(entry.seconds)

    def finished(self, call: Rpc, status: grpc.StatusCode) -> None:
        """Counts and logs a request that has ended."""
        self._requests.labels(call.method, status.name).inc()
        self._request_seconds.labels(call.method).observe(call.seconds)
        facts = {"seconds": round(call.seconds, 4), "peer": call.peer, **call.facts}
        log("request", method=call.method, status=status.name, **facts)
