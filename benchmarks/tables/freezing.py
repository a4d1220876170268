"""Freezing beside TensorFlow's own, and the memory that 3 GB of variables take."""

import contextlib
import gc
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import graphwright
from benchmarks import models
from benchmarks.cases import FOLDER
from benchmarks.contest import timed, working_nodes
from benchmarks.display import heading, row
from benchmarks.tables.command import in_process_of_its_own

SIGNATURE = "serving_default"
LAYERS, WIDTH = 12, 8000


def by_tensorflow(folder, output):
    loaded = tf.saved_model.load(str(folder))  # It owns the variables, so it must stay alive.
    function = convert_variables_to_constants_v2(loaded.signatures[SIGNATURE])
    output.write_bytes(function.graph.as_graph_def().SerializeToString())


def by_graphwright(folder, output):
    graphwright.optimize(folder, freeze=True, signatures=[SIGNATURE]).save(output)


def compared(name, scratch):
    with contextlib.redirect_stdout(io.StringIO()):
        folder = models.saved_model(name)
    sides = (by_tensorflow, scratch / "theirs.pb"), (by_graphwright, scratch / "ours.pb")
    gc.collect()
    gc.freeze()  # TensorFlow's own objects are nobody's garbage.
    rounds = [
        [timed(lambda f=f, path=path: f(folder, path)) for f, path in sides] for _ in range(3)
    ]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    nodes = (f"{working_nodes(path.read_bytes()):,}" for _, path in sides)
    row(name, f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.1f}x", *nodes)
    return theirs / ours


def large_model(folder):
    """Returns its inputs and outputs."""
    root = tf.Module()
    root.kernels = [tf.Variable(tf.random.normal([WIDTH, WIDTH], 0, 0.01)) for _ in range(LAYERS)]
    root.biases = [tf.Variable(tf.random.normal([WIDTH])) for _ in range(LAYERS)]

    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH], name="x")], autograph=False)
    def apply(x):
        for kernel, bias in zip(root.kernels, root.biases, strict=True):
            x = tf.tanh(x @ kernel + bias)
        return x

    tf.saved_model.save(root, str(folder), apply)
    return (x := tf.ones([1, WIDTH])), apply(x)


def run(names):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as temporary:
        scratch = Path(temporary)
        heading(
            "Freezing", "TensorFlow", "graphwright", "Speed", "Nodes: TensorFlow", "graphwright"
        )
        ratios = [compared(n, scratch) for n in names if not n.startswith(("plain", "training"))]
        if ratios:
            row("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.1f}x", "", "")

        x, want = large_model(scratch / "large")
        size = sum(path.stat().st_size for path in (scratch / "large/variables").iterdir())
        heading(f"A SavedModel with {size / 1e9:.1f} GB of variables", "Time, peak memory", "Error")
        for flags in (), ("--freeze",):
            command = "graphwright", "optimize", scratch / "large", "-o", scratch / "result", *flags
            cost = in_process_of_its_own(*command)
            loaded = tf.saved_model.load(str(scratch / "result"))
            (got,) = loaded.signatures[SIGNATURE](x=x).values()
            del loaded
            row(" ".join(["optimize", *flags]), cost, f"{np.abs(got - want).max():.0e}")
