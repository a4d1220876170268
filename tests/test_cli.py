"""The command, as seen from a shell."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from graphwright.protos.graph_pb2 import GraphDef
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SavedModel
from tests.support.plain import SAMPLE, command, const, node, ops, optimize, parse
from tests.support.shell import graphwright


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path("in.pbtxt")).write_text(SAMPLE)
    return path


def run(*arguments, output="out.pb"):
    return graphwright("optimize", "in.pbtxt", "-o", output, *arguments)


def written():
    return GraphDef.FromString(Path("out.pb").read_bytes())


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_the_table_and_the_report_agree_with_the_files():
    status, out, err = run("--report", "reports/run.json", "--verbose")
    assert (status, err) == (0, "")
    sizes = parse(SAMPLE).ByteSize(), Path("out.pb").stat().st_size
    counted = {row[0]: row[1:3] for row in rows(out)}
    assert counted["size on disk"] == [f"{len(SAMPLE)} B", f"{sizes[1]} B"]
    assert counted["nodes in the file"] == ["7", "4"]
    assert counted["bytes of the graph"] == list(map(str, sizes))
    assert out.endswith("note: No fetch was given, so all nodes that nothing uses stay: logits\n")

    report = json.loads(Path("reports/run.json").read_text())
    assert (report["bytes_before"], report["bytes_after"]) == sizes
    assert (report["nodes_after"], report["format"], report["feeds"]) == (4, "GraphDef", ["x"])
    passes = [[entry["name"], str(entry["changes"])] for entry in report["passes"]]
    assert [row[:2] for row in rows(out)[-3 - len(passes) : -3]] == passes
    folding = next(entry for entry in report["passes"] if entry["name"] == "constfold")
    assert sum(folding["rules"].values()) == folding["changes"] == 1


@pytest.mark.parametrize(
    ("output", "graph_in"),
    [
        ("out.pb", lambda path: GraphDef.FromString(path.read_bytes())),
        ("new/folder/out.bytes", lambda path: GraphDef.FromString(path.read_bytes())),
        ("out.pbtxt", lambda path: parse(path.read_text())),
        ("OUT.PBTXT", lambda path: parse(path.read_text())),
        ("out.meta", lambda path: MetaGraphDef.FromString(path.read_bytes()).graph_def),
        (
            "out",
            lambda path: (
                SavedModel.FromString((path / "saved_model.pb").read_bytes())
                .meta_graphs[0]
                .graph_def
            ),
        ),
    ],
)
def test_the_output_format_follows_its_name_and_an_old_output_is_replaced(output, graph_in):
    assert run("--fetch", "five", output=output).status == 0
    assert run(output=output).status == 0
    assert graph_in(Path(output)) == optimize(SAMPLE)[0]
    assert not list(Path().rglob(".graphwright-*"))


@pytest.mark.parametrize("name", ["first.pb", "first.meta", "first.meta.pbtxt", "first"])
def test_the_input_format_follows_its_content(name):
    run("--set", "disable_meta_optimizer=true", output=name)
    Path(name).rename("misnamed.txt")
    assert graphwright("optimize", "misnamed.txt", "-o", "out.pb").status == 0
    assert written() == optimize(SAMPLE)[0]


def test_set_overrides_the_config_and_warnings_go_to_standard_error():
    Path("config.json").write_text('{"constantFolding": "OFF", "remapping": "ON"}')
    status, _, err = run("--config", "config.json")
    assert (status, err) == (0, "warning: remapping fuses nothing unless --target is cpu or gpu\n")
    assert ops(written())["five"] == "AddV2"
    run("--config", "config.json", "--set", "constant_folding=ON")
    assert ops(written())["five"] == "Const"


def test_feeds_fetches_and_shapes():
    assert run("--feed", "copy", "--fetch", "scaled:0", "--shape", "copy=1,?,3").status == 0
    assert ops(written()) == {"copy": "Placeholder", "five": "Const", "scaled": "Mul"}
    fed = next(item for item in written().node if item.name == "copy")
    assert [dim.size for dim in fed.attr["shape"].shape.dim] == [1, -1, 3]


@pytest.mark.parametrize(
    ("arguments", "tile", "tanh"),
    [
        ([], "Const", "Const"),
        (["--fold-limit", "1KiB"], "Tile", "Const"),
        (["--exact"], "Const", "Tanh"),
    ],
)
def test_options_that_limit_folding(sample, arguments, tile, tanh):
    graph = const("c", [1, 2], [2]) + const("times", 500, [1], "INT32")
    sample.write_text(graph + node("tile", "Tile", "c", "times") + node("tanh", "Tanh", "c"))
    run(*arguments)
    assert (ops(written())["tile"], ops(written())["tanh"]) == (tile, tanh)


@pytest.mark.parametrize("arguments", ["--shape x=1x3", "--fold-limit lots", "--target npu"])
def test_bad_usage(arguments):
    status, _, err = run(*arguments.split())
    assert status == 2
    assert f"Invalid value for '{arguments.split()[0]}'" in err


def test_failed_work_has_status_1_and_leaves_the_old_output(sample):
    Path("out.pb").write_text("old")
    sample.write_text(SAMPLE + const("whole", 1, dtype="INT32") + node("y", "Sub", "x", "whole"))
    verify = "post_optimization_verifier_config.structure_verifier=ON"
    status, _, err = run("--set", verify, "--report", "report.json")
    assert status == 1
    assert err.startswith("error: the structure verifier failed after round 1: node 'y'")
    assert sorted(path.name for path in Path().iterdir()) == ["in.pbtxt", "out.pb"]
    assert Path("out.pb").read_text() == "old"


def test_passes_prints_the_plan():
    settings = "optimizers=loop,arithmetic", "arithmetic_optimization=AGGRESSIVE"
    status, out, _ = graphwright("passes", *(f"--set={setting}" for setting in settings))
    assert status == 0
    assert rows(out)[1:] == [["1", "loop", "1"], ["2", "arithmetic", "2", "aggressive"]]
    assert ["-", "debug_stripper", "0", "off"] in rows(graphwright("passes", "--all").out)
    assert rows(graphwright("passes", "--target=onnx").out)[-1][1] == "onnx"
    assert graphwright("passes", "--set=disable_meta_optimizer=true").out == "No pass would run.\n"


def test_odd_names_stay_text(sample):
    sample.write_bytes((SAMPLE + node(r"[bold]\033[2J\n世", "Sin", "x")).encode())
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = command("optimize", sample, "-o", "out.pb", env=environment, check=True)
    assert done.stdout.endswith(r"stay: logits, [bold]\x1b[2J\n\u4e16" + "\n")


def test_progress_shows_on_a_terminal():
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "graphwright", "optimize", "in.pbtxt", "-o", "out.pb"]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(ours, 4096):
                shown += chunk
        table = process.stdout.read()
    os.close(ours)
    assert b"reading" in shown and b"writing" in shown
    assert b"nodes" in table and b"\x1b" not in table


def test_a_plain_run_imports_nothing_slow():
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = command("optimize", "in.pbtxt", "-o", "out.pb", env=environment, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "numpy" in imported
    assert not imported & {"tensorflow", "ml_dtypes", "rich", "networkx", "grpc", "jax"}
