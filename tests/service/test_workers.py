"""Trouble with one request ends that request alone."""

import queue
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import graphwright
from graphwright.protos import service_pb2 as rpc
from graphwright.support.pool import MemoryLimitError, WorkerLimits, WorkerPool
from tests.support.calls import failure, holding, stream
from tests.support.server import eventually
from tests.support.tasks import hoard


@pytest.fixture
def marker(tmp_path):
    yield tmp_path / "held"
    (tmp_path / "held").unlink(missing_ok=True)


def worker_at(marker):
    eventually(marker.exists)
    return psutil.Process(int(marker.read_text()))


def hold(server, model, marker):
    """A call in progress, and the worker that has it."""
    call = server.stub.Optimize.future(rpc.OptimizeRequest(model=model, options=holding(marker)))
    return call, worker_at(marker)


def enqueue(server, model):
    call = server.stub.Optimize.future(rpc.OptimizeRequest(model=model))
    eventually(lambda: server.metric("queue_depth") == 1)
    return call


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_cancelling_stops_the_worker(server, model, optimized, marker):
    cancelled = server.metric("requests_total", status="CANCELLED")
    call = server.stub.OptimizeStream(stream(holding(marker), [("", model)]))
    worker = worker_at(marker)
    assert "hold" in (response.step for response in call)
    call.cancel()
    eventually(lambda: server.metric("requests_total", status="CANCELLED") == cancelled + 1)
    assert is_gone(worker)
    assert server.client.optimize(model).serialize() == optimized
    assert not any(server.scratch.iterdir())


def test_cancelling_in_the_queue_leaves_the_worker_alone(server, model, optimized, marker):
    first, _ = hold(server, model, marker)
    enqueue(server, model).cancel()
    eventually(lambda: server.events("request")[-1]["status"] == "CANCELLED")
    eventually(lambda: server.metric("queue_depth") == 0)
    marker.unlink()
    assert first.result().model == optimized


def test_cancelling_an_upload_removes_its_files(server, model):
    outbox = queue.Queue()
    call = server.stub.OptimizeStream(iter(outbox.get, None))
    outbox.put(rpc.OptimizeStreamRequest(chunk={"data": model[:100]}))
    eventually(lambda: any(server.scratch.glob("*/*")))
    logged = len(server.events("request"))
    call.cancel()
    outbox.put(None)
    eventually(lambda: len(server.events("request")) > logged)
    assert not any(server.scratch.iterdir())


def test_a_deadline_stops_the_worker(server, model, optimized, marker):
    server.client.optimize(model)  # The worker has started by the time the clock runs.
    [worker] = server.workers()
    with (
        graphwright.Client(server.address, timeout=2) as client,
        pytest.raises(graphwright.OptimizationError, match="DEADLINE_EXCEEDED"),
    ):
        client.optimize(model, holding(marker).config)
    eventually(lambda: server.metric("requests_total", status="DEADLINE_EXCEEDED"))
    assert is_gone(worker)
    assert server.client.optimize(model).serialize() == optimized


def test_a_killed_worker_fails_only_its_own_request(server, model, optimized, marker):
    replaced = server.metric("workers_replaced_total")
    first, worker = hold(server, model, marker)
    second = enqueue(server, model)
    worker.kill()
    assert failure(first.result) == ("INTERNAL", "the worker process was killed by signal 9")
    assert second.result().model == optimized
    assert server.metric("workers_replaced_total") == replaced + 1


def test_a_worker_killed_while_idle_fails_nothing(server, model, optimized):
    [worker] = eventually(server.workers)
    worker.kill()
    eventually(lambda: is_gone(worker) and worker.num_threads() == 1)
    assert server.client.optimize(model).serialize() == optimized


def test_overload(server, model, optimized, marker):
    first, _ = hold(server, model, marker)
    second = enqueue(server, model)
    assert server.metric("workers_busy") == 1
    third = failure(lambda: server.stub.Optimize(rpc.OptimizeRequest(model=model)))
    assert third == ("RESOURCE_EXHAUSTED", "the queue is full; try again later")
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    marker.unlink()
    assert first.result().model == second.result().model == optimized


def test_the_memory_limit_spares_the_other_worker(start, model, optimized, marker):
    server = start("--workers", 2, "--worker-memory", "300MB")
    bystander, _ = hold(server, model, marker)
    request = rpc.OptimizeRequest(model=model, options={"config": {"optimizers": ["hog"]}})
    status, message = failure(lambda: server.stub.Optimize(request))
    assert status == "RESOURCE_EXHAUSTED"
    assert "memory limit of 300,000,000 bytes" in message
    assert server.client.optimize(model).serialize() == optimized
    marker.unlink()
    assert bystander.result().model == optimized


def test_the_time_limit_stops_the_work_but_not_the_request_that_waits(start, model, marker):
    server = start("--max-seconds", 4)
    call, worker = hold(server, model, marker)
    waiting = enqueue(server, model)
    assert failure(call.result) == ("DEADLINE_EXCEEDED", "the work passed the time limit of 4 s")
    assert is_gone(worker)
    assert waiting.result().model


def test_by_default_memory_and_time_are_limited(server):
    [started] = server.events("listening")
    assert 0 < started["worker_memory"] < psutil.virtual_memory().total
    assert started["max_seconds"] == 1800


def test_of_workers_that_share_a_memory_limit_only_the_largest_is_stopped(tmp_path, marker):
    """Either task fits alone, and is past an equal share."""
    with (
        WorkerPool(3, WorkerLimits(total_memory=400 * 10**6)) as pool,
        ThreadPoolExecutor() as threads,
    ):
        try:
            largest = threads.submit(pool.run, hoard, 240 * 10**6, tmp_path / "largest")
            eventually((tmp_path / "largest").exists)
            other = threads.submit(pool.run, hoard, 160 * 10**6, marker)
            with pytest.raises(MemoryLimitError, match="memory limit of 400,000,000 bytes"):
                largest.result(60)
            eventually(marker.exists)
            marker.unlink()
            assert other.result() == 160 * 10**6
        finally:
            pool.close()


def test_sigterm_drains_and_exits_0(start, model, optimized, marker):
    server = start()
    watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    running, worker = hold(server, model, marker)
    waiting = enqueue(server, model)
    for process in server.process, worker:  # As a service manager does.
        process.terminate()
    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    eventually(lambda: server.events("draining"))
    with pytest.raises(graphwright.OptimizationError, match=r"UNAVAILABLE|CANCELLED"):
        server.client.optimize(model)
    marker.unlink()
    assert running.result().model == waiting.result().model == optimized
    assert server.process.wait(50) == 0
    assert is_gone(worker)


def test_draining_has_an_end(start, model, marker):
    server = start("--drain-seconds", 0.1)
    call, worker = hold(server, model, marker)
    server.process.terminate()
    assert server.process.wait(50) == 0
    assert failure(call.result)[0] == "UNAVAILABLE"
    assert is_gone(worker)
    assert not any(server.scratch.iterdir())


def test_workers_end_with_a_killed_server(start, model, marker):
    server = start()
    _call, worker = hold(server, model, marker)
    server.process.kill()
    eventually(lambda: is_gone(worker))


def test_concurrent_clients_each_get_their_own_answer(start, model):
    server = start("--workers", 2)
    fetches = ["logits", "pool", "stem/relu", "nowhere"] * 6

    def answer(optimize, fetch):
        try:
            return optimize(model, fetches=[fetch]).serialize()
        except graphwright.InputError as error:
            return str(error)

    expected = {fetch: answer(graphwright.optimize, fetch) for fetch in set(fetches)}
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda fetch: answer(server.client.optimize, fetch), fetches))
    assert answers == [expected[fetch] for fetch in fetches]
