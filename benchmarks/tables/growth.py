"""Time and file size on awkward shapes of graph, at one and ten times their size."""

import functools
import gc
import statistics

import graphwright
from benchmarks import shapes
from benchmarks.contest import timed
from benchmarks.display import heading, row
from graphwright.support.phrases import scaled

SHAPES = {
    "A barrier of {} checks and readers": (shapes.barrier, 500),
    "{} functions that each call the next twice, frozen": (shapes.call_tree, 20),
    "{} nested calls": (shapes.call_chain, 1500),
    "{} heads on a trunk, under a memory limit out of reach": (shapes.many_heads, 100),
}
RUNS = 5


def measured(build, size):
    graph, options = build(size)
    data = graph.SerializeToString()
    optimize = functools.partial(graphwright.optimize, data, **options)
    sizes = f"{scaled(len(data), 'B')} to {scaled(len(optimize().serialize()), 'B')}"
    return statistics.median(timed(optimize) for _ in range(RUNS)), sizes


def run(names):
    gc.freeze()  # Collecting what the imports left would hide the growth.
    heading("Shape", "Time", "File", "Time at ten times", "File", "Growth")
    for text, (build, size) in SHAPES.items():
        (short, small), (long, large) = measured(build, size), measured(build, 10 * size)
        cells = f"{short:.2f} s", small, f"{long:.2f} s", large, f"{long / short:.1f}x"
        row(text.format(f"{size:,}"), *cells)
