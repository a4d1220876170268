"""Checks and times the results of one model against its untuned form."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from graphwright import executors
from graphwright.analysis.program import Program
from graphwright.config.options import Options
from graphwright.config.target import Target
from graphwright.executors.interface import Executor
from graphwright.executors.setup import Setup
from graphwright.formats import wire
from graphwright.formats.model import Model
from graphwright.support.errors import OptimizationError, RunError
from graphwright.tools.calibration.subject import Subject
from graphwright.tools.result import Result
from graphwright.tools.verification import Check, onnx_files
from graphwright.tools.verification.comparator import Comparator

if TYPE_CHECKING:
    from graphwright.executors.onnxruntime.files import FileExecutor


class Bench:
    """With samples, errors are measured on them, and the first is timed unless there are inputs."""

    def __init__(
        self,
        model: Model,
        untuned: Result,
        options: Options,
        check: Check,
        threads: int | None,
        folder: Path,
    ) -> None:
        device = "gpu" if Target.of(options).device == "gpu" else "cpu"
        self._setup = Setup(device, threads=threads, absent_device="silent", track_memory=False)
        self._subject, self._has_inputs = None, check.inputs is not None
        if options.calibration is not None:
            allows = check.allow_side_effects
            self._subject = Subject(untuned._model, model, options, folder, lambda _: None, allows)
        with _file_of(untuned) as file:
            self._comparator = Comparator(model, untuned._model, untuned._options, check, file)
            untuned.verdict = self._baseline = self._comparator.verdict(untuned._model, file)
        found = ". ".join(self._baseline.lines())
        if self._baseline.mismatches:
            raise OptimizationError(found)
        if not (self._baseline.errors or self._subject):
            raise RunError(f"nothing can be run and compared, so nothing can be tuned. {found}")
        self.executor = "onnxruntime" if options.is_for_onnx else self._baseline.executor
        """The one that the model is tuned for."""

    def doubt(self, result: Result) -> str | None:
        """Name a result that is not shown to agree. A calibrated model has held its budget."""
        if result.report.accuracy:
            result.verdict = self._baseline
            return None
        with _file_of(result) as file:
            result.verdict = verdict = self._comparator.verdict(result._model, file)
        uncompared = verdict.uncompared.keys() - self._baseline.uncompared.keys()
        return min(verdict.mismatches or uncompared, default=None)

    def error(self, result: Result, executor: str) -> float | None:
        """Give the largest error of any output on the held-back samples, if there are samples."""
        if self._subject is None:
            return None
        if (accuracy := result.report.accuracy) and accuracy.executor == executor:
            return accuracy.error
        with self._engine(result, executor) as engine:
            outputs, _ = self._subject.errors(Program.of(result._model), engine)
        return max(output.error for output in outputs)

    @contextlib.contextmanager
    def running(self, result: Result, executor: str) -> Iterator[Callable[[], object]]:
        """Yield a function that runs a result once."""
        with self._engine(result, executor) as engine:
            if (subject := self._subject) and not self._has_inputs:
                program = Program.of(result._model)
                with subject.opened(subject.fetches, program, engine, setup=self._setup) as run:
                    yield functools.partial(run, subject.samples.first)
                return
            session, feeds, fetches = self._comparator.opened(result._model, self._setup, engine)
            with session:
                yield functools.partial(session.run, feeds, fetches)

    @contextlib.contextmanager
    def _engine(self, result: Result, executor: str) -> Iterator[Executor]:
        with _file_of(result) as file:
            yield file or executors.load(executor)


def size_of(result: Result) -> int:
    """Count the bytes of a result's graph, with its weights if it is frozen."""
    if result._options.is_for_onnx:
        return result._onnx.size
    model = result._optimized.for_file
    return wire.size(model.encode(model.kind))


def _file_of(result: Result) -> contextlib.AbstractContextManager[FileExecutor | None]:
    """A result for ONNX is verified and timed as that file."""
    if result._options.is_for_onnx:
        return onnx_files.executor_for(result._onnx, result._options)
    return contextlib.nullcontext()
