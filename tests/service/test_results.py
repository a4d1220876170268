"""A server gives what a local run gives."""

import inspect
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import graphwright
from examples import small_mobilenet
from graphwright.config.messages import options_from_proto, options_to_proto
from graphwright.config.options import Options
from graphwright.config.rewriter_config import read_config
from graphwright.protos import service_pb2 as rpc
from graphwright.protos.hardware_pb2 import Hardware
from graphwright.protos.session_config_pb2 import OptimizerOptions
from tests.support import calls, shell
from tests.support.server import ROOT


def contents(path):
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    return {p.relative_to(path).as_posix(): p.read_bytes() for p in files if p.is_file()}


def timeless(report):
    content = json.loads(report)
    for entry in content, *content["passes"]:
        del entry["seconds"]
    return content


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("saved")
    (folder / "words.txt").write_text("")
    module = tf.Module()
    module.weights = tf.Variable(np.arange(600_000, dtype=np.float32))
    module.words = tf.saved_model.Asset(folder / "words.txt")
    module.f = tf.function(
        lambda x: tf.identity(x) * module.weights + tf.add(2.0, 3.0),
        input_signature=[tf.TensorSpec([], tf.float32)],
    )
    tf.saved_model.save(module, str(folder / "model"), signatures=module.f)
    return folder / "model"


def test_the_unary_call(server, model, optimized):
    response = server.stub.Optimize(rpc.OptimizeRequest(model=model))
    assert response.model == optimized != model
    assert response.outcome.report.nodes_after < response.outcome.report.nodes_before


def test_the_client_reports_what_a_local_run_does(server, model):
    arguments = {"fetches": ["logits"], "shapes": {"image": (8, 128, 128, 3)}}
    remote = server.client.optimize(model, **arguments).report
    local = graphwright.optimize(model, **arguments).report
    assert timeless(remote.to_json()) == timeless(local.to_json())
    assert 0 < remote.cost_after.flops < remote.cost_before.flops


def test_a_graph_of_100_mb(server):
    graph = small_mobilenet.build([(16, 1)], classes=1_600_000)
    local = graphwright.optimize(graph).serialize()
    assert len(local) > 100e6
    same = server.client.optimize(graph).serialize() == local
    assert same  # On a difference, pytest would try to show 100 MB.


@pytest.mark.parametrize("name", ["out.pb", "out.pbtxt", "out.meta", "folder"])
def test_every_output_format(server, model, tmp_path, name):
    server.client.optimize(model).save(tmp_path / "remote" / name)
    graphwright.optimize(model).save(tmp_path / "local" / name)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local") != {}


def test_a_saved_model_through_the_client(server, saved_model, tmp_path):
    server.client.optimize(saved_model).save(tmp_path / "remote")
    graphwright.optimize(saved_model).save(tmp_path / "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local") != contents(saved_model)


def test_a_timeout_without_an_end(server, model, optimized):
    with graphwright.Client(server.address, timeout=math.inf) as client:
        assert client.optimize(model).serialize() == optimized


def test_a_saved_model_without_its_variables_is_refused_alike(server, saved_model, tmp_path):
    graph = (saved_model / "saved_model.pb").read_bytes()
    errors = []
    for optimize in graphwright.optimize, server.client.optimize:
        with pytest.raises(graphwright.InputError, match="cannot write a SavedModel") as caught:
            optimize(graph).save(tmp_path / "out")
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_a_whole_folder_through_the_stream(server, saved_model, tmp_path):
    pieces = [
        (name, data[start : start + 500_000])
        for name, data in contents(saved_model).items()
        for start in range(0, len(data) or 1, 500_000)
    ]
    responses = list(server.stub.OptimizeStream(calls.stream({}, pieces)))
    kinds = [response.WhichOneof("item") for response in responses]
    assert list(dict.fromkeys(kinds)) == ["step", "chunk", "outcome"]
    files = {}
    for chunk in (response.chunk for response in responses if response.HasField("chunk")):
        files[chunk.path] = files.get(chunk.path, b"") + chunk.data
    graphwright.optimize(saved_model).save(tmp_path / "local")
    assert files == contents(tmp_path / "local")
    assert files["assets/words.txt"] == b""
    assert not any(server.scratch.iterdir())


def test_the_command_takes_the_same_flags(server, model, optimized, tmp_path):
    (source := tmp_path / "in.pb").write_bytes(model)
    flags = ["--fetch", "logits", "--feed", "image", "--shape", "image=1,?,128,3", "--exact"]
    flags += ["--set", "remapping=ON", "--target", "cpu", "--fold-limit", "1KiB", "--trust-shapes"]
    runs = []
    for name, extra in ("local", []), ("remote", ["--server", server.address]):
        output, report = tmp_path / f"{name}.pb", tmp_path / f"{name}.json"
        before = len(server.events("request"))
        done = shell.graphwright(
            "optimize", source, "-o", output, "--report", report, *flags, *extra
        )
        assert done.status == 0, done.err
        assert len(server.events("request")) - before == bool(extra)
        runs.append((output.read_bytes(), timeless(report.read_text()), done.err))
    assert runs[0] == runs[1]
    assert runs[0][0] != optimized


def test_the_client_has_the_signature_of_the_function():
    _, *remote = inspect.signature(graphwright.Client.optimize).parameters.values()
    local = inspect.signature(graphwright.optimize).parameters
    assert remote == [parameter for name, parameter in local.items() if name != "dump"]


def test_every_option_survives_its_message():
    exact = Options(exact=True)  # It rules some of the others out.
    options = Options(
        config=read_config("constant_folding: OFF auto_parallel { num_replicas: 2 }").rewriter,
        optimizer_options=OptimizerOptions(global_jit_level="ON_1"),
        fetches=("a", "b:1"),
        feeds=("c",),
        shapes={"c": (1, None), "d=e": ()},
        trust_shapes=True,
        target="cpu",
        fold_limit=0,
        disabled_rules=("inline_call",),
        inference_only=True,
        freeze=True,
        signatures=("s",),
        tags=("serve,gpu",),
        bindings={"b": "x=y"},
        renames={"a": "z"},
        clear_devices=True,
        devices={"gpu": ""},
        constant_budget=0,
        store_weights="int8",
        hardware=Hardware(kind="cpu", memory_bytes=1),
        memory_limit=0,
        precision_classes={"Exp": "allow"},
        to_float32=True,
        opset=17,
        shards={"w*": -1, "a=b": 0},
        shard_optimizer=True,
        onednn=True,
        xla="regions",
        bucket_size=0,
    )
    lossy = Options(quantize="int8", calibration=Path("samples.npz"), max_error=0.05)
    assert [name for name, value in vars(Options()).items() if value == vars(options)[name]] == [
        *("exact", "quantize", "calibration", "max_error", "files")
    ]
    each = [options, exact, lossy]
    assert [options_from_proto(options_to_proto(x)) for x in each] == each


def test_the_listing_follows_the_config(server):
    config = {"optimizers": ["loop", "hold"], "remapping": "ON"}
    listing = server.stub.ListPasses(rpc.ListPassesRequest(options={"config": config}))
    passes = [(entry.name, entry.rounds, entry.custom) for entry in listing.passes]
    assert passes[:3] == [("loop", 1, False), ("hold", 2, True), ("pruning", 0, False)]
    assert ("hog", 0, True) in passes
    assert "remapping has no effect" in listing.warnings[0]
    assert listing.version == graphwright.__version__


def test_health_and_reflection(server):
    for service in "", "graphwright.v1.Optimizer":
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(server.channel).Check(request)
        assert answer.status == answer.SERVING
    questions = [{"list_services": ""}, {"file_containing_symbol": "graphwright.v1.Optimizer"}]
    reflect = reflection_pb2_grpc.ServerReflectionStub(server.channel).ServerReflectionInfo
    listing, files = reflect(reflection_pb2.ServerReflectionRequest(**q) for q in questions)
    assert "graphwright.v1.Optimizer" in [s.name for s in listing.list_services_response.service]
    assert b"OptimizeStream" in files.file_descriptor_response.file_descriptor_proto[0]


def test_a_request_is_counted_and_logged_once(server, model):
    def counts():
        return np.array(
            [
                server.metric("requests_total", method="Optimize", status="OK"),
                server.metric("request_seconds_count", method="Optimize"),
                server.metric("pass_seconds_count", **{"pass": "constfold"}),
                len(server.events("request")),
            ]
        )

    before = counts()
    server.stub.Optimize(rpc.OptimizeRequest(model=model))
    assert list(counts() - before) == [1, 1, 1, 1]
    expected = {"method": "Optimize", "status": "OK", "bytes_received": len(model), "cached": False}
    assert expected.items() <= server.events("request")[-1].items()


def test_the_example_client(server, model, optimized, tmp_path):
    (tmp_path / "in.pb").write_bytes(model)
    example = ROOT / "examples" / "grpc_client.py"
    arguments = server.address, tmp_path / "in.pb", tmp_path / "out.pb"
    subprocess.run([sys.executable, example, *arguments], check=True, capture_output=True)
    assert (tmp_path / "out.pb").read_bytes() == optimized


def test_a_local_run_does_not_load_grpc():
    code = "import sys, graphwright.cli; sys.exit('grpc' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
