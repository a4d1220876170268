"""The report's costs. They are worked out from the files, and only when someone looks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace

from graphwright.analysis import collectives
from graphwright.analysis.call_sites import Summaries
from graphwright.analysis.cost import CostModel, Estimate, Usage
from graphwright.analysis.reachability import ancestors
from graphwright.config.options import Options
from graphwright.formats import graph_def, references, startup
from graphwright.formats.model import Model, Part
from graphwright.ir import Effect, Function, Module, Node, TensorType, shapes
from graphwright.ir.sizes import MOST
from graphwright.ops import OpTable
from graphwright.ops.collectives import CLUSTER, Communication, CrossReplica
from graphwright.ops.sources import Const, FunctionBoundary, Placeholder
from graphwright.optimizer import safety_net
from graphwright.optimizer.collector import collector_paused
from graphwright.optimizer.interface import Interface, resolve
from graphwright.optimizer.outcome import Cost, Report, Request
from graphwright.passes.surgery import names, renaming
from graphwright.protos.hardware_pb2 import Hardware
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.support.phrases import listing

_lent = ContextVar[Sequence[tuple[Part, Module]]]("lent", default=())


def usage_of(interface: Interface, options: Options) -> Usage:
    """What a run of the graph is fed and fetches."""
    fed: dict[str, list[TensorType]] = {references.node_name(name): [] for name in options.feeds}
    results = list(map(references.node_name, interface.fetches))
    return Usage(results, fed | interface.trusted | interface.untrusted)


def defer(report: Report, before: Model, after: Model, options: Options) -> None:
    """Have the report work out its costs when they are first read."""
    warnings = report.warnings  # The report itself would make a cycle, which keeps both models.

    @functools.cache
    def found() -> tuple[Cost, Cost, Request] | tuple[None, None, None]:
        with collector_paused(), safety_net.under("estimating the costs", warnings):
            pairs = zip(before.parts, after.parts, strict=True)
            old, new, requests = zip(*(_costs(*pair, options) for pair in pairs), strict=True)
            return _total(old), _total(new), requests[served_part(before)]
        return None, None, None

    report.defer(
        cost_before=lambda: found()[0], cost_after=lambda: found()[1], request=lambda: found()[2]
    )


def settle(report: Report, spare: Sequence[tuple[Part, Module]]) -> None:
    """Work the costs out now, using up readings of the original that the caller is done with."""
    token = _lent.set(spare)
    try:
        report.settled()
    finally:
        _lent.reset(token)


def served_part(model: Model) -> int:
    """Find the part that a server would load, or else the first."""
    tags = [list(part.header.meta_info_def.tags) for part in model.parts]
    return tags.index(["serve"]) if ["serve"] in tags else 0


def signature_of(header: MetaGraphDef, options: Options) -> str:
    """Name the signature that stands for a request; none if the user has named fetches."""
    offered = {} if options.fetches else startup.signatures(header)
    return min(offered, key=lambda name: name != startup.DEFAULT_SIGNATURE, default="")


def _costs(before: Part, after: Part, options: Options) -> tuple[Cost, Cost, Request]:
    """The original says what is fed and fetched, in both."""
    lent = (each for part, each in _lent.get() if part.graph is before.graph)
    module = next(lent, None) or graph_def.read(before.graph_bytes, OpTable())
    options = names.resolved(options, before.header, module.main.nodes)
    referred = references.references(before.header, module.main.nodes)
    usage = usage_of(resolve(module, OpTable(), referred, options, trust=True), options)
    if options.replicas > 1:
        batched = functools.partial(_with_batch, size=options.replicas)
        usage = Usage(usage.results, {k: list(map(batched, v)) for k, v in usage.inputs.items()})
    key = signature_of(before.header, options)
    original, old = _estimates(module, usage, before.header, key, options.device)
    renamed = renaming.translation(before.header, options.renames)
    results = [references.node_name(renamed(name)) for name in _fetched(before, usage, options)]
    inputs = {renamed(name): types for name, types in usage.inputs.items()}
    usage = Usage(list(dict.fromkeys(results)), inputs)
    module = graph_def.read(after.graph_bytes, OpTable())
    optimized, new = _estimates(module, usage, after.header, key, options.device)
    for cost in (optimized, new.after) if options.replicas > 1 else ():
        cost.assumptions.append(
            f"All replicas count together, and an unknown batch as {options.replicas}"
        )
    return original, optimized, replace(new, before=old.before)


def _estimates(
    module: Module, usage: Usage, header: MetaGraphDef, key: str, device: Hardware
) -> tuple[Cost, Request]:
    """Estimate all fetches, and one request. The module cannot be used afterwards."""
    model, keys = CostModel(module, device), dict[str, str]()
    found = model.estimate_main(usage)
    whole = cost = _cost(model, found, usage)
    if key in header.signature_def:
        inputs, outputs = header.signature_def[key].inputs, header.signature_def[key].outputs
        keys = {references.node_name(inputs[name].name): name for name in sorted(inputs)}
        tensors = (name for k in sorted(outputs) for name, _ in references.tensors(outputs[k]))
        usage = usage._replace(results=list(map(references.node_name, tensors)))
        cost = _cost(model, found := model.estimate_main(usage), usage)
    are_fed = (n for n in found.work if n.name in usage.inputs or isinstance(n.op, Placeholder))
    fed = dict(sorted({keys.get(n.name, n.name): n for n in are_fed if n.outputs}.items()))
    sizes = {name: shapes.spelled(found.types[n.outputs[0]].shape) for name, n in fed.items()}
    guessed = [name for name, node in fed.items() if node in found.guessed_inputs]
    found.guessed_inputs.clear()  # The request names them itself.
    cost = replace(_total([cost]), assumptions=assumptions(found, most=1))
    for graph in module.graphs():
        graph.dispose()
    return whole, Request(key, sizes, guessed, cost, cost)


def _fetched(part: Part, usage: Usage, options: Options) -> list[str]:
    """With their ports, as each output of a node may have been given a name of its own."""
    signatures = part.header.signature_def.values()
    outputs = (info for each in signatures for info in each.outputs.values())
    tensors = [name for info in outputs for name, _ in references.tensors(info)]
    return [*usage.results, *options.fetches, *tensors]


def _with_batch(fed: TensorType, size: int) -> TensorType:
    """An unknown size counts as 1, which replicas could not share."""
    return fed.with_shape((size, *fed.shape[1:])) if fed.shape and fed.shape[0] is None else fed


def _communication(estimate: Estimate, usage: Usage) -> tuple[int, int]:
    """A step is what the fetches that take a feed need, which leaves out the initializers."""
    fed = set[Node]()
    for node in estimate.work:
        if node.name in usage.inputs or not fed.isdisjoint(node.predecessors()):
            fed.add(node)
    step = ancestors([node for node in estimate.results if node in fed] or estimate.results)
    nodes = [node for node in estimate.work if node in step]
    metadata = (node.op for node in nodes if node.op.name == "TPUReplicateMetadata")
    cores = {op.attr(CLUSTER): op.attr("num_replicas") for op in metadata}
    return _exchanged(estimate, nodes, lambda node: cores.get(node.op.attr(CLUSTER), 1))


def _exchanged(
    estimate: Estimate, nodes: list[Node], copies: Callable[[Node], int] = lambda _: 1
) -> tuple[int, int]:
    """Count the exchanges of these nodes and of their functions, and the bytes that are sent."""
    senders = [node for node in nodes if isinstance(node.op, Communication) and node.op.sends]
    count = len(collectives.instances(nodes)) + sum(isinstance(n.op, CrossReplica) for n in senders)
    sent = sum(estimate.sizes[node.inputs[0]] * copies(node) for node in senders)
    for node in nodes:
        bodies, repeats = estimate.bodies.get(node, ((), 0))
        for inner, size in (_exchanged(body, list(body.work)) for body in bodies):
            count, sent = count + inner * repeats, sent + size * repeats * copies(node)
    return min(MOST, count), min(MOST, sent)


def cost_of(module: Module, usage: Usage, device: Hardware) -> Cost:
    """Estimate one run of a module."""
    model = CostModel(module, device)
    return _cost(model, model.estimate_main(usage), usage)


def _cost(model: CostModel, found: Estimate, usage: Usage) -> Cost:
    cost = Cost(
        device=model.device.name,
        flops=found.total.flops,
        bytes_moved=found.total.bytes_moved,
        peak_bytes=found.peak_bytes,
        parameters=found.parameters,
        parameter_bytes=found.parameter_bytes,
        seconds=found.total.seconds,
        assumptions=assumptions(found),
        nodes=_running(model.module, found.work),
    )
    if any(isinstance(op, Communication) for op in model.module.ops()):
        cost.collectives, cost.bytes_communicated = _communication(found, usage)
    return cost


def does_work(node: Node) -> bool:
    """Whether a node counts among those that run."""
    return node.op.effect is not Effect.SOURCE and not isinstance(node.op, Const | FunctionBoundary)


def _running(module: Module, needed: Iterable[Node]) -> int:
    """Count nodes as if all their functions were inlined, so that inlining changes nothing."""

    def count(nodes: Iterable[Node]) -> int:
        own = list(filter(does_work, nodes))
        return len(own) + sum(bodies.of(name) or 0 for node in own for name in node.op.functions)

    def count_body(function: Function) -> int:
        return count(ancestors([*function.results, *function.control_results]))

    bodies = Summaries(module, count_body)
    return min(MOST, count(needed))


def _total(each: Sequence[Cost]) -> Cost:
    """The parts of a SavedModel are summed, as their nodes are, but they do not run together."""
    return Cost(
        device=each[0].device,
        flops=min(MOST, sum(cost.flops for cost in each)),
        bytes_moved=min(MOST, sum(cost.bytes_moved for cost in each)),
        peak_bytes=min(MOST, max(cost.peak_bytes for cost in each)),
        parameters=min(MOST, sum(cost.parameters for cost in each)),
        parameter_bytes=min(MOST, sum(cost.parameter_bytes for cost in each)),
        seconds=float(min(MOST, sum(cost.seconds for cost in each))),
        assumptions=list(dict.fromkeys(line for cost in each for line in cost.assumptions)),
        collectives=sum(cost.collectives for cost in each),
        bytes_communicated=min(MOST, sum(cost.bytes_communicated for cost in each)),
        nodes=min(MOST, sum(cost.nodes for cost in each)),
    )


def assumptions(estimate: Estimate, most: int = 3) -> list[str]:
    """Say what the estimate had to guess."""
    sentences = {
        "Unknown sizes of {} count as 1; --shape states them": estimate.guessed_inputs,
        "Unknown sizes of the results of {} count as 1": estimate.unsized,
        "The unknown number of iterations of {} counts as 1": estimate.uncounted_loops,
    }
    named = {text: [node.name for node in nodes] for text, nodes in sentences.items() if nodes}
    return [text.format(listing(some, most)) for text, some in named.items()]
