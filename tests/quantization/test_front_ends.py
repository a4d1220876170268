"""A SavedModel in 8 bits through the command, the service, job files, the page and tuning."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.protos.service_pb2 import OptimizeRequest
from graphwright.protos.service_pb2_grpc import OptimizerStub
from tests.support import browser, engines, shell
from tests.support.quantized import Layers, error, normal
from tests.support.saved_models import contents, serve
from tests.support.server import serving

FOR_TENSORFLOW = "--freeze", "--target=cpu", "--onednn"
UNSEEN = normal(1, 5, (8, 8, 4))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """As Keras exports it: two signatures and a function, each with its copy of the layers."""
    folder, n, root = tmp_path_factory.mktemp("int8"), Layers(), tf.Module()
    shapes = (3, 3, 4, 64), (3, 3, 64, 64), (4096, 32)
    root.held = first, second, last = [tf.Variable(n.weights(*shape)) for shape in shapes]

    def scores(image):
        x = tf.nn.relu(tf.nn.conv2d(image, first, 1, "SAME"))
        x = tf.nn.relu(tf.nn.conv2d(x, second, 1, "SAME") + x)
        return {"scores": tf.reshape(x, [-1, 4096]) @ last}

    root.serve = tf.function(scores, [tf.TensorSpec([None, 8, 8, 4], name="image")])
    tf.saved_model.save(
        root, str(folder / "model"), {"serve": root.serve, "serving_default": root.serve}
    )
    np.savez(folder / "samples.npz", image=normal(0, 16, (8, 8, 4)))
    return folder / "model", folder / "samples.npz", root.serve(UNSEEN)["scores"].numpy()


def quantize(saved, output, *flags):
    return shell.graphwright(
        "optimize", saved[0], "-o", output, "--quantize=int8", "--calibration", saved[1], *flags
    )


def size(folder):
    return sum(map(len, contents(folder).values()))


@pytest.mark.parametrize("budget", ["0", "1GB"])
def test_a_saved_model_is_small_and_is_called_as_before(saved, tmp_path, budget):
    output, report = tmp_path / "int8", tmp_path / "report.json"
    done = quantize(
        saved,
        f"{output}/",
        *FOR_TENSORFLOW,
        "--constant-budget",
        budget,
        "--report",
        report,
        "--verify",
    )
    assert (done.status, done.err) == (0, "")
    assert "Error on 4 of 16 samples, held back and run on tensorflow" in done.out
    assert "the top class agrees in" in done.out
    assert "100.0% in int8" in done.out
    accuracy = json.loads(report.read_text())["accuracy"]
    assert [each["name"] for each in accuracy["outputs"]] == [
        "serve/scores",
        "serving_default/scores",
    ]
    assert budget != "0" or size(output) < 0.35 * size(saved[0])
    loaded = tf.saved_model.load(str(output))
    answers = serve(output, [("serve", {"image": UNSEEN})])
    answers += loaded.serve(UNSEEN), loaded.signatures["serving_default"](image=tf.constant(UNSEEN))
    assert all(1e-3 < error(np.array(each["scores"]), saved[2]) < 0.1 for each in answers)
    again = shell.graphwright("optimize", output, "-o", tmp_path / "again", *FOR_TENSORFLOW)
    assert (again.status, again.err) == (0, "")
    (answer,) = serve(tmp_path / "again", [("serve", {"image": UNSEEN})])
    assert error(answer["scores"], answers[0]["scores"]) < 1e-3


def test_samples_follow_the_names_of_the_original(saved, tmp_path):
    np.savez(path := tmp_path / "x.npz", **{"serving_default_image:0": normal(0, 16, (8, 8, 4))})
    flags = (
        "--rename",
        "image=pixels",
        "--rename",
        "scores=logits",
        "--signature",
        "serving_default",
    )
    for samples in saved[1], path:
        done = quantize((saved[0], samples), tmp_path / "int8.onnx", *flags, "--verify")
        assert (done.status, done.err) == (0, "")
        (got,) = engines.run(
            engines.session_of(tmp_path / "int8.onnx"), {"pixels": UNSEEN}, ["logits"]
        )
        assert error(got, saved[2]) < 0.1


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 2, "needs an .onnx output, or --target cpu --onednn"),
        (["--target=onnx"], 2, "only an .onnx output"),
        ([*FOR_TENSORFLOW, "--exact"], 2, "cannot hold with --exact"),
        ([*FOR_TENSORFLOW, "--max-error=0"], 2, "must be above 0"),
        ([*FOR_TENSORFLOW, "--max-error=nan"], 2, "must be above 0"),
        ([*FOR_TENSORFLOW, "--quantize=off"], 2, "is for a pass that lowers the precision"),
        ([*FOR_TENSORFLOW, "--max-error=1e-6"], 1, "no layer can leave float32"),
    ],
)
def test_what_cannot_be_done_writes_nothing(saved, tmp_path, flags, status, message):
    done = quantize(saved, tmp_path / "out", *flags)
    assert (done.status, message in done.err, [*tmp_path.iterdir()]) == (status, True, [])


@pytest.mark.parametrize("flag", ["--quantize=int8", "--max-error=0.1"])
def test_both_flags_need_samples(saved, tmp_path, flag):
    done = shell.graphwright("optimize", saved[0], "-o", tmp_path / "out.onnx", flag)
    assert (done.status, "needs --calibration" in done.err) == (2, True)


def test_the_samples_are_never_overwritten(saved):
    before = saved[1].read_bytes()
    done = quantize(saved, saved[1], *FOR_TENSORFLOW)
    assert (done.status, "calibration" in done.err, saved[1].read_bytes()) == (2, True, before)


def test_a_server_optimizes_and_the_client_calibrates(saved, tmp_path):
    with serving(tmp_path) as server:
        for name, flags in ("int8.onnx", ()), ("int8.pb", FOR_TENSORFLOW):
            here, there = tmp_path / name, tmp_path / f"remote_{name}"
            assert quantize(saved, here, *flags).status == 0
            assert quantize(saved, there, *flags, "--server", server.address).status == 0
            assert here.read_bytes() == there.read_bytes()
        request = OptimizeRequest(options={"quantize": "int8", "calibration": str(saved[1])})
        with (
            grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
            pytest.raises(grpc.RpcError, match="cannot calibrate"),
        ):
            OptimizerStub(channel).Optimize(request)


def test_a_job_is_done_again_when_its_samples_change(saved, tmp_path):
    job = f'job {{ input: "{saved[0]}" output: "int8.onnx" quantize: "int8" calibration: "data" }}'
    (tmp_path / "jobs.pbtxt").write_text(job)
    done = shell.graphwright("batch", tmp_path / "jobs.pbtxt")
    assert (done.status, "the calibration data does not exist" in done.err) == (2, True)
    (tmp_path / "data").mkdir()
    written = []
    for seed in 0, 1:
        np.savez(tmp_path / "data/0.npz", image=normal(seed, 16, (8, 8, 4)))
        assert shell.graphwright("batch", tmp_path / "jobs.pbtxt").status == 0
        written.append((tmp_path / "int8.onnx").read_bytes())
    assert written[0] != written[1]
    assert "1 skipped" in shell.graphwright("batch", tmp_path / "jobs.pbtxt").out


def test_the_page_gives_the_error_and_the_layers_that_stayed(saved, tmp_path):
    options = {"target": "cpu", "onednn": True, "quantize": "int8", "calibration": saved[1]}
    whole = graphwright.optimize(saved[0], **options).report.accuracy.error
    page, dump = tmp_path / "report.html", tmp_path / "dump"
    result = graphwright.optimize(
        saved[0], max_error=whole * 0.8, report=page, dump=dump, **options
    )
    accuracy = result.report.accuracy
    assert (result.report.warnings, len([*dump.glob("*_quantize.pb")])) == ([], 1)
    with browser.chromium() as running, browser.opened(running, page) as shown:
        assert f"serve/scores: {accuracy.error:.3g}, and the top class" in shown.inner_text(
            "#errors"
        )
        assert f"{accuracy.shares['int8']:.1%}" in shown.inner_text("#shares")
        shown.click("#stayed summary")
        shown.click("#stayed button")
        assert next(iter(accuracy.stayed)) in shown.inner_text("#details")
        shown.fill("#search", "rule:quantize_layer")
        assert "quantize_layer" in shown.inner_text("#details")


def test_a_terminal_gets_a_progress_bar(saved, tmp_path):
    np.savez(samples := tmp_path / "many.npz", image=normal(0, 400, (8, 8, 4)))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "graphwright", "optimize", saved[0], "-o", tmp_path / "x.onnx"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    flags, shown = ["--quantize=int8", "--calibration", samples], b""
    with subprocess.Popen([*command, *flags], stderr=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.returncode == 0
    assert " of 300" in shown.decode(errors="replace")
    assert "━" in shown.decode(errors="replace")


def test_tuning_tries_the_precisions_and_the_executors(saved):
    tuned = graphwright.tune(saved[0], calibration=saved[1], max_error=0.2, seconds=24, threads=1)
    found = {attempt.choice.split(",")[0]: attempt for attempt in tuned.attempts}
    assert [*found][:2] == ["int8", "bfloat16"]
    assert {"the onnxruntime executor", "the xla executor"} <= found.keys()
    assert tuned.untuned.error < 1e-5 < found["int8"].error < 0.2
    assert found["int8"].size < 0.5 * tuned.untuned.size
    assert found["int8"].latency > 0
    assert graphwright.optimize(saved[0], **tuned.arguments).serialize() == tuned.result.serialize()


def test_a_precision_that_is_asked_for_is_kept_and_its_job_repeats_it(saved, tmp_path):
    output = tmp_path / "tuned.onnx"
    flags = "--quantize=int8", "--calibration", saved[1], "--seconds=1"
    done = shell.graphwright("tune", saved[0], "-o", output, *flags)
    assert (done.status, done.err) == (0, "")
    assert done.out.split()[:5] == ["choice", "latency", "speed", "error", "size"]
    assert "100.0% in int8" in done.out
    tuned = output.read_bytes()
    output.unlink()
    assert shell.graphwright("batch", f"{output}.job.pbtxt").status == 0
    assert output.read_bytes() == tuned


def test_filters_in_bfloat16_stay_constants_whatever_the_budget(saved, tmp_path):
    config = {"auto_mixed_precision_onednn_bfloat16": "ON"}
    graphwright.optimize(saved[0], config, freeze=True, target="cpu", constant_budget=0).save(
        f"{tmp_path}/half/"
    )
    stored = [shape for _, shape in tf.train.list_variables(f"{tmp_path}/half/variables/variables")]
    assert [4096, 32] in stored
    assert [3, 3, 64, 64] not in stored
