"""Lowers a model's precision as far as samples show that an error budget allows.

The model is first optimized in floats, here or on a server, and then run on the samples. The last
passes are resumed from that result for each form that is tried. See docs/precision.md.
"""

from __future__ import annotations

import dataclasses
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from graphwright import executors, onnx
from graphwright.analysis.calibration import Choice
from graphwright.analysis.program import Program
from graphwright.config.options import Options
from graphwright.executors.interface import Executor
from graphwright.formats import arrays
from graphwright.formats.model import Model
from graphwright.optimizer import costing, meta, rule_index
from graphwright.optimizer.outcome import Accuracy
from graphwright.optimizer.plan import make_plan
from graphwright.passes.precision.widening import USE_FLOAT32
from graphwright.passes.surgery import selection
from graphwright.rewrite.observing import Observer
from graphwright.support.errors import InputError
from graphwright.tools.calibration import budget, recording
from graphwright.tools.calibration.subject import Subject
from graphwright.tools.result import Result
from graphwright.tools.verification import onnx_files
from graphwright.tools.verification.trials import choose_executor

_LATER_PASSES = ("precision", "remap", "memory")
"""These must follow calibration."""


def lowers_precision(options: Options) -> bool:
    """Whether a pass to 8 or 16 bits is on."""
    entries = (step.builtin.entry for step in make_plan(options).steps if step.builtin)
    return any(each == "quantization" or each.endswith("float16") for each in entries)


def in_floats(options: Options, held_back: Collection[str]) -> Options:
    """Give the options without a lower precision, and without the rules of these passes."""
    later = (x.rule.name for x in rule_index.entries() if x.owner in held_back)
    disabled = (*options.disabled_rules, *(name for name in later if name != USE_FLOAT32.name))
    return dataclasses.replace(
        options,
        quantize="off",
        calibration=None,
        max_error=None,
        xla="off",
        store_weights="unchanged",
        disabled_rules=disabled,
    )


def calibrated(
    model: Model,
    options: Options,
    optimize: Callable[[Options], meta.Optimized],
    progress: Callable[[str], None],
    observers: Sequence[Observer] = (),
    allow_side_effects: bool = False,
) -> Result:
    """Optimize a model within its budget. `optimize` gives a frozen result, not yet packaged."""
    start = time.monotonic()
    _check(options)
    later = _LATER_PASSES if options.quantize == "off" else ("quantize", *_LATER_PASSES)
    # A model with one variable is a call and its two inputs, and the call has to be inlined.
    fewest = options.config.min_graph_nodes or -1
    first = optimize(plain := in_floats(options, later).configured("min_graph_nodes", fewest))
    selected, narrowed, _ = selection.select(model, options)
    with tempfile.TemporaryDirectory(prefix="graphwright-") as folder:
        subject = Subject(first.model, model, narrowed, Path(folder), progress, allow_side_effects)
        if options.quantize != "off":
            recording.record(subject)

        def measured(withdrawn: set[Choice]) -> budget.Candidate:
            subject.calibration.withdrawn = withdrawn
            return _measured(subject, _resumed(first, subject, options, model))

        result, accuracy, _, subject.calibration.withdrawn = budget.search(subject, measured)
    if observers:
        result = _resumed(first, subject, options, model, observers)
    result.report.accuracy = accuracy
    progress("writing")
    result = result.packaged()
    result._in_floats = Result(first, plain, model)
    costing.defer(result.report, selected, result._model, narrowed)
    result.report.seconds = time.monotonic() - start
    return result


def _check(options: Options) -> None:
    if not lowers_precision(options):
        raise InputError(
            "--calibration is for a pass that lowers the precision: give --quantize int8, or set "
            "auto_mixed_precision or auto_mixed_precision_onednn_bfloat16"
        )
    if options.quantize != "off" and not (options.onednn or options.is_for_onnx):
        raise InputError(
            "--quantize needs an .onnx output, or --target cpu --onednn for TensorFlow's kernels"
        )
    if options.is_for_onnx:
        onnx.require()
        executors.require("onnxruntime")
    if isinstance(options.calibration, Path):
        for path in arrays.files_in(options.calibration):
            with arrays.streams(path):  # A file that cannot be read is refused before the work.
                pass


def _resumed(
    first: meta.Optimized,
    subject: Subject,
    options: Options,
    original: Model,
    observers: Sequence[Observer] = (),
) -> Result:
    subject.progress("lowering the precision")
    subject.calibration.made.clear()
    optimized = meta.resume(first, subject.options, subject.calibration, observers)
    result = Result(optimized, options, original)
    if options.is_for_onnx:
        from graphwright.onnx.export import export

        result._onnx = export(optimized, options, original, calibration=subject.calibration)
    return result


def _measured(subject: Subject, result: Result) -> budget.Candidate:
    """Run it on the engine that it is for, or else on NumPy's models of that engine's kernels."""
    executor: Executor
    if subject.options.is_for_onnx:
        with onnx_files.executor_for(result._onnx, subject.options) as executor:
            errors, bound = subject.errors(subject.program, executor)
    else:
        program = Program.of(result._model)
        executor = choose_executor(None, [program])
        errors, bound = subject.errors(program, executor)
    samples, most = subject.samples, subject.options.error_budget
    accuracy = Accuracy(samples.count, samples.held_back, executor.name, most, errors)
    budget.describe(subject, result.report, accuracy)
    return budget.Candidate(result, accuracy, bound, subject.calibration.withdrawn)
