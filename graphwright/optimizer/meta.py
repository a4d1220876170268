"""Optimizes each graph of a model, and accounts for what happened."""

from __future__ import annotations

import copy
import functools
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from graphwright.analysis.calibration import Calibration
from graphwright.config.options import Options
from graphwright.formats import graph_def, wire
from graphwright.formats.model import Forms, Model, Part
from graphwright.formats.serving import Endpoints, as_saved_model
from graphwright.ir import Module
from graphwright.ir.module import referenced_names
from graphwright.ops import OpTable
from graphwright.optimizer import advice, costing, safety_net
from graphwright.optimizer.attempt import Attempt, CopiesDifferError, Job, PassError, node_count
from graphwright.optimizer.catalog import CSE, When
from graphwright.optimizer.collector import collector_paused
from graphwright.optimizer.outcome import NextStep, PassReport, Report
from graphwright.optimizer.plan import make_plan
from graphwright.passes.surgery import selection
from graphwright.rewrite import Workspace
from graphwright.rewrite.observing import Observer
from graphwright.support.errors import OptimizationError, concerning


class TypedModule:
    """One optimized part with its types, for whatever writes the result.

    The graphs are taken apart when this object goes, so hold on to it and not just to `module`.
    """

    def __init__(self, module: Module, feeds: list[str], fetches: list[str]) -> None:
        self.module, self.feeds, self.fetches = module, feeds, fetches
        for graph in module.graphs():
            graph.forget_history()
            weakref.finalize(self, graph.dispose).atexit = False


@dataclass
class Optimized:
    """The result of a run."""

    model: Model
    report: Report
    typed: list[TypedModule] = field(default_factory=list)
    """One for each part of the model, unless another process has optimized it."""
    forms: Forms | None = None
    """Of a frozen model, which differs between a file and a folder."""

    @property
    def for_file(self) -> Model:
        """The model as a single file would hold it."""
        return self.forms.file if self.forms else self.model

    @property
    def for_folder(self) -> Model:
        """The model as a SavedModel's folder would hold it."""
        return self.forms.folder if self.forms else self.model

    def with_each_model(self, change: Callable[[Model], Model]) -> Optimized:
        """Copy the result, with this change to the model in all its forms."""
        forms = self.forms and Forms(*map(change, self.forms))
        return replace(self, model=change(self.model), forms=forms)

    def package(self, options: Options) -> None:
        """Make the forms of a frozen model."""
        from graphwright.optimizer import packaging

        module = self.typed[0].module if self.typed else None
        self.forms = packaging.forms(self.model, module, options, self.report)
        self.model = self.forms.like_input

    @functools.cached_property
    def _endpoints(self) -> list[Endpoints]:
        pairs = zip(self.typed, self.for_file.parts, strict=False)
        return [Endpoints.of(t.module.main, p.header, t.feeds, t.fetches) for t, p in pairs]

    def __getstate__(self) -> dict[str, object]:
        """Graphs cannot be pickled, so a copy takes only what `servable` needs of them."""
        return vars(self) | {"typed": [], "_endpoints": self._endpoints}

    def servable(self) -> Model:
        """The model with a tag and a default signature, so that it can be a SavedModel."""
        return as_saved_model(self.for_folder, self._endpoints)


def optimize(
    model: Model,
    options: Options,
    progress: Callable[[str], None] = lambda _: None,
    observers: Sequence[Observer] = (),
    is_for_one_file: bool = False,
    is_packaged: bool = True,
) -> Optimized:
    """Run the plan over each part of a model.

    With `is_for_one_file`, freezing fails at once if its result would need a folder. Unless it
    `is_packaged`, a frozen model is left for the caller to package.
    """
    start = time.monotonic()
    with collector_paused():
        model, options, notes = selection.select(model, options)
    plan, timeout = make_plan(options), options.config.meta_optimizer_timeout_ms
    deadline = start + timeout / 1000 if timeout > 0 else math.inf
    job = Job(options, plan, deadline, progress, observers, model, is_for_one_file)
    report = Report(model.kind.value, notes=notes, warnings=list(plan.warnings))
    report.passes, report.target = list(map(PassReport, job.pass_names)), options.target
    result = Optimized(model, report)
    with concerning(model.origin), collector_paused():
        parts = [_optimize_part(part, job, result) for part in model.parts]
    if report.timed_out:
        message = f"meta_optimizer_timeout_ms ({timeout}) ran out"
        if options.config.fail_on_optimizer_errors:
            raise OptimizationError(message)
        report.warnings.append(f"{message}; the result is valid but only partly optimized")
    result.model = result.model.with_parts(parts)
    report.bytes_before = wire.size(model.encode(model.kind))
    report.bytes_after = wire.size(result.model.encode(model.kind))
    if options.freeze and is_packaged and not (is_for_one_file or options.is_for_onnx):
        with collector_paused():
            result.package(options)
    costing.defer(report, model, result.model, options)
    report.seconds = time.monotonic() - start
    return result


def resume(
    first: Optimized,
    options: Options,
    calibration: Calibration,
    observers: Sequence[Observer] = (),
) -> Optimized:
    """Run the last passes over a frozen result, now that it is calibrated. It is left as it is.

    `options` name the inputs and outputs as the result does.
    """
    plan, (part,), earlier = make_plan(options), first.model.parts, first.report
    steps = [s for s in plan.steps if s.builtin and (s.builtin.when is When.LAST or s.name == CSE)]
    plan = replace(plan, steps=steps, rounds=1)
    job = Job(options, plan, math.inf, lambda _: None, observers, first.model, False, calibration)
    report = Report(earlier.format, notes=[*earlier.notes], warnings=[*earlier.warnings])
    passes = {entry.name: copy.deepcopy(entry) for entry in earlier.passes}
    report.passes = [*passes.values(), *(PassReport(k) for k in job.pass_names if k not in passes)]
    result = Optimized(first.model, report)
    with concerning(first.model.origin), collector_paused():
        result.model = first.model.with_parts([_optimize_part(part, job, result)])
    report.nodes_before, report.bytes_before = earlier.nodes_before, earlier.bytes_before
    report.fetches, report.feeds = [*earlier.fetches], [*earlier.feeds]
    report.timed_out, report.seconds = earlier.timed_out, earlier.seconds
    report.target = options.target
    report.bytes_after = wire.size(result.model.encode(result.model.kind))
    return result


def _optimize_part(part: Part, job: Job, result: Optimized) -> Part:
    report = result.report
    attempt = _attempt_until_no_pass_fails(part, job, report)
    job.progress("writing")
    attempt.finish()
    for observer in job.observers:
        observer.graph_done(attempt.workspace)
    module, interface = attempt.workspace.module, attempt.interface
    part = Part(part.graph, attempt.edited.header)
    if job.options.freeze and job.edits:
        keys, saved = tuple(attempt.edited.kept_keys), attempt.edited.saved
        assert saved is not None
        if attempt.edited.exports:
            attempt.edited.exports.put_into(part.header)
        result.model = replace(result.model, kept_keys=keys, stored={}, mapped=saved.mapped)
    if errors := attempt.workspace.weight_errors:
        report.weight_error = max(report.weight_error or 0, *errors.values())
    report.replica_shares = report.replica_shares or attempt.workspace.replica_shares
    for total in (entry for entry in report.passes if entry.name in attempt.passes):
        own = attempt.passes[total.name]
        total.seconds += own.seconds
        total.rules = dict(sorted((Counter(total.rules) + Counter(own.rules)).items()))
        total.skipped = dict(sorted((total.skipped | own.skipped).items()))
    report.nodes_before += attempt.nodes_before
    report.nodes_after += node_count(module)
    report.timed_out |= attempt.timed_out
    report.fetches = list(dict.fromkeys(report.fetches + interface.fetches))
    report.feeds = list(dict.fromkeys(report.feeds + interface.feeds))
    notes = report.notes + interface.notes + attempt.workspace.notes
    warnings = report.warnings + attempt.workspace.warnings
    with safety_net.under("writing the notes", warnings):
        notes += advice.notes(attempt)
    with safety_net.under("checking for deadlocks and the memory limit", warnings):
        warnings += advice.warnings(attempt)
    report.notes, report.warnings = list(dict.fromkeys(notes)), list(dict.fromkeys(warnings))

    op_names = (name for graph in module.graphs() for name in referenced_names(graph))
    optimized = part.with_graph(graph_def.write(module), op_names)
    result.typed.append(typed := TypedModule(module, interface.feeds, interface.fetches))
    if len(result.typed) - 1 == costing.served_part(job.model):
        _defer_next_steps(report, attempt, typed)
    return optimized


def _defer_next_steps(report: Report, attempt: Attempt, typed: TypedModule) -> None:
    # The report would make a cycle, and the workspace holds every weight that a rule has replaced.
    warnings, interface, header = report.warnings, attempt.interface, attempt.edited.header
    kind, own = attempt.job.model.kind, attempt.workspace
    facts = own.options, own.keep_gradients, own.is_frozen, own.reloadable

    def found() -> list[NextStep]:
        from graphwright.optimizer.next_steps import Adviser

        with collector_paused(), safety_net.under("choosing the next steps", warnings):
            workspace = Workspace(typed.module, OpTable(), *facts)
            return Adviser(workspace, interface, header, kind).best()
        return []

    report.defer(next_steps=found)


def _attempt_until_no_pass_fails(part: Part, job: Job, report: Report) -> Attempt:
    shares_weights = job.options.freeze and not job.calibration
    while True:
        job.progress("reading")
        failed = {entry.name for entry in report.passes if entry.error}
        attempt = Attempt(part, job, failed, shares_weights)
        try:
            attempt.run()
        except CopiesDifferError:
            shares_weights = False
        except PassError as failure:
            message = f"the {failure.name} pass failed with {failure}"
            if job.options.config.fail_on_optimizer_errors:
                raise OptimizationError(message) from failure.__cause__
            report.warnings.append(f"{message}; its changes were undone")
            next(p for p in report.passes if p.name == failure.name).error = str(failure)
        else:
            return attempt
