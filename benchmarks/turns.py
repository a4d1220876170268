"""Times several ways to compute one result, in turns and by CPU time."""

import statistics
import time

from benchmarks import running

SECONDS = 4


def in_turns(steps, tolerance=1e-3):
    """The first step's median time, and how many times as fast each other one is."""
    first = [step() for step in steps]
    assert all(running.relative_error(result, first[0]) < tolerance for result in first)
    rounds, end = [], time.monotonic() + SECONDS
    while len(rounds) < 7 or time.monotonic() < end:
        rounds.append([])
        for step in steps:
            start = time.process_time()
            step()
            rounds[-1].append(time.process_time() - start)
    ratios = [
        statistics.median(times[0] / times[i] for times in rounds) for i in range(1, len(steps))
    ]
    return statistics.median(times[0] for times in rounds), ratios
