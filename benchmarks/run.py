"""Prints the tables of docs/performance.md."""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import graphwright
from benchmarks import grappler, models
from benchmarks.cases import Case
from examples import small_mobilenet

FOLDER = Path("build/bench")
NODES_PER_BLOCK = 40


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row("---", *["---:"] * (len(cells) - 1))


def timed(function):
    """Includes collecting whatever garbage the call leaves."""
    start = time.perf_counter()
    function()
    gc.collect()
    return time.perf_counter() - start


def working_nodes(data):
    graph = grappler.v1.GraphDef.FromString(data)
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return sum(node.op != "Const" for node in nodes)


def contestants(case, machine):
    data = case.path.read_bytes()
    peer = grappler.prepare(data, case.fetches)
    names = {"fetches": case.fetches, "feeds": case.feeds}
    return (
        lambda: peer(machine),
        lambda: graphwright.optimize(data, trust_shapes=True, **names).serialize(),
    )


def race(names, machine):
    heading(
        "Model", "Grappler", "graphwright", "Speed", "Nodes", "Grappler", "graphwright", "Ratio"
    )
    speeds, ratios = [], []
    for name in names:
        case = models.case(name, FOLDER)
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


def mobilenet(name, blocks):
    graph, names = (
        small_mobilenet.build(blocks),
        ([small_mobilenet.INPUT], [small_mobilenet.OUTPUT]),
    )
    return Case.save(FOLDER / f"{name}.pb", graph, *names), len(graph.node)


def in_process_of_its_own(*arguments):
    launcher = [sys.executable, "-m", "benchmarks.measure_process", sys.executable, "-m"]
    runs = [subprocess.check_output([*launcher, *arguments]).split() for _ in range(3)]
    seconds, peak = (statistics.median(map(float, side)) for side in zip(*runs, strict=True))
    return f"{seconds:.2f} s, {peak / 1e6:.0f} MB"


def whole_command():
    heading("Whole command: time, peak memory", "File", "Grappler", "graphwright")
    output = FOLDER / "output.pb"
    small = mobilenet("small_mobilenet", small_mobilenet.BLOCKS)[0]
    for case in (small, models.case("resnet50", FOLDER)):
        fetches = [f"--fetch={name}" for name in case.fetches]
        row(
            case.path.stem,
            f"{case.path.stat().st_size / 1e6:.0f} MB",
            in_process_of_its_own("benchmarks.grappler", case.path, output, *case.fetches),
            in_process_of_its_own("graphwright", "optimize", case.path, "-o", output, *fetches),
        )


def scaling(machine):
    heading("Nodes", "Grappler", "Growth", "graphwright", "Growth")
    previous = None
    for size, repeats in ((4_000, 5), (40_000, 3), (400_000, 1)):
        case, count = mobilenet("deep_mobilenet", [(8, 1)] * (size // NODES_PER_BLOCK))
        gc.freeze()
        sides = contestants(case, machine)
        times = [statistics.median(timed(side) for _ in range(repeats)) for side in sides]
        growth = (
            [f"{a / b:.1f}x" for a, b in zip(times, previous, strict=True)]
            if previous
            else ["", ""]
        )
        row(f"{count:,}", f"{times[0]:.2f} s", growth[0], f"{times[1]:.2f} s", growth[1])
        previous = times


def main():
    tables = ["race", "command", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    arguments = parser.parse_args()
    machine = grappler.machine()
    if "race" in arguments.tables:
        race(arguments.models, machine)
    if "command" in arguments.tables:
        whole_command()
    if "scaling" in arguments.tables:
        scaling(machine)
    machine.Shutdown()


if __name__ == "__main__":
    main()
