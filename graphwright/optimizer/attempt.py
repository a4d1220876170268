"""One run of a plan over one GraphDef: the main graph first, then each function it still needs."""

from __future__ import annotations

import contextlib
import copy
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphwright.analysis import calls, verifier
from graphwright.analysis.calibration import Calibration
from graphwright.config.options import Options
from graphwright.config.target import Feature, Target
from graphwright.formats import graph_def, references, startup
from graphwright.formats.model import Model, Part
from graphwright.ir import Graph, Module, Role
from graphwright.ops import OpTable
from graphwright.ops.sources import constant_bytes
from graphwright.ops.state import Variable
from graphwright.optimizer import (
    costing,
    custom,
    function_names,
    function_order,
    interface,
    preparation,
    versioning,
    zero_gradients,
)
from graphwright.optimizer.catalog import CSE, When
from graphwright.optimizer.outcome import PassReport
from graphwright.optimizer.paging import PagedOpTable
from graphwright.optimizer.plan import Plan, Step
from graphwright.passes import surgery
from graphwright.passes.surgery import names
from graphwright.passes.surgery.context import EditContext
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.rewrite import Context, Workspace
from graphwright.rewrite.observing import HaltError, Observer
from graphwright.support.errors import InputError, OptimizationError

_MOST_NESTED_BRANCHES = 8
_MOST_GROWTH, _SLACK_BYTES = 1.05, 16 * 1024


@dataclass(frozen=True)
class Job:
    """What all attempts of one run share."""

    options: Options
    plan: Plan
    deadline: float
    progress: Callable[[str], None]
    observers: Sequence[Observer]
    model: Model
    is_for_one_file: bool
    calibration: Calibration | None = None
    """With it, the job resumes from an earlier result, whose edits are made."""

    @property
    def edits(self) -> list[surgery.Edit]:
        """The surgery to do first."""
        return [] if self.calibration else surgery.edits(self.options)

    @property
    def pass_names(self) -> list[str]:
        """The names of the edits and passes, as the report lists them."""
        edits = [edit.name for edit in self.edits]
        return list(dict.fromkeys(edits + [step.name for step in self.plan.steps]))


class PassError(Exception):
    """A pass has raised an exception."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.name = name


class CopiesDifferError(Exception):
    """Signatures have rewritten a weight that they share in different ways."""


def node_count(module: Module) -> int:
    """Count a module's nodes, without its functions' arguments and results."""
    count = len(module.main.nodes)
    for f in module.functions.values():
        boundary = len(f.arguments) + len(f.results)
        count += len(f.body.nodes) - boundary if f.body else len(f.source.nodes)
    return count


class Attempt:
    """One try at optimizing a module. A failing pass abandons it, half-edited graph and all.

    Keeping an undo log would slow every run; starting again without that pass slows only the rare
    one that needs it.
    """

    def __init__(self, part: Part, job: Job, skipped: set[str], shares_weights: bool) -> None:
        self.job, self._shares_weights, self._max_weight_uses = job, shares_weights, 1
        self.steps = [step for step in job.plan.steps if step.name not in skipped]
        self._edits = job.edits
        self.passes = {name: PassReport(name) for name in job.pass_names}
        self.timed_out = False
        ops = PagedOpTable() if job.options.freeze else OpTable()
        module = graph_def.read(part.graph_bytes, ops)
        for observer in job.observers:
            (observer.graph_resumed if job.calibration else observer.graph_read)(module)
        self.nodes_before = node_count(module)
        self._functions_before = function_names.snapshot(module)
        self._warnings, self._notes = list[str](), list[str]()
        is_edited = self._edits or job.options.replicas > 1
        header = copy.deepcopy(part.header) if is_edited else part.header
        options = names.resolved(job.options, header, module.main.nodes)
        self.main = Context(self._workspace(module, ops, options), module.main)
        self._requirements = versioning.requirements(self.workspace)
        self.edited = EditContext(job.model, header, options, self.main, job.is_for_one_file)

    @property
    def workspace(self) -> Workspace:
        """The workspace of the module as it is now."""
        return self.main.workspace

    def _workspace(self, module: Module, ops: OpTable, options: Options, **facts: Any) -> Workspace:
        return Workspace(
            module,
            ops,
            options,
            calibration=self.job.calibration,
            deadline=self.job.deadline,
            observers=self.job.observers,
            warnings=self._warnings,
            notes=self._notes,
            **facts,
        )

    def _resolve(self) -> None:
        """Works out what the outside sees of the graph as the edits have left it, and opens it."""
        module, ops, options = self.workspace.module, self.workspace.ops, self.edited.options
        self.referred = references.references(self.edited.header, module.main.nodes)
        trust = options.trust_shapes or self.job.plan.trusts_shapes
        self.interface = interface.resolve(module, ops, self.referred, options, trust)
        self._reloadable = self.edited.header.HasField("object_graph_def")
        self._keep_gradients = not (options.inference_only or options.freeze) and (
            self._reloadable or not preparation.fetches_backward_pass(self.interface, module.main)
        )
        are_variables = (isinstance(op, Variable) for op in module.ops())
        self._is_frozen = options.freeze or not (self._reloadable or any(are_variables))
        self.main = self._open(module, ops)

    def _open(self, module: Module, ops: OpTable) -> Context:
        module.exported |= self.referred.functions & module.functions.keys()
        options = self.edited.options
        target = Target.of(options)
        fuses = target.has(Feature.FUSED_KERNELS) and "remap" in self.passes
        exported = self.edited.exports.objects if self.edited.exports else None
        workspace = self._workspace(
            module,
            ops,
            options,
            keep_gradients=self._keep_gradients,
            is_frozen=self._is_frozen,
            reloadable=self._reloadable,
            objects=self.edited.header.object_graph_def if self._reloadable else exported,
            uses_device_kernels=fuses and not target.compiles_layers,
            max_weight_uses=self._max_weight_uses,
            usage=costing.usage_of(self.interface, options),
        )
        return preparation.prepare_main(workspace, self.interface)

    def run(self) -> None:
        """Make the edits, and then run the passes."""
        for edit in self._edits:
            if edit.needs_dead_code_gone:
                self._remove_dead_code()
            context = self.edited.context = Context(self.workspace, self.main.graph)
            with self._accounted(edit.name, context):
                edit.make(self.edited)
            for observer in self.job.observers:
                observer.pass_ends(context, edit.name)
        if self._shares_weights:
            self._max_weight_uses = _copies_of_model(self.edited.header)
        self._resolve()
        shares_weights = self._max_weight_uses > 1
        before = constant_bytes(self.workspace.module) if shares_weights else 0
        self._optimize(self.steps)
        if shares_weights:
            self._optimize([step for step in self.steps if step.name == CSE])
            after = constant_bytes(self.workspace.module)
            if after > _MOST_GROWTH * before + _SLACK_BYTES:
                raise CopiesDifferError
        versioning.state_min_consumer(self.workspace, self._requirements)

    def _remove_dead_code(self) -> None:
        steps = [step for step in self.steps if step.builtin and step.builtin.prunes]
        for _ in range(_MOST_NESTED_BRANCHES):
            before = sum(entry.changes for entry in self.passes.values())
            self._resolve()
            self._optimize(steps)
            for node in self.main.graph.nodes.values():
                node.role = 0
            if before == sum(entry.changes for entry in self.passes.values()):
                break

    def _optimize(self, steps: list[Step]) -> None:
        if not steps or self.timed_out:
            return
        try:
            self._rounds(self.main, steps)
            concrete = self.referred.concrete_functions
            for function, arguments in function_order.callers_first(self.workspace, concrete):
                context = preparation.prepare_function(self.workspace, function, arguments)
                with zero_gradients.kept(context):
                    self._rounds(context, steps)
        except HaltError:
            self.timed_out = True
        calls.drop_unneeded(self.workspace.module)

    def _rounds(self, context: Context, steps: list[Step]) -> None:
        plan = self.job.plan
        steps = [step for step in steps if step.builtin or not context.function]
        if len(context.graph.nodes) < plan.min_nodes:
            steps = [step for step in steps if step.builtin and step.builtin.always]
        settled: dict[Step, tuple[Graph, int]] = {}
        for number in range(plan.rounds):
            if len(context.graph.nodes) < plan.min_nodes:
                break
            for step in steps:
                is_due = step.when is not When.LAST and number < plan.runs_of(step)
                if is_due and settled.get(step) != (context.graph, len(context.graph.log)):
                    settled[step] = context.graph, len(context.graph.log)
                    context = self._run_step(step, context)
            if plan.verify_rounds:
                _verify(context, f"round {number + 1}")
        # Rules make their constants anew, and no round follows the last.
        merging = [step for step in steps if step.name == CSE and step in settled][:1]
        for step in (*merging, *(step for step in steps if step.when is When.LAST)):
            self._run_step(step, context)
            for again in merging if step.builtin and step.builtin.leaves_duplicates else ():
                self._run_step(again, context)
        if plan.verify_rounds:
            _verify(context, "the last pass")

    def _run_step(self, step: Step, context: Context) -> Context:
        context.check_time()
        context.aggressive = step.aggressive
        context.workspace.sensitivity.forget(context.graph)
        try:
            with self._accounted(step.name, context):
                if step.builtin is None:
                    context = self._run_custom(step, context.fired)
                elif step.builtin.has_work(context):
                    step.builtin.load()(context)
        except (HaltError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, InputError) and step.builtin:  # The request cannot be met.
                raise
            raise PassError(step.name, error) from error
        for observer in self.job.observers:
            observer.pass_ends(context, step.name)
        if self.job.plan.verify_passes:
            _verify(context, f"the {step.name} pass")
        return context

    @contextlib.contextmanager
    def _accounted(self, name: str, context: Context) -> Iterator[None]:
        function, report = context.function, self.passes[name]
        self.job.progress(f"{name} in {function.name}" if function else name)
        for observer in self.job.observers:
            observer.pass_starts(context, name)
        start, fired = time.perf_counter(), Counter[str]()
        context.fired, context.skipped = fired, report.skipped
        try:
            yield
        finally:
            report.seconds += time.perf_counter() - start
            if fired:
                report.rules = dict(fired + Counter(report.rules))

    def _run_custom(self, step: Step, fired: Counter[str]) -> Context:
        self.tidy()
        graph = GraphDef.FromString(b"".join(graph_def.write(self.workspace.module)))
        before, definitions = graph.SerializeToString(deterministic=True), _definitions(graph)
        nodes = self.main.graph.nodes.values()
        context = custom.PassContext(
            preserved=frozenset(node.name for node in nodes if node.role & Role.KEPT),
            feeds=frozenset(node.name for node in nodes if node.role & Role.FED),
            target=self.job.options.target,
        )
        result = custom.load(step.name)(step.parameters).optimize(graph, context)
        graph = graph if result is None else result
        after = graph.SerializeToString(deterministic=True)
        if after == before:
            return self.main
        ops, old = OpTable(), self.workspace.module
        module = graph_def.read(memoryview(after), ops)
        lost_functions = (old.exported & old.functions.keys()) - module.functions.keys()
        if lost := (context.preserved - module.main.nodes.keys()) | lost_functions:
            raise InputError(f"it removed {min(lost)!r}, which must stay")
        self.main = self._open(module, ops)
        self.main.fired = fired
        changed = (k for k, crc in _definitions(graph).items() if crc != definitions.get(k))
        self.main.record(custom.REWRITE_GRAPH, *(module.main.nodes[name] for name in changed))
        return self.main

    def finish(self) -> None:
        """Tidy the module, and rename the functions that have changed.

        Those of an object graph keep their names, as Python's loader gives them new ones itself.
        """
        self.tidy()
        module, ops = self.workspace.module, self.workspace.ops
        function_names.rename_changed(module, ops, self._functions_before, module.exported)

    def tidy(self) -> None:
        """Make the module fit to be written."""
        for graph in self.workspace.module.graphs():
            preparation.repair_colocation(graph, self.workspace.ops)


def _copies_of_model(header: MetaGraphDef) -> int:
    """Count the signatures that have nodes of their own, and so may each have a copy of a layer."""
    own = len(startup.signatures(header))
    seen = {x.name for each in startup.signatures(header).values() for x in each.inputs.values()}
    private = (each for key, each in header.signature_def.items() if key[:2] == "__")
    others = {frozenset(x.name for x in each.inputs.values()) - seen for each in private}
    return max(1, own + len(others - {frozenset()}))


def _definitions(graph: GraphDef) -> dict[str, int]:
    return {n.name: zlib.crc32(n.SerializeToString(deterministic=True)) for n in graph.node}


def _verify(context: Context, moment: str) -> None:
    if fault := next(verifier.faults(context.graph), None):
        where = f" in function {context.function.name!r}" if context.function else ""
        raise OptimizationError(f"the structure verifier failed after {moment}{where}: {fault}")
