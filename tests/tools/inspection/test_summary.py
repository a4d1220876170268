"""The closing summary: its figures, and that each piece of its advice changes the output."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.onnx import lowerings, table  # noqa: F401 (the first fills the tables)
from graphwright.ops.tables import onnx
from tests.support.browser import graph_bytes
from tests.support.frozen import export, train, weights
from tests.support.graphs import noise, v1
from tests.support.server import serving
from tests.support.shell import graphwright as command

WIDTH = 520
ROWS = tf.TensorSpec([None, WIDTH], name="rows")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer with over a mebibyte of weights, and a longer function that nothing serves."""
    folder = tmp_path_factory.mktemp("summary")
    w, b = tf.Variable(noise(0, WIDTH, WIDTH) / 20), weights(1, WIDTH)

    def other(x):
        for _ in range(30):
            x = tf.identity(tf.tanh(x))
        return x

    def layer(x):
        return tf.nn.relu(tf.nn.bias_add(x @ w, b))

    np.savez(folder / "samples.npz", rows=noise(2, 320, WIDTH))
    idle = tf.function(other, input_signature=[ROWS], autograph=False)
    return export(folder / "model", layer, w, b, idle, specs=[ROWS])


def size(path):
    files = [path] if path.is_file() else [path / "saved_model.pb", *path.glob("variables/*")]
    return sum(file.stat().st_size for file in files)


def optimized(source, output, *flags):
    status, out, err = command("optimize", source, "-o", output, *flags)
    assert status == 0, err
    return out


def next_steps(out):
    return re.findall(r"^next: (.*)$", out, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("out", []), ("out", ["--freeze"]), ("out.pb", ["--freeze"]), ("out.onnx", [])],
)
def test_sizes_are_those_on_disk_and_nodes_those_that_run(model, tmp_path, name, flags):
    out = optimized(model, tmp_path / name, *flags, "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["disk_bytes_before"] == size(model) > 4 * WIDTH**2
    assert report["disk_bytes_after"] == size(tmp_path / name)
    assert re.search(r"size on disk +1\.1\d? MB +1\.\d+ MB", out)
    request = report["request"]
    assert request["after"]["nodes"] <= request["before"]["nodes"] < 15
    assert report["nodes_before"] > 60
    assert re.search(rf"nodes that serving_default runs +{request['before']['nodes']} ", out)
    assert f"on a typical CPU, at rows [1,{WIDTH}]\nEach unknown size of rows is taken as 1" in out
    assert "constfold" not in out


def test_a_result_knows_its_size_before_it_is_saved(model, tmp_path):
    result = graphwright.optimize(model, freeze=True, constant_budget=0)
    foreseen = result.report.disk_bytes_after
    result.save(tmp_path / "out")
    assert foreseen == pytest.approx(size(tmp_path / "out"), rel=0.001)


def test_a_request_is_one_signatures(tmp_path):
    w = weights(0, 4, 4)
    source = export(tmp_path / "model", lambda x: x @ w, w, twice=lambda x: tf.tanh(x @ w) @ w)
    report = graphwright.optimize(source).report
    assert (report.request.signature, report.request.after.flops) == ("serving_default", 32)
    assert report.cost_after.flops > 3 * 32
    assert report.next_steps[1].flags == "-o MODEL.onnx --signature serving_default"


INT8 = "--quantize int8 --calibration SAMPLES.npz"
BFLOAT16 = "--set auto_mixed_precision_onednn_bfloat16=ON"
ADVICE = {
    "": ["--freeze", "-o MODEL.onnx"],
    "--freeze": ["--target cpu", "-o MODEL.onnx"],
    "--freeze --hardware t4": ["--target gpu", "-o MODEL.onnx"],
    "--freeze --target cpu": ["--target onnx -o MODEL.onnx", f"--target cpu --onednn {INT8}"],
    "--freeze --target cpu --onednn": [INT8, BFLOAT16],
    "--target onnx": [INT8],
    "--freeze --target gpu": ["--set auto_mixed_precision=ON"],
    "--target tpu": ["--freeze", BFLOAT16],
    "--freeze --target gpu --hardware p100": [],
    "--freeze --exact": [],
    "--freeze --xla graph": [],
    f"--freeze --target cpu --onednn {BFLOAT16}": [],
}


@pytest.mark.parametrize("given", ADVICE)
def test_each_next_step_changes_the_output(model, tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "SAMPLES.npz").symlink_to(model.with_name("samples.npz"))
    first, second = (tmp_path / f"{name}{'.onnx' * ('onnx' in given)}" for name in "ab")
    assert next_steps(optimized(model, first, *given.split())) == ADVICE[given]
    for step in ADVICE[given]:
        optimized(model, second, *given.split(), *step.split())
        written = tmp_path / "MODEL.onnx" if "MODEL.onnx" in step else second
        assert graph_bytes(written) != graph_bytes(first)


def test_each_flag_that_a_note_names_changes_the_output(model, tmp_path):
    given = "--freeze", "--constant-budget=0"
    out = optimized(model, tmp_path / "a", *given).partition("next:")[0]
    values = {"--shape": f"rows=2,{WIDTH}", "--constant-budget": "2MiB"}
    assert re.findall(r"--[a-z-]+", out) == list(values)
    for flag, value in values.items():
        optimized(model, tmp_path / "b", *given, flag, value)
        assert graph_bytes(tmp_path / "a") != graph_bytes(tmp_path / "b")


def test_trusting_shapes_is_advised_where_it_changes_the_output(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [2, 4], "x")
        tf.tanh(tf.reshape(tf.sin(x), [2, 4]), "y")
    (source := tmp_path / "in.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert "--trust-shapes would" in optimized(source, tmp_path / "a.pb")
    assert "--trust-shapes" not in optimized(source, tmp_path / "b.pb", "--trust-shapes")
    assert graph_bytes(tmp_path / "a.pb") != graph_bytes(tmp_path / "b.pb")


def test_a_checkpoint_is_asked_for_and_counted(tmp_path):
    def build():
        tf.matmul(v1.placeholder(tf.float32, [None, 4]), v1.Variable(noise(0, 4, 4)), name="y")

    source = train(tmp_path / "model", build)
    report = graphwright.optimize(source, fetches=["y"]).report
    assert report.disk_bytes_before == sum(f.stat().st_size for f in tmp_path.glob("model.*"))
    assert [step.flags for step in report.next_steps] == ["--freeze --checkpoint PREFIX"]
    flags = "--fetch=y", "--freeze", "--checkpoint", tmp_path / "model"
    assert "64 B of variables were frozen" in optimized(source, tmp_path / "out.pb", *flags)


def test_no_advice_is_given_that_would_change_nothing_or_fail(tmp_path):
    def steps(source, **options):
        return [step.flags for step in graphwright.optimize(source, **options).report.next_steps]

    count = weights(0, 4)
    assert steps(export(tmp_path / "counter", lambda x: count.assign_add(x[0]), count)) == []
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], "x")
        tf.nn.bias_add(x @ noise(0, 4, 4), noise(1, 4), name="y")
        tf.raw_ops.Erfinv(x=x @ noise(2, 4, 4), name="special"), tf.tanh(x, "plain")
    source = graph.as_graph_def()
    assert steps(source, fetches=["y"]) == ["--target cpu", "-o MODEL.onnx"]
    assert steps(source, fetches=["special"]) == []
    assert steps(source, fetches=["plain"]) == []


def test_the_advice_knows_only_ops_that_onnx_has():
    assert {"MatMul", "Conv2D"} < onnx.lowered() <= {*table.LOWERINGS, *table.OF_COMPLEX}


def test_a_server_gives_the_same_summary(model, tmp_path):
    with serving(tmp_path) as server:
        for flags in [], ["--freeze"]:
            local = optimized(model, tmp_path / "local", *flags)
            remote = optimized(model, tmp_path / "remote", *flags, "--server", server.address)
            assert remote.splitlines()[1:] == local.splitlines()[1:]
