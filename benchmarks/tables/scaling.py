"""How the time to optimize grows with the number of nodes, beside Grappler."""

import gc
import statistics

from benchmarks import grappler
from benchmarks.contest import contestants, mobilenet, timed
from benchmarks.display import heading, row

NODES_PER_BLOCK = 40
MOST_RUNS, ENOUGH_SECONDS = 9, 90


def median_time(function):
    times = []
    while len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS:
        times.append(timed(function))
    return statistics.median(times)


def run(names):
    heading("Nodes", "Grappler", "Growth", "graphwright", "Growth")
    previous = None
    with grappler.machine() as machine:
        for size in (4_000, 40_000, 400_000):
            case, count = mobilenet("deep_mobilenet", [(8, 1)] * (size // NODES_PER_BLOCK))
            gc.freeze()
            sides = contestants(case, machine)
            times = list(map(median_time, sides))
            growth = ["", ""]
            if previous:
                growth = [f"{a / b:.1f}x" for a, b in zip(times, previous, strict=True)]
            row(f"{count:,}", f"{times[0]:.2f} s", growth[0], f"{times[1]:.2f} s", growth[1])
            previous = times
