"""The peak memory and the time of a deep gradient, beside Grappler's memory optimizer."""

import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

import graphwright
from benchmarks import grappler, running
from benchmarks.cases import FOLDER
from benchmarks.display import heading, row

LAYERS, ROWS, WIDTH, LIMIT = 36, 65536, 128, "500MB"
FETCHES = [f"gradient_{layer}:0" for layer in range(LAYERS)]
ROUNDS, STEPS = 3, 3


def build():
    draw = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        y = running.v1.placeholder(tf.float32, [ROWS, WIDTH], "x")
        arrays = draw.normal(0, WIDTH**-0.5, (LAYERS, WIDTH, WIDTH))
        weights = [tf.constant(array, tf.float32) for array in arrays]
        for w in weights:
            y = tf.tanh(y @ w)
        for layer, gradient in enumerate(tf.gradients(tf.reduce_mean(y * y), weights)):
            tf.identity(gradient, f"gradient_{layer}")
    return graph.as_graph_def().SerializeToString()


def measure(path):
    """The process's growth over the loaded graph and its feed, and the median time of a step."""
    session = running.session(Path(path).read_bytes())
    feeds = {"x:0": np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)}
    process, done = psutil.Process(), threading.Event()
    sizes, times = [process.memory_info().rss], []

    def watch():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    for _ in range(STEPS + 1):
        start = time.perf_counter()
        gradients = session.run(FETCHES, feeds)
        times.append(time.perf_counter() - start)
    done.set()
    print(max(sizes) - sizes[0], statistics.median(times[1:]), np.abs(gradients).sum())


def run(names):
    data, config = build(), {"memory_optimization": "HEURISTICS"}
    ours = graphwright.optimize(
        data, config, fetches=FETCHES, trust_shapes=True, memory_limit=LIMIT
    )
    with grappler.machine() as machine:
        theirs = grappler.prepare(data, FETCHES, **config)(machine)
    graphs = {
        "as it is": (data, ours.report.cost_before.peak_bytes),
        "Grappler, HEURISTICS": (theirs, None),
        f"graphwright, HEURISTICS and {LIMIT}": (
            ours.serialize(),
            ours.report.cost_after.peak_bytes,
        ),
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    path, runs = FOLDER / "gradient.pb", {name: [] for name in graphs}
    for name, (graph, _) in [*graphs.items()] * ROUNDS:
        path.write_bytes(graph)
        printed = subprocess.check_output([sys.executable, "-m", __name__, path])
        runs[name].append(list(map(float, printed.split())))
    heading(f"Gradient of {LAYERS} tanh layers", "Peak", "Ratio", "Predicted", "Step", "Ratio")
    first_peak, first_time, first_sum = np.median(runs["as it is"], 0)
    for name, (_, predicted) in graphs.items():
        peak, seconds, checksum = np.median(runs[name], 0)
        np.testing.assert_allclose(checksum, first_sum, 1e-4)
        memory = f"{peak / 1e6:,.0f} MB", f"{peak / first_peak:.2f}x"
        guess = f"{predicted / 1e6:,.0f} MB" if predicted else ""
        row(name, *memory, guess, f"{seconds:.2f} s", f"{seconds / first_time:.2f}x")


if __name__ == "__main__":
    measure(sys.argv[1])
