"""Time and peak memory of the whole command, beside a script that calls Grappler."""

import statistics
import subprocess
import sys

from benchmarks import models
from benchmarks.cases import FOLDER
from benchmarks.contest import mobilenet
from benchmarks.display import heading, row


def in_process_of_its_own(*arguments):
    launcher = [sys.executable, "-m", "benchmarks.measure_process", sys.executable, "-m"]
    runs = [subprocess.check_output([*launcher, *arguments]).split() for _ in range(3)]
    seconds, peak = (statistics.median(map(float, side)) for side in zip(*runs, strict=True))
    return f"{seconds:.2f} s, {peak / 1e6:.0f} MB"


def run(names):
    heading("Whole command: time, peak memory", "File", "Grappler", "graphwright")
    output = FOLDER / "output.pb"
    for case in (mobilenet("small_mobilenet")[0], models.case("resnet50")):
        fetches = [f"--fetch={name}" for name in case.fetches]
        row(
            case.path.stem,
            f"{case.path.stat().st_size / 1e6:.0f} MB",
            in_process_of_its_own("benchmarks.grappler", case.path, output, *case.fetches),
            in_process_of_its_own("graphwright", "optimize", case.path, "-o", output, *fetches),
        )
