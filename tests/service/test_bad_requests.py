import socket

import numpy as np
import pytest

import graphwright
from examples import small_mobilenet
from graphwright.protos import service_pb2 as rpc
from graphwright.protos.options_pb2 import Options
from tests.support import shell
from tests.support.calls import failure, stream


def upload(server, files):
    return failure(lambda: list(server.stub.OptimizeStream(stream({}, files))))


@pytest.mark.parametrize("method", ["Optimize", "OptimizeStream", "ListPasses"])
def test_a_malformed_message(server, method):
    call = server.channel.unary_unary(f"/graphwright.v1.Optimizer/{method}")
    expected = "INVALID_ARGUMENT", f"the request is not a valid {method}Request"
    assert failure(lambda: call(b"\xff\xff\xff")) == expected


@pytest.mark.parametrize("data", [b"", b"<html>", b"node { nme: 1 }", b"\x00\x01\x02"])
def test_a_bad_model_has_the_local_message(server, data):
    with pytest.raises(graphwright.InputError) as local:
        graphwright.optimize(data)
    remote = failure(lambda: server.stub.Optimize(rpc.OptimizeRequest(model=data)))
    assert remote == ("INVALID_ARGUMENT", str(local.value))


@pytest.mark.parametrize("flags", [["--fetch", "logit"], ["--set", "optimizers=constfol"]])
def test_the_command_fails_as_it_does_locally(server, model, tmp_path, flags):
    (tmp_path / "in.pb").write_bytes(model)
    command = "optimize", tmp_path / "in.pb", "-o", tmp_path / "out.pb", *flags
    remote = shell.graphwright(*command, "--server", server.address)
    assert remote == shell.graphwright(*command)
    assert remote.status == 2
    assert "Did you mean" in remote.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(target="npu"), "unknown target"),
        (Options(shape=["image"]), "not of the form"),
        (Options(fold_limit=-1), "must not be negative"),
        (Options(config={"constant_folding": 99}), "constant_folding"),
        (Options.FromString(b"\xf8\x07\x01"), "does not have"),
        (Options(fetch=["é" * 20_000]), "ééé"),
        (Options(config={"optimizers": ["trial_passes:Fail"]}), "unknown pass"),
    ],
)
def test_bad_options(server, model, options, message):
    request = rpc.OptimizeRequest(model=model, options=options)
    status, details = failure(lambda: server.stub.Optimize(request))
    assert status == "INVALID_ARGUMENT"
    assert message in details


def test_a_model_is_never_taken_for_a_path(server, model, tmp_path):
    (tmp_path / "in.pb").write_bytes(model)
    request = rpc.OptimizeRequest(model=bytes(tmp_path / "in.pb"))
    assert failure(lambda: server.stub.Optimize(request))[0] == "INVALID_ARGUMENT"


def test_names_that_leave_the_folder(server, model, tmp_path):
    for name in "../x", "a/../../x", str(tmp_path / "x"), "a//b", "..\\x", "C:x", "a\0", "a" * 2000:
        status, message = upload(server, [("saved_model.pb", model), (name, b"x")])
        assert status == "INVALID_ARGUMENT"
        assert "not a plain path" in message
    assert [*server.scratch.iterdir(), *tmp_path.iterdir()] == []


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "it is empty"),
        (["variables/a"], "has no saved_model.pb"),
        (["saved_model.pb"], "it is a GraphDef"),
        (["", "a"], "one file without a path"),
        (["a", ""], "one file without a path"),
        (["a", "b", "a"], "do not follow each other"),
    ],
)
def test_a_muddled_upload(server, model, names, message):
    status, details = upload(server, [(name, model) for name in names])
    assert status == "INVALID_ARGUMENT"
    assert message in details


def test_options_must_come_first(server, model):
    backwards = reversed(list(stream({}, [("", model)])))
    assert failure(lambda: list(server.stub.OptimizeStream(backwards))) == (
        "INVALID_ARGUMENT",
        "every message after the first must be a chunk",
    )


def test_an_upload_past_the_limit(server):
    assert upload(server, [("", bytes(10**6))] * 121) == (
        "RESOURCE_EXHAUSTED",
        "the upload passes the limit of 120,000,000 bytes",
    )
    assert not any(server.scratch.iterdir())


def test_a_result_too_large_for_the_unary_call(server):
    builder = small_mobilenet.Builder()
    ramp = [np.array(n, "float32") for n in (0, 1_500_000, 1)]
    inputs = [builder.constant(f"c{index}", value) for index, value in enumerate(ramp)]
    builder.graph.node.add(name="ramp", op="Range", input=inputs, attr={"Tidx": {"type": 1}})
    builder.node("y", "Neg", "ramp")
    data = builder.graph.SerializeToString()
    request = rpc.OptimizeRequest(model=data, options={"fold_limit": 10**8})
    status, message = failure(lambda: server.stub.Optimize(request))
    assert status == "RESOURCE_EXHAUSTED"
    assert "use OptimizeStream" in message


def test_a_failing_pass(server, model):
    config = 'optimizers: "fail" '
    assert "on purpose" in server.client.optimize(model, config).report.passes[0].error
    with pytest.raises(graphwright.OptimizationError, match=r"^the fail pass failed"):
        server.client.optimize(model, config + "fail_on_optimizer_errors: true")
    assert server.events("request")[-1]["status"] == "FAILED_PRECONDITION"


def test_no_server(model):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with (
            graphwright.Client(f"127.0.0.1:{reserved.getsockname()[1]}") as client,
            pytest.raises(graphwright.OptimizationError, match="UNAVAILABLE"),
        ):
            client.optimize(model)


def test_a_client_flag_without_a_server(tmp_path):
    done = shell.graphwright("optimize", tmp_path / "in.pb", "-o", tmp_path / "out.pb", "--tls")
    assert done.status == 2
    assert "--tls needs --server" in done.err
