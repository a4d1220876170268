"""How the time to optimize grows with the number of nodes, beside Grappler."""

import gc
import statistics

from benchmarks import grappler
from benchmarks.contest import contestants, mobilenet, timed
from benchmarks.display import heading, row

NODES_PER_BLOCK = 40


def run(names):
    heading("Nodes", "Grappler", "Growth", "graphwright", "Growth")
    previous = None
    with grappler.machine() as machine:
        for size, repeats in ((4_000, 5), (40_000, 3), (400_000, 1)):
            case, count = mobilenet("deep_mobilenet", [(8, 1)] * (size // NODES_PER_BLOCK))
            gc.freeze()
            sides = contestants(case, machine)
            times = [statistics.median(timed(side) for _ in range(repeats)) for side in sides]
            growth = ["", ""]
            if previous:
                growth = [f"{a / b:.1f}x" for a, b in zip(times, previous, strict=True)]
            row(f"{count:,}", f"{times[0]:.2f} s", growth[0], f"{times[1]:.2f} s", growth[1])
            previous = times
