"""Compares other models with what the original gave."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np

from graphwright import executors
from graphwright.errors import InputError, RunError
from graphwright.executors import placement
from graphwright.executors.interface import Executor, Session, Setup
from graphwright.executors.program import Program
from graphwright.formats.model import Model
from graphwright.formats.references import node_name
from graphwright.ir import Array, Unsupported
from graphwright.options import Options
from graphwright.surgery import renaming, selection
from graphwright.verification import Check, Verdict, obstacles, tolerances
from graphwright.verification.evidence import Evidence, Exhibit
from graphwright.verification.trials import VARIABLE

_UPDATE_SLACK = 10
"""An update is a difference of larger numbers, so it is allowed this many tolerances."""
_NOISE_SLACK = 10
_FINENESS = 100
"""A tolerance is about a thousand times the last bit, so a scale can be this much smaller."""


class Judge:
    def __init__(self, original: Model, other: Model, options: Options, check: Check) -> None:
        original, options, _ = selection.select(original, options)
        self._original, self._check, self._renames = original, check, options.renames
        firsts, seconds = self._programs(original), self._programs(other)
        self._executor = _choose_executor(check, [*firsts, *seconds])
        pairs = list(zip(firsts, seconds, strict=True))
        replicas = max(map(placement.replicas_of, seconds))
        self._evidence = [
            Evidence(each, self._executor, options, check, replicas) for each in firsts
        ]
        derived = max(tolerances.tolerance(a.module, b.module, options) for a, b in pairs)
        self._tolerance = derived if check.tolerance is None else check.tolerance
        self._precision = tolerances.narrowest_float(p.module for p in (*firsts, *seconds))
        self._noise, self._scales = functools.cache(self._noise_in), functools.cache(_scales)

    def _programs(self, model: Model) -> list[Program]:
        """One for each graph of the original."""
        parts = self._original.parts
        tags = [part.header.meta_info_def.tags for part in parts] if len(parts) > 1 else [()]
        return [Program.of(model, each if len(model.parts) > 1 else ()) for each in tags]

    def verdict(self, other: Model) -> Verdict:
        verdict = Verdict(self._executor.name, self._tolerance)
        for evidence, program in zip(self._evidence, self._programs(other), strict=True):
            verdict.uncompared |= evidence.uncompared
            for index in range(len(evidence.exhibits)):
                self._hear(evidence, index, program, verdict)
            for name in _never_numbers(evidence.exhibits):
                verdict.uncompared.setdefault(
                    name, "it is all NaN in the original, so give --inputs"
                )
        for name in (*verdict.mismatches, *verdict.uncompared):
            verdict.errors.pop(name, None)
        return verdict

    def opened(self, other: Model, setup: Setup) -> tuple[Session, dict[str, Array], Sequence[str]]:
        """A session, feeds and fetches for timing: the given inputs, else a batch of one."""
        trials = [trial for trial, _ in self._evidence[0].exhibits if trial.fetches]
        first = [trial for trial in trials if trial.fetches == trials[0].fetches]
        if not first:
            raise RunError("the model has no fetch that can be run")
        trial = first[-1].renamed(self._translation(self._evidence[0]))
        return *trial.opened(self._programs(other)[0], self._executor, setup), trial.fetches

    def _translation(self, evidence: Evidence) -> Callable[[str], str]:
        return renaming.translation(evidence.program.part.header, self._renames)

    def _hear(self, evidence: Evidence, index: int, program: Program, verdict: Verdict) -> None:
        trial, expected = evidence.exhibits[index]
        names, nodes = list(expected) or list(trial.fetches), program.module.main.nodes
        renamed = self._translation(evidence)
        trial = trial.renamed(renamed)
        roots = [name for name in (*trial.fetches, *trial.initializers) if node_name(name) in nodes]
        feeds = [name for name in trial.feeds if node_name(name) in nodes]
        try:
            allow = self._check.allow_side_effects
            if reason := obstacles.refusal(program, self._executor, feeds, roots, allow):
                verdict.uncompared |= dict.fromkeys(names, f"in the second model, {reason}")
                return
            found = trial.run(program, self._executor)
        except (RunError, InputError) as failure:
            is_beyond_us = isinstance(failure.__cause__, Unsupported)
            findings = verdict.uncompared if is_beyond_us else verdict.mismatches
            findings |= dict.fromkeys(names, f"the second model fails: {failure}")
            return
        for name, want in expected.items():
            if renamed(name) in found:
                self._compare(evidence, index, name, found[renamed(name)], verdict)
            # A variable that the step leaves alone may have been frozen, or be of no use.
            elif (
                not name.startswith(VARIABLE)
                or want.tobytes() != _start(evidence, index, name, want).tobytes()
            ):
                verdict.mismatches[name] = "the second model does not give it"

    def _compare(
        self, evidence: Evidence, index: int, name: str, got: Array, verdict: Verdict
    ) -> None:
        want, allowed = evidence.exhibits[index].expected[name], self._tolerance
        error = tolerances.distance(want, got, self._scales(evidence, index).get(name))
        is_negotiable = allowed and self._check.tolerance is None and want.shape == got.shape
        if error <= allowed and (allowed or not tolerances.zeros_differ(want, got)):
            verdict.errors[name] = max(error, verdict.errors.get(name, 0))
        elif is_negotiable and error <= _NOISE_SLACK * self._noise(evidence, index).get(name, 0):
            reason = "rounding the original's inputs changes it as much, so give other --inputs"
            verdict.uncompared.setdefault(name, reason)
        else:
            verdict.mismatches.setdefault(name, tolerances.description(want, got, error, allowed))

    def _noise_in(self, evidence: Evidence, index: int) -> dict[str, float]:
        """How far the original's own results move when its inputs are merely rounded."""
        (trial, expected), scales = evidence.exhibits[index], self._scales(evidence, index)
        with contextlib.suppress(RunError):
            nudged = trial.nudged(evidence.program, tolerances.last_bit(self._precision))
            found = nudged.run(evidence.program, self._executor)
            return {k: tolerances.distance(x, found[k], scales.get(k)) for k, x in expected.items()}
        return {}


def _choose_executor(check: Check, programs: Sequence[Program]) -> Executor:
    """TensorFlow is the independent judge, wherever it can run both models."""
    if check.executor is not None:
        return executors.load(check.executor)
    if any(placement.cluster_size(program.module) > 1 for program in programs):
        return executors.load("xla")
    if executors.is_installed("tensorflow"):
        tensorflow = executors.load("tensorflow")
        has_gpu = any(device.kind == "gpu" for device in tensorflow.devices(Setup()))
        if has_gpu or not any(obstacles.needs_gpu(program.module) for program in programs):
            return tensorflow
    return executors.load("numpy")


def _start(evidence: Evidence, index: int, name: str, otherwise: Array) -> Array:
    """A variable's value before the step."""
    bare, variables = name.removeprefix(VARIABLE), evidence.exhibits[index].trial.variables
    return variables[bare] if bare in variables else evidence.program.saved.get(bare, otherwise)


def _scales(evidence: Evidence, index: int) -> dict[str, float]:
    """A wrong update would hide behind the size of its variable, so the updates set the scale."""
    expected = evidence.exhibits[index].expected
    floats = {
        k: x for k, x in expected.items() if k.startswith(VARIABLE) and tolerances.is_inexact(x)
    }
    starts = {name: _start(evidence, index, name, x) for name, x in floats.items()}
    steps = {
        name: tolerances.largest(tolerances.widened(x) - starts[name])
        for name, x in floats.items()
        if x.shape == starts[name].shape
    }
    # An update that should be zero is all rounding, and shows as such only beside the others.
    floor = max(steps.values(), default=0) / _FINENESS
    return {
        name: max(step * _UPDATE_SLACK, tolerances.largest(floats[name]) / _FINENESS, floor)
        for name, step in steps.items()
        if step
    }


def _never_numbers(exhibits: Sequence[Exhibit]) -> list[str]:
    is_all_nan: dict[str, bool] = {}
    for name, x in (item for exhibit in exhibits for item in exhibit.expected.items()):
        here = (
            tolerances.is_inexact(x) and x.size > 0 and bool(np.isnan(tolerances.widened(x)).all())
        )
        is_all_nan[name] = here and is_all_nan.get(name, True)
    return [name for name, always in is_all_nan.items() if always]
