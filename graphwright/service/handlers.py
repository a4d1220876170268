"""What each RPC does. A handler reads encoded requests, yields responses, and raises to fail."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from graphwright.config.messages import options_from_proto
from graphwright.config.options import Options
from graphwright.formats import fingerprint
from graphwright.optimizer import custom
from graphwright.optimizer.catalog import BUILTINS
from graphwright.optimizer.plan import make_plan
from graphwright.protos import options_pb2
from graphwright.protos import service_pb2 as rpc
from graphwright.service import messages, results, transfer
from graphwright.service.cache import Cache
from graphwright.service.cache_key import is_complete
from graphwright.service.monitoring import Monitor, Rpc
from graphwright.support.errors import InputError, OptimizationError
from graphwright.support.pool import WorkerPool
from graphwright.support.version import VERSION

M = TypeVar("M", bound=Message)
Response = rpc.OptimizeStreamResponse
Responses: TypeAlias = Generator[Message, None, None]

MAX_MESSAGE_BYTES = 4 * 2**20
"""What gRPC's clients and servers accept by default."""


class QueueFullError(OptimizationError):
    """The server holds as many requests as it may."""


class Handlers:
    """The RPCs of the Optimizer service, and the admission of requests."""

    def __init__(
        self,
        pool: WorkerPool,
        cache: Cache | None,
        monitor: Monitor,
        most_requests: int,
        most_upload_bytes: int,
        software: list[str],
    ) -> None:
        self._software = software
        self._pool, self._cache, self._monitor = pool, cache, monitor
        self._most_requests, self._most_upload_bytes = most_requests, most_upload_bytes
        self._lock = threading.Lock()
        self.admitted = 0

    def optimize(self, call: Rpc, requests: Iterator[bytes]) -> Responses:
        """Handles `Optimize`, whose request and response are one message each."""
        request = _parse(rpc.OptimizeRequest, next(requests, b""))
        response, model = rpc.OptimizeResponse(), bytearray()
        items = self._optimize(call, request, [rpc.Chunk(data=request.model)], lambda _: None)
        with contextlib.closing(items):
            for item in items:
                model += item.chunk.data
                response.outcome.MergeFrom(item.outcome)
                # The fields' own tags and lengths take the last few bytes.
                if len(model) + response.ByteSize() > MAX_MESSAGE_BYTES - 8:
                    raise transfer.TooLargeError("the result passes 4 MiB; use OptimizeStream")
        response.model = bytes(model)
        yield response

    def optimize_stream(self, call: Rpc, requests: Iterator[bytes]) -> Responses:
        """Handles `OptimizeStream`."""

        def on_step(step: str) -> None:
            call.stream.offer(Response(step=messages.encodable(step)))

        parsed = (_parse(rpc.OptimizeStreamRequest, data) for data in requests)
        first = next(parsed, rpc.OptimizeStreamRequest())
        yield from self._optimize(call, first, _chunks(call, first, parsed), on_step)

    def list_passes(self, call: Rpc, requests: Iterator[bytes]) -> Responses:
        """Handles `ListPasses`."""
        request = _parse(rpc.ListPassesRequest, next(requests, b""))
        plan = make_plan(_options_of(request.options))
        response = rpc.ListPassesResponse(warnings=plan.warnings, version=VERSION)
        response.software.extend(self._software)
        installed = custom.names()
        for step in plan.steps:
            rounds = plan.runs_of(step)
            response.passes.add(name=step.name, rounds=rounds, aggressive=step.aggressive)
        planned = {step.name for step in plan.steps}
        for name in dict.fromkeys([*(b.name for b in BUILTINS), *installed]):
            if name not in planned:
                response.passes.add(name=name)
        for entry in response.passes:
            entry.custom = entry.name in installed
        yield response

    def _optimize(
        self,
        call: Rpc,
        request: rpc.OptimizeRequest | rpc.OptimizeStreamRequest,
        chunks: Iterable[rpc.Chunk],
        on_step: Callable[[str], None],
    ) -> Generator[Response, None, None]:
        options = _options_of(request.options)
        make_plan(options)  # An unknown pass is refused before the upload.
        with self._admission(), tempfile.TemporaryDirectory(prefix="graphwright-") as scratch:
            upload = transfer.receive(chunks, Path(scratch), self._most_upload_bytes)
            call.facts["bytes_received"] = upload.size
            sizes = transfer.ChunkSizes.after(upload.size, call.seconds)
            graph_only = isinstance(request, rpc.OptimizeStreamRequest) and request.graph_only
            work_item = results.WorkItem(upload, options, request.omit_costs, graph_only)
            # Warm-up requests are fitted to the result by the worker, and are no part of an entry.
            key = self._cache.key(work_item) if self._cache and not upload.warmup_requests else ""
            cached = self._look_up(key)
            with cached or self._compute(call, work_item, key, on_step) as result:
                outcome = results.read_outcome(result)
                outcome.cached = call.facts["cached"] = cached is not None
                call.facts["nodes_before"] = outcome.report.nodes_before
                call.facts["nodes_after"] = outcome.report.nodes_after
                for chunk in results.read_files(result, sizes):
                    if chunk.path == fingerprint.FILE and not options.freeze:
                        chunk.data += fingerprint.of_checkpoint(upload.checkpoint_index)
                    yield Response(chunk=chunk)
            is_whole = graph_only or options.is_for_onnx
            others = {} if is_whole else upload.returned(options.freeze)
            yield from (Response(chunk=chunk) for chunk in transfer.send(others, sizes))
            yield Response(outcome=outcome)

    @contextlib.contextmanager
    def _admission(self) -> Iterator[None]:
        """Holds a slot from upload to download, which bounds the scratch space too."""
        with self._lock:
            if self.admitted >= self._most_requests:
                raise QueueFullError("the queue is full; try again later")
            self.admitted += 1
        try:
            yield
        finally:
            with self._lock:
                self.admitted -= 1

    def _look_up(self, key: str) -> BinaryIO | None:
        if self._cache is None or not key:
            return None
        found = self._cache.open(key)
        (self._monitor.cache_hits if found else self._monitor.cache_misses).inc()
        return found

    def _compute(
        self, call: Rpc, work_item: results.WorkItem, key: str, on_step: Callable[[str], None]
    ) -> BinaryIO:
        target = work_item.upload.graph.with_name("result")
        self._pool.run(
            results.produce, work_item, target, wanted=call.stream.is_open, on_step=on_step
        )
        with target.open("rb") as stream:
            report = results.read_outcome(stream).report
        self._monitor.optimized(report)
        if self._cache and key and is_complete(report):
            try:
                self._cache.put(key, target)
            except OSError as error:
                call.facts["cache_error"] = str(error)
        return target.open("rb")


def _chunks(
    call: Rpc, first: rpc.OptimizeStreamRequest, rest: Iterator[rpc.OptimizeStreamRequest]
) -> Iterator[rpc.Chunk]:
    if first.HasField("chunk"):
        yield first.chunk
    for request in rest:
        if not request.HasField("chunk"):
            raise InputError("every message after the first must be a chunk")
        call.stream.progressed(len(request.chunk.data))
        yield request.chunk


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"the request is not a valid {kind.DESCRIPTOR.name}") from None


def _options_of(message: options_pb2.Options) -> Options:
    if message.HasField("calibration") or message.quantize not in ("", "off"):
        raise InputError(
            "a server reads no samples and runs no model, so it cannot calibrate; "
            "graphwright's own client does that on its side"
        )
    return options_from_proto(message)
