import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphwright
from tests.support.graphs import Optimized, noise, run, v1

EXAMPLES = Path(__file__).parents[1] / "examples"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True)


def read(path):
    return v1.GraphDef.FromString(path.read_bytes())


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    python(EXAMPLES / "demo.py", folder)
    return folder


def test_the_demo_folds_every_batch_norm_and_keeps_the_logits(demo):
    before, after = read(demo / "mobilenet.pb"), read(demo / "mobilenet_optimized.pb")
    assert not {"Mul", "Add", "Rsqrt", "Identity"} & {node.op for node in after.node}
    feeds = {"image:0": noise(0, 2, 128, 128, 3)}
    got, want = (run(graph, ["logits:0"], feeds) for graph in (after, before))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_the_example_config_has_no_setting_without_effect(demo):
    after = Optimized(graphwright.optimize(demo / "mobilenet.pb", EXAMPLES / "rewriter.pbtxt"))
    assert "debug_stripper" in [entry.name for entry in after.report.passes]
    assert after.report.warnings == []


def test_the_example_pass_places_convolutions(demo):
    python(EXAMPLES / "custom_pass.py", demo / "mobilenet.pb", demo / "placed.pb")
    placed = {node.device for node in read(demo / "placed.pb").node if node.op == "Conv2D"}
    assert placed == {"/device:CPU:0"}
