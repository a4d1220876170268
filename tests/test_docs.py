"""The manual covers the product, and its examples run."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from tests.support import shell
from tests.support.frozen import export, train, weights
from tests.support.graphs import noise, v1

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def first_cells(page):
    return re.findall(r"^\| `([\w-]+)[^|]*\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/(\w+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def test_each_field_of_rewriter_config_has_one_row():
    fields = RewriterConfig.DESCRIPTOR.fields_by_name
    assert len(fields) == 37
    assert sorted(first_cells("config.md")) == sorted(fields)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


CHECKS = {
    "parallel.md": """
assert model.optimizer.iterations.numpy() == 3
with graphwright.Runtime("numpy", cpu_devices=2).load("build/two") as session:
    session.run({"x": np.ones((7, 6, 8), np.float32), "y": np.ones((7, 1), np.float32)}, ["loss"])
    assert session.variables()["adam/iteration"] == 1
"""
}


@pytest.mark.parametrize("page", ["running.md", "jax.md", "parallel.md", "looking.md", "onnx.md"])
def test_the_python_example_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text("\n".join([*blocks, CHECKS.get(page, "")]))
    assert blocks
    for arguments in ([ROOT / "examples/demo.py", "build/demo"], ["example.py"]):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("graphwright ")
    ]


def training_graph():
    images = tf.sin(v1.placeholder(tf.float32, [None, 4]), "images")
    flag = v1.placeholder(tf.bool, [], "is_training")
    with tf.device("/cpu:0"), tf.name_scope("tower"):
        tf.matmul(tf.cond(flag, lambda: -images, lambda: images), noise(0, 4, 400), name="logits")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{x}.md" for x in ("serving", "surgery", "looking", "onnx", "precision")),
    ],
)
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    subprocess.run([sys.executable, "examples/demo.py"], check=True, capture_output=True)
    w = weights(0, 4, 4)
    export(tmp_path / "saved_model", lambda x: x @ w, w)
    for prefix in "model", "train/model.ckpt-900":
        train(tmp_path / prefix, lambda: tf.square(v1.get_variable("w", [4]), "logits"))
    with tf.Graph().as_default() as graph:
        training_graph()
    Path("train.pb").write_bytes(graph.as_graph_def().SerializeToString())
    np.savez("samples.npz", x=noise(1, 32, 4))
    assert commands_of(page)
    # Tuning takes minutes, and has tests of its own.
    for arguments in (each for each in commands_of(page) if each[0] not in ("tune", "batch")):
        finished = shell.graphwright(*arguments)
        assert (finished.status, finished.err) == (arguments[0] == "diff", ""), arguments


def test_the_internals_name_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.txt))`", (ROOT / "docs/internals.md").read_text())
    assert len(paths) > 30
    assert [
        p for p in paths if not ((ROOT / p).exists() or (ROOT / "graphwright" / p).exists())
    ] == []


def test_the_run_that_the_internals_follow():
    page = (ROOT / "docs/internals.md").read_text()
    graph = runpy.run_path(ROOT / "examples/small_mobilenet.py")["build"]()
    report = graphwright.optimize(graph, fetches=["probabilities"], target="cpu").report
    assert f"of {report.nodes_before} nodes" in page
    assert f"the {report.nodes_after} nodes" in page
    for entry in (entry for entry in report.passes if entry.rules):
        assert f"| `{entry.name}` | {', '.join(f'`{rule}`' for rule in entry.rules)} |" in page
