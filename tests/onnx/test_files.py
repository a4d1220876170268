"""An ONNX file from the command, Python, the service and a job file."""

import subprocess
import sys

import grpc
import numpy as np
import onnx
import pytest
import tensorflow as tf

import graphwright
from graphwright.config.options import Options
from graphwright.onnx.model import OnnxModel
from graphwright.protos.service_pb2 import OptimizeRequest
from graphwright.protos.service_pb2_grpc import OptimizerStub
from graphwright.service import cache_key, results, transfer
from graphwright.service.batch import planning, work
from graphwright.support import limits
from tests.support import engines, shell
from tests.support.executors import assert_agree
from tests.support.graphs import feed, noise, v1
from tests.support.networks import built
from tests.support.saved_models import serve
from tests.support.server import serving

FEATURES = {"features": noise(1, 3, 40)}


def assert_scores(model, scorer):
    (want,) = serve(scorer, [("serving_default", FEATURES)])
    assert_agree(engines.run(engines.session_of(model), FEATURES, list(want)), list(want.values()))


def dims(port):
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


def written(tmp_path, build):
    (path := tmp_path / "graph.pb").write_bytes(
        (network := built(build)).graph_def.SerializeToString()
    )
    return path, network


def test_the_command_names_ports_by_their_keys_and_verifies(scorer, tmp_path):
    done = shell.graphwright("optimize", scorer, "-o", path := tmp_path / "m.onnx", "--verify")
    assert done.status == 0, done.err
    assert "Verification passed on the tensorflow and the onnxruntime executor" in done.out
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {port.name: dims(port) for port in (*graph.input, *graph.output)} == {
        "features": ["features_0", 40],
        "best": ["features_0"],
        "scores": ["features_0", 30],
    }
    assert_scores(path, scorer)
    size, nodes = (line.split() for line in done.out.splitlines()[2:4])
    assert size[-3:-1] == [f"{path.stat().st_size / 1e3:.2f}", "kB"]
    assert nodes[-2] == str(len(graph.node))
    assert "it is an ONNX model" in shell.graphwright("run", path).err


def test_python_gives_the_same_bytes_with_and_without_the_target(scorer, tmp_path):
    graphwright.optimize(scorer).save(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == graphwright.optimize(
        scorer, target="onnx"
    ).serialize()


def test_other_graphs_keep_their_names_as_given():
    network = built(lambda: tf.nn.relu(feed("x", [1.0]) + feed("y", [2.0]), name="sum"))
    graph = engines.exported(network.graph_def, feeds=["x"], fetches=["sum:0", "out0", "x"]).graph
    assert [port.name for port in graph.input] == ["x", "y:0"]
    assert [port.name for port in graph.output] == ["sum:0", "out0", "x"]


def test_a_key_on_both_sides_gets_a_suffix(scorer):
    graph = engines.exported(scorer, signatures=["add"]).graph
    assert (graph.input[0].name, graph.output[0].name) == ("amount", "amount_output")


def test_a_rank_comes_from_the_readers_or_from_where_the_graph_is_cut():
    def build():
        product = tf.raw_ops.MatMul(a=feed("x", noise(0, 2, 3), shape=None), b=noise(1, 3, 3))
        return tf.exp(tf.nn.relu(product, name="inner"))

    graph_def = built(build).graph_def
    for feeds in [], ["inner"]:
        (port,) = engines.exported(graph_def, feeds=feeds, fetches=["out0"]).graph.input
        assert len(dims(port)) == 2


def test_predicates_counters_and_dropout_rates_are_scalars_but_noise_says_nothing():
    def build():
        a, b, step, rate, noisy = (v1.placeholder(tf.float32, name=name) for name in "abcde")
        chosen = tf.cond(a < b, lambda: a + b, lambda: a * b)
        counter = tf.Variable(0.0, name="counter")
        with tf.control_dependencies([counter.assign(0.0)]):
            counted = counter.assign_add(step)
        dropped = v1.nn.dropout(feed("x", noise(0, 2, 3)), rate=rate)
        return chosen, counted, dropped, noisy + tf.random.uniform([3])

    graph_def = built(build).graph_def
    ports = engines.exported(graph_def, fetches=["out0", "out1", "out2"]).graph.input
    assert {x.name for x in ports if not dims(x)} >= {"a:0", "b:0", "c:0", "d:0"}
    with pytest.raises(graphwright.InputError, match="the rank of the input e:0"):
        engines.exported(graph_def, fetches=["out3"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "ONNX needs the rank of the input x:0; state it as in --shape 'x=?,?', or"),
        (["--target", "cpu"], "an .onnx file has the target onnx, but the target is cpu"),
        (["--opset", "9"], "the opset must be 14 to 24, not 9"),
        (["--xla", "graph"], "ONNX has no form for replicas, or for --xla"),
    ],
)
def test_a_bad_request_leaves_the_old_file(flags, message, tmp_path):
    source, _ = written(tmp_path, lambda: tf.exp(feed("x", [1.0], shape=None)))
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    done = shell.graphwright("optimize", source, "-o", path, *flags)
    assert (done.status, path.read_bytes()) == (2, b"old")
    assert message in done.err


def test_several_signatures_need_a_choice(scorer):
    with pytest.raises(
        graphwright.InputError, match="one signature; give --signature, of add, peek"
    ):
        graphwright.optimize(scorer, target="onnx", signatures=["add", "peek"])


def test_a_large_model_has_external_data_which_goes_with_it(scorer, tmp_path, monkeypatch):
    result, path = graphwright.optimize(scorer, target="onnx"), tmp_path / "m.onnx"
    (other := tmp_path / "m.onnx.01234567.data").write_bytes(b"not ours")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_MESSAGE_BYTES", 4000)
        result.save(path)
        result.save(path)
    (data,) = set(tmp_path.glob("m.onnx.*.data")) - {other}
    assert data.name in result.report.notes[-1]
    assert path.stat().st_size < 4000
    onnx.checker.check_model(path, full_check=True)
    assert_scores(path, scorer)
    result.save(path)
    assert set(tmp_path.iterdir()) == {path, other}


@pytest.mark.parametrize("signature", ["serving_default", "add"])
def test_verify_compares_a_model_with_a_file(scorer, signature, tmp_path):
    model = engines.exported(scorer, signatures=[signature])
    onnx.save(model, path := tmp_path / "m.onnx")
    assert shell.graphwright("verify", scorer, path).status == 0
    for tensor in (x for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT):
        tensor.raw_data = (np.frombuffer(tensor.raw_data, "f") * np.float32(1.01)).tobytes()
    onnx.save(model, path)
    done = shell.graphwright("verify", scorer, path)
    assert (done.status, done.out[:19]) == (1, "Verification failed")


def test_verify_finds_a_graphs_tensors_by_name_and_explains_another_file(scorer, tmp_path):
    source, _ = written(tmp_path, lambda: tf.exp(tf.nn.relu(feed("x", noise(0, 3, 2)), name="r")))
    graphwright.optimize(source, feeds=["r"], target="onnx").save(path := tmp_path / "m.onnx")
    assert graphwright.verify(source, path).passed
    with pytest.raises(graphwright.InputError, match="there is no node or signature key"):
        graphwright.verify(scorer, path)
    path.write_text("no model")
    with pytest.raises(graphwright.InputError, match=r"m\.onnx: ONNX Runtime cannot load it"):
        graphwright.verify(source, path)


def test_the_service_and_a_job_file_give_the_local_bytes(scorer, tmp_path):
    local = graphwright.optimize(scorer, target="onnx").serialize()
    source, _ = written(tmp_path, lambda: tf.exp(v1.placeholder(tf.float32, [None])))
    with serving(tmp_path) as server:
        shell.graphwright("optimize", scorer, "-o", tmp_path / "a.onnx", "--server", server.address)
        request = OptimizeRequest(model=source.read_bytes(), options={"target": "onnx"})
        with grpc.insecure_channel(server.address) as channel:
            answer = OptimizerStub(channel).Optimize(request)
    assert answer.model == graphwright.optimize(source, target="onnx").serialize()
    (jobs := tmp_path / "jobs.pbtxt").write_text(f'job {{ input: "{scorer}" output: "b.onnx" }}')
    subprocess.run([sys.executable, "-m", "graphwright", "batch", jobs], check=True)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes() == local


def test_verify_and_bench_take_the_ports_and_sizes_of_the_file(scorer, tmp_path):
    flags = "--fetch", "best", "--shape", "features=3,40", "--rename", "best=top", "--verify"
    done = shell.graphwright("optimize", scorer, "-o", path := tmp_path / "m.onnx", *flags)
    assert "Verification passed" in done.out
    shell.graphwright("optimize", scorer, "-o", path, *flags[:4])
    assert "with features [3, 40]" in shell.graphwright("bench", scorer, path, "--seconds", 0).out


def test_a_file_says_its_graph_and_signature_and_its_keys_come_before_nodes(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None], "x")
        ends = {"first": tf.sin(x, "y"), "second": tf.cos(x)}
        signatures = {
            key: v1.saved_model.predict_signature_def({"x": x}, {"y": y}) for key, y in ends.items()
        }
        builder = v1.saved_model.Builder(str(folder := tmp_path / "model"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"first": signatures["first"]})
        builder.add_meta_graph(["eval"], signatures)
        builder.save()
    result = graphwright.optimize(folder, target="onnx", tags=["eval"], signatures=["second"])
    result.save(path := tmp_path / "m.onnx")
    assert graphwright.verify(folder, path).passed


def _self_set():
    variable = tf.Variable([0.0, 0.0])
    with tf.control_dependencies([variable.assign(feed("x", [1, 2]))]):
        return tf.multiply(variable, 2.0, "y")


@pytest.mark.parametrize(
    "build", [_self_set, lambda: tf.sigmoid(tf.sin(feed("x", [1, 2])) - 14, "y")]
)
def test_a_scratch_variable_and_the_engines_sigmoid_are_no_mismatch(build):
    result = graphwright.optimize(built(build).graph_def, target="onnx", fetches=["y"], verify=True)
    assert "y" in result.verdict.errors | result.verdict.uncompared


def test_a_file_is_not_blamed_where_the_original_fails_for_another_output():
    network = built(
        lambda: [tf.sin(x := feed("x", [1, 2])), tf.debugging.check_numerics(x / 0, "")]
    )
    result = graphwright.optimize(network.graph_def, target="onnx", verify=True)
    assert "the original fails" in result.verdict.uncompared["out0"]


@pytest.mark.parametrize(("form", "most"), [("int8", 4500), ("float16", 5700)])
def test_stored_weights_stay_small(form, most, scorer):
    assert engines.exported(scorer, store_weights=form).ByteSize() < most


def test_tuning_times_and_verifies_the_file(scorer, tmp_path):
    done = shell.graphwright("tune", scorer, "-o", path := tmp_path / "m.onnx", "--seconds", 0.1)
    assert ("Winograd" in done.out, "XLA" in done.out) == (True, False)
    assert_scores(path, scorer)


def test_a_job_is_done_again_without_its_data_or_for_another_onnx(scorer, tmp_path, monkeypatch):
    job = planning.BatchJob(1, scorer, tmp_path / "m.onnx", Options(target="onnx"), None, False)
    monkeypatch.setattr(OnnxModel, "fits_one_file", False)
    record = work.perform(work.Task(job, None)).record
    assert work.is_intact(job, record.output_digest)
    next(tmp_path.glob("*.data")).unlink()
    assert not work.is_intact(job, record.output_digest)
    assert f"onnx {onnx.__version__}" in cache_key.installed_software()
    for options, count in (job.options, 2), (Options(), 1):
        assert len({cache_key.cache_key([x], options, ()) for x in ("onnx 1", "onnx 2")}) == count


def test_a_vocabulary_is_read_by_the_executor_and_by_a_server_that_hides_its_folder(tmp_path):
    (words := tmp_path / "words.txt").write_text("a\nb\n")
    model = tf.Module()
    model.asset = tf.saved_model.Asset(words)
    lines = tf.lookup.TextFileInitializer(model.asset, tf.string, -2, tf.int64, -1)
    model.table = tf.lookup.StaticHashTable(lines, -1)
    find = tf.function(lambda x: {"id": model.table[x], "path": x + model.asset.asset_path})
    signature = find.get_concrete_function(tf.TensorSpec([], tf.string, "x"))
    tf.saved_model.save(model, folder := tmp_path / "model", signature)
    with graphwright.Runtime("onnxruntime").load(folder) as session:
        assert session.run({"x": "b"}, ["id"]) == [1]
    others = {**transfer.checkpoint_in(folder), "assets/words.txt": words}
    upload = transfer.Upload((folder / "saved_model.pb").rename(folder / "0"), True, others, 0)
    results.produce(results.WorkItem(upload, Options(target="onnx"), True), path := tmp_path / "r")
    with path.open("rb") as stream:
        assert "Run the node" not in str(results.read_outcome(stream))
        data = b"".join(x.data for x in results.read_files(stream, transfer.ChunkSizes()))
    found = engines.run(engines.session_of(onnx.load_from_string(data)), {"x": b"b"})
    assert found == [1, b"bassets/words.txt"]
