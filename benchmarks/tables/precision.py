"""Mixed precision beside Grappler's: the error on a CPU, the casts, and the size of the file."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import graphwright
from benchmarks import grappler, models, running
from benchmarks.display import heading, row

_FIELDS = {"float16": "auto_mixed_precision", "bfloat16": "auto_mixed_precision_onednn_bfloat16"}
_PRODUCTS = ("MatMul", "Conv2D", "Conv2dNative", "MatMulV2", "Einsum")
_FLOAT32 = 1


def nodes_of(data):
    graph = grappler.v1.GraphDef.FromString(data)
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def grapplers(case, field):
    """In a process of its own, as it makes bfloat16 only where oneDNN is on."""
    output = case.path.with_name("mixed.pb")
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": str(int("onednn" in field))}
    command = [sys.executable, "-m", __name__, field, case.path, output, *case.fetches]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return output.read_bytes()


def results(data, case):
    with running.session(data, grappler=False) as session:
        return session.run(case.fetches, running.inputs(case))


def error_of(data, case, expected):
    try:
        got = results(data, case)
    except tf.errors.OpError:
        return "does not run"
    pairs = zip(got, expected, strict=True)
    overall = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)
    return f"{overall:.1e} ({running.relative_error(got, expected):.1e})"


def run(names):
    for title, field in _FIELDS.items():
        columns = "Error: Grappler", "graphwright", "Casts: Grappler", "graphwright"
        heading(title, *columns, "Products left in float32", "File size")
        for case in (models.case(name) for name in names if not name.startswith("training")):
            data = case.path.read_bytes()
            ends = {"fetches": case.fetches, "feeds": case.feeds}
            ours = graphwright.optimize(data, {field: "ON"}, trust_shapes=True, **ends).serialize()
            both, expected = (grapplers(case, field), ours), results(data, case)
            errors = [error_of(each, case, expected) for each in both]
            casts = [sum(node.op == "Cast" for node in nodes_of(each)) for each in both]
            products = [node for node in nodes_of(ours) if node.op.endswith(_PRODUCTS)]
            left = sum(node.attr["T"].type == _FLOAT32 for node in products)
            size = f"{len(ours) / len(data):.2f}x"
            row(case.path.stem, *errors, *casts, left, size)


if __name__ == "__main__":
    toggle, source, target, *fetches = sys.argv[1:]
    # Layout and fusion would leave a graph that only a GPU or oneDNN can run.
    settings = {toggle: "ON", "layout_optimizer": "OFF", "remapping": "OFF"}
    convert = grappler.prepare(Path(source).read_bytes(), fetches, **settings)
    with grappler.machine(with_gpu="onednn" not in toggle) as machine:
        Path(target).write_bytes(convert(machine))
