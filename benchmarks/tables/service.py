"""What a request adds to an optimization, how workers scale, and a server under mixed load."""

import contextlib
import gc
import io
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil

import graphwright
from benchmarks import models
from benchmarks.display import heading, row
from examples import small_mobilenet
from graphwright.protos.saved_model_pb2 import SavedModel
from graphwright.protos.service_pb2_grpc import OptimizerStub
from graphwright.service.transfer import CHUNK_BYTES
from tests.support.calls import stream
from tests.support.server import serving

REPEATS = 9
CLIENTS, REQUESTS, SAMPLES = 16, 1000, 5


@contextlib.contextmanager
def server_with(*flags):
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder), *flags) as server,
        graphwright.Client(server.address) as server.client,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as server.channel,
    ):
        yield server


def interleaved(*functions, repeats=REPEATS):
    """The median seconds of each, after one round to warm up."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
            gc.collect()
    return [statistics.median(own[1:]) for own in times]


def echo(server, data):
    """Sends the bytes there and back untouched, as an asset of a model of one node."""
    model = SavedModel(saved_model_schema_version=1)
    model.meta_graphs.add().graph_def.node.add(name="nothing", op="NoOp")
    assets = (("assets/a", data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES))
    files = itertools.chain([("saved_model.pb", model.SerializeToString())], assets)
    responses = OptimizerStub(server.channel).OptimizeStream(stream({}, files))
    received = io.BytesIO()  # As the client collects its answer.
    received.writelines(response.chunk.data for response in responses)
    assert len(received.getvalue()) > len(data)


def request_time(server, name):
    case = models.case(name)
    data, names = case.path.read_bytes(), {"fetches": case.fetches, "feeds": case.feeds}

    def local():
        return graphwright.optimize(data, **names).serialize()

    def remote():
        return server.client.optimize(data, **names).serialize()

    assert local() == remote()
    here, there, loaded, empty = interleaved(
        local, remote, lambda: echo(server, data), lambda: echo(server, b"")
    )
    transfer = max(0, loaded - empty)
    times = here, there, transfer, there - transfer
    row(name, f"{len(data) / 1e6:.0f} MB", *(f"{seconds * 1000:.0f} ms" for seconds in times))


def throughput():
    data, count = small_mobilenet.build([(16, 1)] * 40).SerializeToString(), 40

    def load(server):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: server.client.optimize(data).report, range(count)))

    with server_with("--workers", 1) as one, server_with("--workers", 2) as two:
        alone, both = interleaved(lambda: load(one), lambda: load(two), repeats=3)
    heading("Requests a second, from 4 clients", "One worker", "Two workers", "Ratio")
    rates = (f"{count / seconds:.1f}" for seconds in (alone, both))
    row("a MobileNet of 40 blocks", *rates, f"{alone / both:.2f}x")


def answer(optimize, source, arguments):
    try:
        return optimize(source, **arguments).serialize()
    except graphwright.InputError as error:
        return str(error)


def mixed_requests():
    """Each with the answer of a local run: bytes, or the message of a refusal."""
    graphs = [small_mobilenet.build([(8 * n, 1)] * n).SerializeToString() for n in range(1, 6)]
    fetches = "probabilities", "logits", "pool", "stem/relu", "nowhere"
    requests = [(graph, {"fetches": [fetch]}) for graph in graphs for fetch in fetches]
    requests += [(graph[: len(graph) // 2], {}) for graph in graphs]
    requests += [(graphs[0], {"config": 'optimizers: "no_such_pass"'}), (b"<html>", {}), (b"", {})]
    return [(*request, answer(graphwright.optimize, *request)) for request in requests]


def endurance():
    requests = random.Random(0).choices(mixed_requests(), k=REQUESTS)
    heading(f"Mixed requests from {CLIENTS} clients", "Bad", "Right answers", "Server", "Workers")
    with contextlib.ExitStack() as stack:
        # The cache holds a few of the results, so that it both answers and evicts.
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        flags = "--workers", 2, "--cache", cache, "--cache-size", "200KB"
        server = stack.enter_context(server_with(*flags))
        clients = [stack.enter_context(graphwright.Client(server.address)) for _ in range(CLIENTS)]
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))

        def right_answers(client, share):
            return sum(answer(client.optimize, *request) == right for *request, right in share)

        right, step = 0, REQUESTS // SAMPLES
        for end in range(step, REQUESTS + 1, step):
            shares = (requests[end - step + first : end : CLIENTS] for first in range(CLIENTS))
            right += sum(threads.map(right_answers, clients, shares))
            bad = sum(isinstance(expected, str) for *_, expected in requests[:end])
            sizes = map(resident, ([psutil.Process(server.process.pid)], server.workers()))
            row(f"after {end:,}", bad, f"{right:,}", *sizes)
    assert right == REQUESTS


def resident(processes):
    return f"{sum(process.memory_info().rss for process in processes) / 1e6:.1f} MB"


def run(names):
    gc.freeze()  # Or each collection would walk through TensorFlow.
    columns = "In process", "Request", "Transfer", "Request less transfer"
    heading("One request on loopback", "File", *columns)
    with server_with() as server:
        for name in names:
            request_time(server, name)
    throughput()
    endurance()
