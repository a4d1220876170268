"""The time to optimize each model, and the nodes that are left, beside Grappler."""

import gc
import statistics

from benchmarks import grappler, models
from benchmarks.contest import contestants, timed, working_nodes
from benchmarks.display import heading, row


def run(names):
    heading(
        "Model", "Grappler", "graphwright", "Speed", "Nodes", "Grappler", "graphwright", "Ratio"
    )
    speeds, ratios = [], []
    cases = {name: models.case(name) for name in names}  # Freezing one needs a machine of its own.
    with grappler.machine() as machine:
        for name, case in cases.items():
            data, (theirs, ours) = case.path.read_bytes(), contestants(case, machine)
            aggressive = grappler.prepare(data, case.fetches, aggressive=True)(machine)
            left = min(map(working_nodes, (theirs(), aggressive))), working_nodes(ours())
            gc.freeze()  # TensorFlow's own objects are nobody's garbage.
            pairs = [(timed(theirs), timed(ours)) for _ in range(3)]
            speeds.append(statistics.median(a / b for a, b in pairs))
            ratios.append(left[0] / left[1])
            times = [f"{statistics.median(side):.2f} s" for side in zip(*pairs, strict=True)]
            counts = [f"{count:,}" for count in (working_nodes(data), *left)]
            row(name, *times, f"{speeds[-1]:.1f}x", *counts, f"{ratios[-1]:.2f}x")
    speed, ratio = map(statistics.geometric_mean, (speeds, ratios))
    row("geometric mean", "", "", f"{speed:.1f}x", "", "", "", f"{ratio:.2f}x")
