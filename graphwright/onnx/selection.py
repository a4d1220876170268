"""Instruction selection: runs the passes after which only this back end can read a graph."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping

from graphwright.analysis import calls
from graphwright.analysis.calibration import Calibration
from graphwright.analysis.program import Program
from graphwright.config.options import Options
from graphwright.formats import references
from graphwright.ir import Shape, TensorType, Value
from graphwright.onnx.interface import Ports
from graphwright.optimizer import function_order, interface, preparation
from graphwright.optimizer.catalog import ONNX_PASSES
from graphwright.optimizer.outcome import PassReport
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.rewrite import Context, Workspace


def select(
    program: Program,
    options: Options,
    ports: Ports,
    shapes: Mapping[Value, Shape],
    calibration: Calibration | None,
) -> PassReport:
    """Edit the program's module, and give all its values their types."""
    module, header, report = program.module, program.part.header, PassReport("onnx")
    start, fired = time.perf_counter(), Counter[str]()
    feeds, kept = tuple(ports.inputs.values()), (*ports.fetches, *program.initializers)
    options = dataclasses.replace(options, feeds=feeds, fetches=kept, shapes={})
    referred = references.references(header, module.main.nodes)
    found = interface.resolve(module, program.ops, referred, options, trust=True)
    for node in {value.node for value in shapes}:
        found.trusted[node.name] = [TensorType(x.dtype, shapes.get(x)) for x in node.outputs]
    workspace = Workspace(
        module, program.ops, options, keep_gradients=False, is_frozen=True, calibration=calibration
    )
    steps = [
        step for step in ONNX_PASSES if step.always or not options.config.disable_meta_optimizer
    ]

    def run(context: Context) -> None:
        context.fired, context.skipped = fired, report.skipped
        for step in steps:
            if step.is_on(options) and step.has_work(context):
                context.aggressive = (
                    getattr(options.config, step.toggle, 0) == RewriterConfig.AGGRESSIVE
                )
                workspace.sensitivity.forget(context.graph)
                step.load()(context)

    run(preparation.prepare_main(workspace, found))
    for function, arguments in function_order.callers_first(workspace, ()):
        run(preparation.prepare_function(workspace, function, arguments))
    calls.drop_unneeded(module)
    report.rules, report.seconds = dict(sorted(fired.items())), time.perf_counter() - start
    return report
