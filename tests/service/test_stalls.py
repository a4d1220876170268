"""A client that stops gives up its place, and one that is only slow does not."""

import threading
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from graphwright.protos import service_pb2 as rpc
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.protos.saved_model_pb2 import SavedModel
from graphwright.protos.service_pb2_grpc import OptimizerStub
from graphwright.service.transfer import CHUNK_BYTES, ChunkSizes
from tests.support import batches
from tests.support.calls import failure, holding, stream
from tests.support.server import eventually, serving

PERIOD = 1.5
Request = rpc.OptimizeStreamRequest
PATHS = [
    "/graphwright.v1.Optimizer/Optimize",
    "/graphwright.v1.Optimizer/OptimizeStream",
    "/graphwright.v1.Optimizer/ListPasses",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]


def channel_to(server, **settings):
    options = [(f"grpc.{name}", value) for name, value in settings.items()]
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0), *options])


@pytest.fixture(scope="module")
def strict(tmp_path_factory, site):
    flags = "--stall-seconds", PERIOD, "--queue", 3
    with (
        serving(tmp_path_factory.mktemp("strict"), *flags, path=[site]) as server,
        channel_to(server) as server.channel,
    ):
        server.stub = OptimizerStub(server.channel)
        yield server


@pytest.fixture
def over():
    """Set when the test ends."""
    yield (event := threading.Event())
    event.set()


def silence(over):
    over.wait()
    yield from ()


def trickle(over, chunk):
    yield Request(options={})
    while not over.wait(0.05):
        yield Request(chunk=chunk)


def received(responses):
    return b"".join(response.chunk.data for response in responses)


def test_a_call_that_never_sends_is_ended(strict, over):
    calls = [strict.channel.stream_stream(path)(silence(over), timeout=60) for path in PATHS]
    message = f"the upload made no progress for {PERIOD} s (the server's --stall-seconds)"
    for call in calls:
        assert failure(call.next) == ("DEADLINE_EXCEEDED", message)


def test_uploads_that_stop_or_send_nothing_give_up_their_places(strict, over, model, optimized):
    def stopping(*files):
        yield from stream({}, files)
        over.wait()

    uploads = stopping(), stopping(("", model)), trickle(over, {}), trickle(over, {"path": "a"})
    for call in [strict.stub.OptimizeStream(upload, timeout=60) for upload in uploads]:
        assert "the upload made no progress" in failure(call.next)[1]
    assert not any(strict.scratch.iterdir())
    assert received(strict.stub.OptimizeStream(stream({}, [("", model)]))) == optimized


def large_folder():
    """More than the buffers between a server and its client hold."""
    inner = {"graph_def": GraphDef.FromString(batches.graph())}
    inner |= {"collection_def": {"train_op": {"node_list": {"value": ["y"]}}}}
    graph = SavedModel(saved_model_schema_version=1, meta_graphs=[inner]).SerializeToString()
    return [("saved_model.pb", graph), *[("assets/large", bytes(2**20))] * 24]


def test_a_download_that_is_not_read_is_ended(strict):
    with channel_to(strict, **{"http2.bdp_probe": 0}) as channel:
        call = OptimizerStub(channel).OptimizeStream(stream({}, large_folder()))
        eventually(lambda: any("download" in e.get("error", "") for e in strict.events("request")))
        assert not any(strict.scratch.iterdir())
        status, message = failure(lambda: list(call))
    assert status == "DEADLINE_EXCEEDED"
    assert "the download made no progress" in message


def test_a_slow_upload_a_long_wait_and_a_slow_download_are_no_stall(strict, tmp_path):
    def slowly(messages):
        for message in messages:
            time.sleep(PERIOD / 12 * (message.ByteSize() > 100))
            yield message

    marker, files = tmp_path / "held", large_folder()
    with channel_to(strict, **{"http2.bdp_probe": 0}) as channel:
        call = OptimizerStub(channel).OptimizeStream(slowly(stream(holding(marker), files)))
        eventually(marker.exists)
        queued = strict.stub.Optimize.future(rpc.OptimizeRequest(model=batches.graph()))
        time.sleep(1.5 * PERIOD)
        marker.unlink()
        assert received(slowly(call)).endswith(bytes(24 * 2**20))
    assert queued.result().model


def test_a_byte_now_and_then_holds_no_place_for_good(start, over):
    server = start("--max-seconds", 0.5)
    call = server.stub.OptimizeStream(trickle(over, {"data": b"x"}), timeout=60)
    status, message = failure(call.next)
    assert status == "DEADLINE_EXCEEDED"
    assert "slower than 1 KiB/s" in message


def test_health_and_work_go_on_beside_hundreds_of_silent_calls(start, over, model, optimized):
    server = start("--stall-seconds", 600)
    with channel_to(server) as channel:
        calls = [channel.stream_stream(path)(silence(over)) for path in PATHS * 70]
        for each in channel, server.channel:
            check = health_pb2_grpc.HealthStub(each).Check
            answer = check(health_pb2.HealthCheckRequest(), timeout=30)
            assert answer.status == answer.SERVING
        assert server.client.optimize(model).serialize() == optimized
        assert not any(call.done() for call in calls)


def test_keepalives_are_accepted_with_and_without_a_call(strict):
    """gRPC pings at most once a second, and by default hangs up at the fourth ping."""
    settings = {"keepalive_time_ms": 100, "keepalive_permit_without_calls": 1}
    settings |= {"http2.max_pings_without_data": 0, "use_local_subchannel_pool": 1}
    states = []
    with channel_to(strict, **settings) as idle, channel_to(strict, **settings) as busy:
        for channel in idle, busy:
            grpc.channel_ready_future(channel).result(30)
        watch = health_pb2_grpc.HealthStub(busy).Watch(health_pb2.HealthCheckRequest())
        next(watch)
        idle.subscribe(states.append)
        time.sleep(6)
        idle.unsubscribe(states.append)
        assert set(states) == {grpc.ChannelConnectivity.READY}
        assert not watch.done()


def test_chunks_are_small_until_the_link_proves_fast():
    data = bytes(range(256)) * 2**18
    chunks = list(ChunkSizes().split(data))
    assert b"".join(chunks) == data
    assert 8 * len(chunks[0]) <= max(map(len, chunks)) == CHUNK_BYTES
    assert len(next(ChunkSizes.after(10**6, seconds=60).split(data))) == len(chunks[0])
    assert len(next(ChunkSizes.after(10**8, seconds=2).split(data))) == CHUNK_BYTES
