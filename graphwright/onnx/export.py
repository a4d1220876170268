"""From an optimized program to an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np
import onnx

from graphwright.analysis.calibration import Calibration
from graphwright.analysis.program import Program
from graphwright.analysis.subgraph import Subgraph
from graphwright.config.options import Options
from graphwright.formats.model import Model
from graphwright.ir import Symbolic, TensorType, Unsupported, Value, symbols
from graphwright.onnx import interface, ranks, schemas, selection
from graphwright.onnx.builder import Body, Builder
from graphwright.onnx.interface import Ports
from graphwright.onnx.model import OnnxModel
from graphwright.onnx.races import races
from graphwright.onnx.state import WrittenVariables
from graphwright.onnx.table import lowering_of
from graphwright.onnx.tracing import Trace
from graphwright.onnx.tying import share_transposes
from graphwright.onnx.values import BUILDER, Operand, Traced, as_traced
from graphwright.optimizer.collector import collector_paused
from graphwright.optimizer.meta import Optimized
from graphwright.support.errors import InputError, concerning
from graphwright.support.phrases import listing, scaled
from graphwright.support.version import VERSION


def export(
    optimized: Optimized,
    options: Options,
    original: Model,
    hides_folder: bool = False,
    calibration: Calibration | None = None,
) -> OnnxModel:
    """Lower the result of a run for the target onnx, and make its report one of the ONNX model.

    With `hides_folder`, a model that computes with an asset's path gets only its own part of it.
    """
    model, report = optimized.for_file, optimized.report
    program = Program.of(model, like=optimized.typed[0].module if optimized.typed else None)
    if hides_folder and program.folder:
        start = os.fsencode(program.folder.absolute())
        within = {k: os.path.relpath(x.item(), start) for k, x in program.assets.items()}
        program.assets = {name: np.array(path, object) for name, path in within.items()}
    with collector_paused():
        header = program.part.header
        with concerning(model.origin):
            ports = interface.ports(program.module.main, header, options, report.fetches)
        subgraph = program.subgraph(ports.inputs.values(), ports.fetches)
        shapes, derived = ranks.input_shapes(program, subgraph)
        selected = selection.select(program, options, ports, shapes, calibration)
        result, notes = _lower(program, ports, options.opset, original)
    report.passes.append(selected)
    report.nodes_after, report.bytes_after = result.node_count, result.size
    report.disk_bytes_after = result.size
    if options.exact:
        report.warnings.append(
            "--exact holds for the rewrites; ONNX engines round in their own ways"
        )
    if taken := listing([f"{len(shapes[value])} for {value!r}" for value in derived]):
        report.notes.append(f"ONNX states each input's rank, and its readers imply {taken}")
    report.notes += dict.fromkeys([*notes, _description(result, options.opset)])
    return result


def _description(model: OnnxModel, opset: int) -> str:
    graph, count = model.graph, model.node_count
    inputs, outputs = (listing([x.name for x in side]) for side in (graph.input, graph.output))
    return (
        f"The ONNX model has {count:,} node{'s' * (count != 1)} of opset {opset}, "
        f"in {scaled(model.size, 'B')}. It takes {inputs or 'nothing'}, and gives {outputs}"
    )


def _lower(
    program: Program, ports: Ports, opset: int, original: Model
) -> tuple[OnnxModel, list[str]]:
    """Trace the graph, and again with more variables as inputs until it writes no others."""
    subgraph = program.subgraph(ports.inputs.values(), ports.fetches)
    variables, body = WrittenVariables(program, [*ports.inputs, *ports.outputs]), None
    while body is None:
        builder = Builder(opset, variables.taken_names)
        trace, token = Trace(program, builder), BUILDER.set(builder)
        try:
            results = _run(trace, subgraph, ports, variables)
            if not variables.widen(trace):
                _check(trace, subgraph, ports, original)
                with concerning(program.origin):
                    body = _finish(builder, results | variables.results(trace))
        finally:
            BUILDER.reset(token)
    weights = {name: x for name, x in builder.weights.items() if name in body.captured}
    share_transposes(body.proto, weights)
    variables.add_defaults(body.proto, weights)
    ports = ports._replace(state=variables.ports)
    return OnnxModel(_header(builder), body.proto, weights, ports), trace.notes + variables.notes


def _run(
    trace: Trace, subgraph: Subgraph, ports: Ports, variables: WrittenVariables
) -> dict[str, Operand]:
    variables.initialize(trace)
    with concerning(trace.program.origin):
        feeds = [_input(trace.builder, *x) for x in zip(ports.inputs, subgraph.feeds, strict=True)]
    variables.enter(trace)
    for node, reason in races(subgraph):
        trace.refuse(node, reason)
    return dict(zip(ports.outputs, trace.run(subgraph, feeds), strict=True))


def _check(trace: Trace, subgraph: Subgraph, ports: Ports, original: Model) -> None:
    if all(map(lowering_of, trace.refusals.ops)):  # Then a rank may be all that lacks.
        with concerning(trace.program.origin):
            _require_ranks(ports.inputs, subgraph.feeds)
    if trace.refusals:
        raise trace.refusals.error(subgraph, original)


def _finish(builder: Builder, results: dict[str, Operand]) -> Body:
    if not results:
        raise InputError("an ONNX model needs an output, but no fetch is a tensor")
    return builder.finish([_output(*pair) for pair in results.items()], list(results))


def _header(builder: Builder) -> onnx.ModelProto:
    domains = {node.proto.domain for node in builder.producers.values()}
    opsets = [onnx.helper.make_opsetid("", builder.opset)]
    opsets += [onnx.helper.make_opsetid(schemas.ML_DOMAIN, schemas.ML_OPSET)] * (len(domains) > 1)
    return onnx.ModelProto(
        ir_version=onnx.helper.find_min_ir_version_for(opsets),
        opset_import=opsets,
        producer_name="graphwright",
        producer_version=VERSION,
    )


def _input(builder: Builder, name: str, value: Value) -> Traced:
    dims = value.type.static_dims
    shape = None if dims is None else tuple(symbols.fresh() if x is None else x for x in dims)
    for axis, dim in enumerate(shape or ()):
        if isinstance(dim, Symbolic):
            builder.types.name(dim, f"{name.removesuffix(':0')}_{axis}")
    try:
        schemas.code(value.dtype)
    except Unsupported as error:
        raise InputError(f"the input {name}: {error}") from None
    return builder.input(TensorType(value.dtype, shape), name)


def _require_ranks(names: Iterable[str], feeds: Iterable[Value]) -> None:
    if unranked := {k: x for k, x in zip(names, feeds, strict=True) if x.type.shape is None}:
        node = next(iter(unranked.values())).node.name
        raise InputError(
            f"ONNX needs the rank of the input {listing(list(unranked))}; state it as in "
            f"--shape '{node}=?,?', or --shape {node}= for a scalar"
        )


def _output(name: str, result: Operand) -> Traced:
    try:
        schemas.code((y := as_traced(result)).dtype)
    except Unsupported as error:
        raise InputError(f"the output {name}: {error}") from None
    if y.type.shape is None:
        raise InputError(f"ONNX needs the rank of the output {name}, which depends on the data")
    return y
