"""Optimizes on a server, with the arguments, the errors and the result of a local run."""

from __future__ import annotations

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Unpack

import grpc

from graphwright import api
from graphwright.config.arguments import options_of
from graphwright.config.keywords import Arguments
from graphwright.config.messages import options_to_proto
from graphwright.config.options import Options
from graphwright.formats import checkpoints, loading, wire
from graphwright.formats.model import Model, Part
from graphwright.ir import Buffer
from graphwright.optimizer import costing, meta
from graphwright.passes.surgery import selection
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.protos.service_pb2 import Chunk, ListPassesRequest, OptimizeStreamRequest, Outcome
from graphwright.protos.service_pb2_grpc import OptimizerStub
from graphwright.service import messages, transfer
from graphwright.service.security import Address, Credentials, File
from graphwright.service.transfer import UNNAMED, ChunkSizes
from graphwright.support import mapping
from graphwright.support.errors import GraphwrightError, InputError, OptimizationError
from graphwright.tools.report.files import SideFiles
from graphwright.tools.result import Result
from graphwright.tools.verification import Check

_LONGEST_TIMEOUT_SECONDS = 10**8
"""A far longer one overflows in gRPC, and ends the call at once."""


class Client(AbstractContextManager["Client"]):
    """A connection to `graphwright serve`. Threads may share one.

    The arguments are the flags of `graphwright optimize --server`; see docs/service.md.
    """

    def __init__(
        self,
        address: str,
        *,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        token_file: File | None = None,
        timeout: float | None = None,
    ) -> None:
        self._address = Address.parse(address)
        self._files = {"tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key}
        self._files["token_file"] = token_file
        self._timeout = timeout and min(timeout, _LONGEST_TIMEOUT_SECONDS)
        credentials = Credentials.read(tls_cert, tls_key, tls_ca, token_file)
        token, local = credentials.token, self._address.is_loopback
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        settings = [
            ("grpc.enable_http_proxy", int(not local)),
            ("grpc.max_receive_message_length", -1),  # A report may list a great many fetches.
        ]
        if tls or tls_ca or tls_cert:
            self._channel = grpc.secure_channel(address, credentials.for_client(), settings)
        elif token and not local:
            raise InputError(f"{address}: without TLS, anyone on the way could read the token")
        else:
            self._channel = grpc.insecure_channel(address, settings)
        self._stub = OptimizerStub(self._channel)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the requests in progress. Results stay usable."""
        self._channel.close()

    def optimize(
        self,
        source: Any,
        config: Any = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        verify: bool | Check = False,
        report: str | os.PathLike[str] | None = None,
        **arguments: Unpack[Arguments],
    ) -> Result:
        """Optimize as `graphwright.optimize` does. A failed request is an `OptimizationError`."""
        options = options_of(config, arguments).using(
            inputs=api.check_of(verify).inputs, **self._files
        )
        model = loading.load(source).with_checkpoint(checkpoint)
        files = SideFiles.of(model, options, report, None)
        allows = api.check_of(verify).allow_side_effects
        result = optimize_model(self, model, options, omit_costs=True, allow_side_effects=allows)
        return api.reported(api.verified(model, result, options, verify), files)


def optimize_model(
    client: Client,
    model: Model,
    options: Options,
    progress: Callable[[str], None] = lambda _: None,
    omit_costs: bool = False,
    allow_side_effects: bool = False,
) -> Result:
    """Optimizes a loaded model on the server.

    A SavedModel's other files stay here, and `save` copies them; only freezing sends its variables.
    With `omit_costs`, the report's costs are computed here, if anyone reads them.
    """
    if options.calibration is not None:
        from graphwright.tools.calibration import calibrated

        def in_floats(plain: Options) -> meta.Optimized:
            return _optimized(client, model, plain, progress, omit_costs=True)[0]

        return calibrated(model, options, in_floats, progress, (), allow_side_effects)
    omit_costs |= options.freeze  # They are those of the model as it is packaged here.
    optimized, outcome, graph = _optimized(client, model, options, progress, omit_costs)
    if options.freeze and not options.is_for_onnx:
        optimized.package(options)
    encoded = graph if type(graph) is bytes else None
    result = _RemoteResult(optimized, options, model, outcome, encoded)
    if omit_costs:
        selected, options, _ = selection.select(model, options)
        costing.defer(result.report, selected, optimized.model, options)
    return result


def _optimized(
    client: Client,
    model: Model,
    options: Options,
    progress: Callable[[str], None],
    omit_costs: bool,
) -> tuple[meta.Optimized, Outcome, Buffer]:
    """Gives the server's result, which is not yet packaged, and the message that it came as."""
    opening = OptimizeStreamRequest(
        options=options_to_proto(options), omit_costs=omit_costs, graph_only=True
    )
    if options.freeze and checkpoints.files_apart(model):
        raise InputError(f"{model.origin}: a server takes no checkpoint but a SavedModel's own")
    files = transfer.checkpoint_in(model.folder) if options.freeze and model.folder else None
    for path in (files or {}).values():  # gRPC would only log an error in reading them.
        if not os.access(path, os.R_OK) or not path.is_file():
            raise InputError(f"{path}: it cannot be read")
    pieces = model.encode(model.kind)  # Before the call, where a long pause would be a stall.
    with tempfile.TemporaryFile() if options.freeze else io.BytesIO() as sink:
        outcome = _exchange(client, model, _requests(opening, pieces, files), progress, sink)
        graph = sink.getvalue() if isinstance(sink, io.BytesIO) else mapping.mapped(sink)
    received = Model.decode(model.kind, memoryview(graph), model.origin)
    kept_keys = tuple(map(os.fsdecode, outcome.kept_keys)) if options.freeze else None
    model_after = replace(model, parts=received.parts, kept_keys=kept_keys)
    return meta.Optimized(model_after, messages.report_from_proto(outcome.report)), outcome, graph


def server_software(client: Client) -> list[str]:
    """Asks the server for the versions of all that decides its results."""
    try:
        answer = client._stub.ListPasses(ListPassesRequest(), client._timeout, client._metadata)
    except grpc.RpcError as error:
        raise _explained(error, client._address, UNNAMED) from error
    return [f"graphwright {answer.version}", *answer.software]


def _requests(
    opening: OptimizeStreamRequest, pieces: wire.Chunks, files: dict[str, Path] | None
) -> Iterator[OptimizeStreamRequest]:
    yield opening
    name = "" if files is None else loading.SAVED_MODEL_FILES[0]
    sizes = ChunkSizes()
    for piece in pieces:
        for data in sizes.split(piece):
            yield OptimizeStreamRequest(chunk=Chunk(path=name, data=data))
    yield from (OptimizeStreamRequest(chunk=chunk) for chunk in transfer.send(files or {}, sizes))


def _exchange(
    client: Client,
    model: Model,
    requests: Iterator[OptimizeStreamRequest],
    progress: Callable[[str], None],
    graph: IO[bytes],
) -> Outcome:
    call = client._stub.OptimizeStream(requests, client._timeout, client._metadata)
    outcome = None
    try:
        for response in call:
            match response.WhichOneof("item"):
                case "step":
                    progress(response.step)
                case "chunk" if response.chunk.path in ("", loading.SAVED_MODEL_FILES[0]):
                    graph.write(response.chunk.data)
                case "outcome":
                    outcome = response.outcome
    except grpc.RpcError as error:
        raise _explained(error, client._address, model.origin) from error
    finally:
        call.cancel()
    if outcome is None or not outcome.HasField("report"):
        raise OptimizationError(f"{client._address}: the answer ended before its report")
    graph.flush()
    return outcome


def _explained(error: grpc.RpcError, address: Address, origin: str) -> GraphwrightError:
    status, message = error.code(), error.details() or ""
    if message.startswith(f"{UNNAMED}:"):
        message = origin + message.removeprefix(UNNAMED)
    if status is grpc.StatusCode.INVALID_ARGUMENT:
        return InputError(message)
    if status is grpc.StatusCode.FAILED_PRECONDITION:
        return OptimizationError(message)
    return OptimizationError(f"{address}: {status.name}: {message}")


class _RemoteResult(Result):
    """A server's result. The IR stayed there, so a SavedModel's signatures come from there."""

    def __init__(
        self,
        optimized: meta.Optimized,
        options: Options,
        original: Model,
        outcome: Outcome,
        encoded: bytes | None,
    ) -> None:
        super().__init__(optimized, options, original)
        self._outcome, self._encoded = outcome, encoded

    def serialize(self) -> bytes:
        return self._encoded or super().serialize()  # Saves a copy of all the weights.

    def _servable(self) -> Model:
        model = self._optimized.for_folder
        if reason := self._outcome.not_servable.replace(UNNAMED, model.origin):
            raise InputError(reason)
        if not self._outcome.serving_header:
            return model
        served, header = (
            MetaGraphDef.FromString(self._outcome.serving_header),
            model.parts[0].header,
        )
        if model.stored:
            served.saver_def.CopyFrom(header.saver_def)
        return model.with_parts([Part(model.parts[0].graph, served)])
