"""Runs the original with imitated rounding errors, as often as a comparison needs it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np

from graphwright.errors import RunError
from graphwright.executors.program import Program
from graphwright.ir import Array
from graphwright.verification.comparison import ExpectedOutput, is_alike, is_inexact
from graphwright.verification.perturbation import Perturbation
from graphwright.verification.reference import ReferenceRuns
from graphwright.verification.tolerances import Precision
from graphwright.verification.trials import VARIABLE, ReferenceRun, Runner

_MAX_PERTURBED_RUNS = 12


class NoiseEstimator:
    """Holds the expected outputs, and estimates how far rounding moves their elements."""

    def __init__(self, reference: ReferenceRuns, runner_of: Callable[[Program], Runner]) -> None:
        self._reference, self._runner_of = reference, runner_of
        self._saved = reference.program.saved
        self.expected = {run: self._expected(run) for run in reference.runs}
        self._moved: dict[Precision, dict[tuple[ReferenceRun, str], Array]] = defaultdict(dict)
        self._counts: dict[tuple[Precision, bool], int] = defaultdict(int)

    def _expected(self, run: ReferenceRun) -> dict[str, ExpectedOutput]:
        def like(x: Array, other: Array | None) -> Array | None:
            return other if other is not None and is_alike(x, other) else None

        def start(name: str) -> Array | None:
            bare = name.removeprefix(VARIABLE)
            if bare == name or not run.trial.fetches:
                return None
            return run.trial.variables.get(bare, self._saved.get(bare))

        found = {
            name: ExpectedOutput(x, like(x, run.paired.get(name)), like(x, start(name)))
            for name, x in run.results.items()
        }
        floats = [each for each in found.values() if is_inexact(each.value)]
        for each in floats:
            each.largest = float(each.sizes.max(initial=0))
        # An update that should be zero is all rounding, and shows as such only beside the others.
        updated = [each for each in floats if each.start is not None]
        step = max((each.largest for each in updated), default=0)
        for each in updated:
            each.largest = step
        return found

    def movements(self, run: ReferenceRun, name: str, precision: Precision) -> Iterator[Array]:
        """Yield each element's furthest movement so far, and again after each perturbed run."""
        while True:
            series = precision, bool(run.trial.fetches)
            yield self._moved[precision].get((run, name), np.zeros(()))
            if self._counts[series] == _MAX_PERTURBED_RUNS:
                return
            self._counts[series] += 1
            self._run_perturbed(*series, Perturbation(precision, self._counts[series]))

    def _run_perturbed(
        self, precision: Precision, is_step: bool, perturbation: Perturbation
    ) -> None:
        reference, moved = self._reference, self._moved[precision]
        # The initializers are run apart, and only if it is one of their results that is in doubt.
        runs = [run for run in reference.runs if bool(run.trial.fetches) == is_step]
        perturbed = reference.program.edited(perturbation.constants)
        with closing(self._runner_of(perturbed)) as runner:
            starts = perturbation.arrays({**self._saved, **runs[0].trial.variables})
            for run in runs:
                feeds = perturbation.arrays(run.trial.feeds)
                try:
                    found = runner.run(
                        dataclasses.replace(run.trial, feeds=feeds, variables=starts)
                    )
                except RunError:
                    continue
                for name, expected in self.expected[run].items():
                    if name in found and is_alike(expected.value, found[name]):
                        start = starts.get(name.removeprefix(VARIABLE))
                        movement = expected.movement(found[name], start)
                        if not _is_ruined(expected.value, movement):
                            moved[run, name] = np.maximum(moved.get((run, name), 0), movement)


def _is_ruined(value: Array, movement: Array) -> bool:
    """Whether a perturbed run left the domain of some op, and so says nothing of rounding."""
    return is_inexact(value) and 2 * int(np.isinf(movement).sum()) > movement.size
