"""A greedy search: tries one choice after another on top of the fastest graph so far."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from graphwright import executors
from graphwright.config.arguments import options_of
from graphwright.config.keywords import Arguments
from graphwright.config.options import DEFAULT_MAX_ERROR, OPTIONS, Options
from graphwright.formats import loading
from graphwright.formats.model import Model
from graphwright.protos.session_config_pb2 import GraphOptions
from graphwright.support.errors import GraphwrightError, InputError, OptimizationError
from graphwright.tools import calibration
from graphwright.tools.result import Result, optimize_model
from graphwright.tools.tuning import choices, timing
from graphwright.tools.tuning.bench import Bench, size_of
from graphwright.tools.tuning.choices import TuningChoice
from graphwright.tools.verification import Check

_MEASUREMENTS = 24
"""Each timing gets this share of the budget, which leaves room for loading and verifying."""
_KEPT, _NO_GAIN, _NO_TIME = "kept", "not clearly faster", "no time was left"


class TuningAttempt(NamedTuple):
    """What came of one choice."""

    choice: str
    speedup: float | None
    """The speedup over the fastest graph before it. None if it was not timed."""
    outcome: str
    """"kept", or why not. Another executor can only be "faster"."""
    latency: float | None = None
    """In seconds."""
    error: float | None = None
    """The largest of any output on the held-back samples, if there are samples."""
    size: int | None = None
    """In bytes."""


@dataclass
class Tuned:
    """The fastest result that tuning found."""

    result: Result
    _options: Options
    executor: str
    """The one that runs the result fastest."""
    untuned: TuningAttempt | None = None
    """The figures of the untuned result, once anything has been timed."""
    attempts: list[TuningAttempt] = field(default_factory=list)
    speedup: float = 1.0
    """The speedup over the untuned result, measured afresh at the end."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments with which `optimize` gives the same bytes."""
        options = self._options
        config: Any = options.config
        if options.optimizer_options is not None:
            config = GraphOptions(
                rewrite_options=config, optimizer_options=options.optimizer_options
            )
        return {"config": config} | {name: getattr(options, name) for name in OPTIONS}


def tune(
    source: Any,
    config: Any = None,
    *,
    seconds: float = 120,
    threads: int | None = None,
    check: Check | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **arguments: Unpack[Arguments],
) -> Tuned:
    """Optimize, and then try the choices that depend on the machine for about `seconds`."""
    model = loading.load(source).with_checkpoint(checkpoint)
    return tune_model(model, options_of(config, arguments), check or Check(), seconds, threads)


def tune_model(
    model: Model,
    options: Options,
    check: Check,
    seconds: float,
    threads: int | None,
    progress: Callable[[str], None] = lambda _: None,
) -> Tuned:
    """Tune a loaded model. `progress` is called with the name of each choice."""
    if not 0 < seconds < math.inf:
        raise InputError(f"the time for tuning must be above 0, not {seconds}")
    options = plain = options.using(inputs=check.inputs)
    has_samples = options.calibration is not None
    is_asked = has_samples and calibration.lowers_precision(options)
    if is_asked:
        plain = calibration.in_floats(options, ["precision"])
    elif has_samples:
        plain = dataclasses.replace(options, calibration=None, max_error=None)
    start = time.monotonic()
    progress("the untuned graph")
    untuned = optimize_model(model, plain)
    with tempfile.TemporaryDirectory(prefix="graphwright-") as folder:
        bench = Bench(model, untuned, options, check, threads, Path(folder))
        search = _Search(model, bench, untuned, start, seconds, progress, check.allow_side_effects)
        if is_asked:
            search.impose(TuningChoice("the precision that was asked for", options))
        for choice in choices.precisions(options) if has_samples and not is_asked else ():
            search.attempt(choice)
        for choice in choices.forms(search.best._options, bench.executor):
            search.attempt(choice)
        if search.best.result is not untuned:
            search.confirm(may_drop=not is_asked)
        others = executors.NAMES[:-1] if has_samples and not options.is_for_onnx else ()
        for name in filter(executors.is_installed, others):
            if name != bench.executor:
                search.try_executor(name, options.max_error or DEFAULT_MAX_ERROR)
    return search.best


class _Search:
    """No choice is started after `seconds`, and one that takes as long again is given up."""

    def __init__(
        self,
        model: Model,
        bench: Bench,
        untuned: Result,
        start: float,
        seconds: float,
        progress: Callable[[str], None],
        allow_side_effects: bool,
    ) -> None:
        self._model, self._bench, self._untuned = model, bench, untuned
        self._deadline, self._seconds = start + seconds, seconds
        self._progress, self._allows = progress, allow_side_effects
        self.best = Tuned(untuned, untuned._options, bench.executor)

    def _race(self, old: Result, new: Result, executor: str) -> timing.Race:
        bench = self._bench
        with bench.running(old, bench.executor) as first, bench.running(new, executor) as second:
            return timing.race(first, second, self._seconds / _MEASUREMENTS)

    def _measure(self, name: str, result: Result, executor: str) -> TuningAttempt:
        self._progress(f"timing {name}")
        race, best = self._race(self.best.result, result, executor), self.best
        if best.untuned is None:
            size = size_of(self._untuned)
            error = self._bench.error(self._untuned, self._bench.executor)
            best.untuned = TuningAttempt("untuned", None, "", race.old_seconds, error, size)
        outcome, error = _KEPT if race.is_won else _NO_GAIN, self._bench.error(result, executor)
        return TuningAttempt(name, race.speedup, outcome, race.new_seconds, error, size_of(result))

    def _optimized(self, choice: TuningChoice, deadline: float) -> Result:
        def progress(step: str) -> None:
            if time.monotonic() > deadline:
                raise OptimizationError(_NO_TIME)
            self._progress(step)

        self._progress(choice.name)
        return optimize_model(
            self._model, choice.options, progress, allow_side_effects=self._allows
        )

    def _record(self, name: str, measure: Callable[[], TuningAttempt]) -> None:
        try:
            is_late = time.monotonic() > self._deadline
            found = TuningAttempt(name, None, _NO_TIME) if is_late else measure()
        except GraphwrightError as error:
            cause = _NO_TIME if str(error).endswith(_NO_TIME) else f"it fails: {error}"
            found = TuningAttempt(name, None, cause)
        self.best.attempts.append(found)

    def impose(self, choice: TuningChoice) -> None:
        """Keep a choice, whatever its speed."""
        result = self._optimized(choice, math.inf)
        self._bench.doubt(result)
        found = self._measure(choice.name, result, self._bench.executor)
        self.best.attempts.append(found._replace(outcome=_KEPT))
        self.best.result, self.best._options = result, choice.options

    def attempt(self, choice: TuningChoice) -> None:
        """Keep a choice if it agrees, and is clearly faster."""

        def measure() -> TuningAttempt:
            result = self._optimized(choice, self._deadline + self._seconds)
            if doubt := self._bench.doubt(result):
                return TuningAttempt(choice.name, None, f"{doubt} is not shown to agree")
            found = self._measure(choice.name, result, self._bench.executor)
            if found.outcome == _KEPT:
                self.best.result, self.best._options = result, choice.options
            return found

        self._record(choice.name, measure)

    def confirm(self, may_drop: bool) -> None:
        """Measure all that was kept against the untuned graph."""
        self._progress("confirming")
        best = self.best
        race = self._race(self._untuned, best.result, self._bench.executor)
        best.speedup = race.speedup
        if may_drop and not race.is_won:
            name = "all that was kept, measured again"
            best.attempts.append(TuningAttempt(name, race.speedup, _NO_GAIN))
            best.result, best._options, best.speedup = self._untuned, self._untuned._options, 1

    def try_executor(self, name: str, budget: float) -> None:
        """Run the result on another executor. Only TensorFlow has the kernels of an int8 one."""
        best, is_int8 = self.best, self.best._options.quantize != "off"
        title = f"the {name} executor" + ", untuned" * is_int8

        def measure() -> TuningAttempt:
            found = self._measure(title, self._untuned if is_int8 else best.result, name)
            if found.outcome != _KEPT:
                return found
            if (found.error or 0) > budget:
                return found._replace(outcome="over the error budget")
            faster = [each.speedup or 0 for each in best.attempts if each.outcome == "faster"]
            if not is_int8 and (found.speedup or 0) > max(faster, default=0):
                best.executor = name
            return found._replace(outcome="faster")

        self._record(title, measure)
