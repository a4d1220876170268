"""One run of a plan over one GraphDef: the main graph first, then each function it still needs."""

from __future__ import annotations

import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from graphwright.analysis import verifier
from graphwright.analysis.calls import CallGraph
from graphwright.analysis.effects import FunctionEffects
from graphwright.analysis.inference import Inference
from graphwright.errors import InputError, OptimizationError
from graphwright.formats import graph_def, references
from graphwright.formats.model import Part
from graphwright.ir import Graph, Module, Role
from graphwright.ops import OpTable
from graphwright.optimizer import costing, custom, function_order, interface, preparation
from graphwright.optimizer.catalog import When
from graphwright.optimizer.outcome import PassReport
from graphwright.optimizer.plan import Plan, Step
from graphwright.options import Options
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import Context, Workspace
from graphwright.rewrite.context import HaltError, Observer


@dataclass(frozen=True)
class Job:
    options: Options
    plan: Plan
    deadline: float
    progress: Callable[[str], None]
    observer: Observer


class PassError(Exception):
    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.name = name


def node_count(module: Module) -> int:
    functions = module.functions.values()
    return len(module.main.nodes) + sum(
        len(f.source.nodes)
        if f.body is None
        else len(f.body.nodes) - len(f.arguments) - len(f.results)
        for f in functions
    )


class Attempt:
    """A failing pass abandons the attempt, half-edited graph and all. Keeping an undo log would
    slow every run; starting again without that pass slows only the rare one that needs it."""

    def __init__(self, part: Part, job: Job, skipped: set[str]) -> None:
        self.job = job
        self.steps = [step for step in job.plan.steps if step.name not in skipped]
        self.passes = {step.name: PassReport(step.name) for step in job.plan.steps}
        self.timed_out = False
        ops = OpTable()
        module = graph_def.read(part.graph_bytes, ops)
        self.nodes_before = node_count(module)
        self.referred = references.references(part.header, module.main.nodes)
        trust = job.options.trust_shapes or job.plan.trusts_shapes
        self.interface = interface.resolve(module, ops, self.referred, job.options, trust)
        self._reloadable = part.header.HasField("object_graph_def")
        self._keep_gradients = not job.options.inference_only and (
            self._reloadable or not preparation.holds_backward_pass(module)
        )
        self._is_for_device = job.options.target in ("cpu", "gpu") and "remap" in self.passes
        self._is_frozen = not (self._reloadable or preparation.has_variables(module))
        self.main = self._open(module, ops)

    @property
    def workspace(self) -> Workspace:
        return self.main.workspace

    def _open(self, module: Module, ops: OpTable) -> Context:
        module.exported |= self.referred.functions & module.functions.keys()
        workspace = Workspace(
            module,
            ops,
            self.job.options,
            FunctionEffects(module),
            Inference(module),
            self._keep_gradients,
            self._is_for_device and self.job.options.xla != "graph",
            self._is_frozen,
            self._reloadable,
            self.job.deadline,
            self.job.observer,
            usage=costing.usage_of(self.interface, self.job.options),
        )
        return preparation.prepare_main(workspace, self.interface)

    def run(self) -> None:
        if not self.steps:
            return
        try:
            self._rounds(self.main)
            concrete = self.referred.concrete_functions
            for function, arguments in function_order.callers_first(self.workspace, concrete):
                self._rounds(preparation.prepare_function(self.workspace, function, arguments))
        except HaltError:
            self.timed_out = True
        module = self.workspace.module
        needed = CallGraph(module).needed()
        module.functions = {k: f for k, f in module.functions.items() if k in needed}
        module.gradients = {k: g for k, g in module.gradients.items() if k in needed}

    def _rounds(self, context: Context) -> None:
        plan = self.job.plan
        steps = [step for step in self.steps if step.builtin or not context.function]
        if len(context.graph.nodes) < plan.min_nodes:
            steps = [step for step in steps if step.name == "autoparallel"]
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
        for step in steps:
            if step.when is When.LAST:
                self._run_step(step, context)
        if plan.verify_rounds:
            _verify(context, "the last pass")

    def _run_step(self, step: Step, context: Context) -> Context:
        context.check_time()
        function, report = context.function, self.passes[step.name]
        self.job.progress(f"{step.name} in {function.name}" if function else step.name)
        self.job.observer.pass_starts(context, step.name)
        start, fired = time.perf_counter(), Counter[str]()
        context.aggressive, context.fired, context.skipped = step.aggressive, fired, report.skipped
        try:
            if step.builtin is None:
                context = self._run_custom(step, fired)
            else:
                step.builtin.load()(context)
        except (HaltError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, InputError) and step.builtin:  # The request cannot be met.
                raise
            raise PassError(step.name, error) from error
        finally:
            report.seconds += time.perf_counter() - start
            report.rules = dict(fired + Counter(report.rules))
        if self.job.plan.verify_passes:
            _verify(context, f"the {step.name} pass")
        return context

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
        if after != before:
            ops = OpTable()
            module = graph_def.read(memoryview(after), ops)
            exported = self.workspace.module.exported & self.workspace.module.functions.keys()
            lost = (
                context.preserved - module.main.nodes.keys(),
                exported - module.functions.keys(),
            )
            if any(lost):
                raise InputError(f"it removed {min(lost[0] | lost[1])!r}, which must stay")
            self.main = self._open(module, ops)
            self.main.fired = fired
            changed = (
                name for name, crc in _definitions(graph).items() if crc != definitions.get(name)
            )
            self.main.record("rewrite_graph", *(module.main.nodes[name] for name in changed))
        return self.main

    def tidy(self) -> None:
        for graph in self.workspace.module.graphs():
            preparation.repair_colocation(graph, self.workspace.ops)


def _definitions(graph: GraphDef) -> dict[str, int]:
    return {n.name: zlib.crc32(n.SerializeToString(deterministic=True)) for n in graph.node}


def _verify(context: Context, moment: str) -> None:
    if fault := next(verifier.faults(context.graph), None):
        where = f" in function {context.function.name!r}" if context.function else ""
        raise OptimizationError(f"the structure verifier failed after {moment}{where}: {fault}")
