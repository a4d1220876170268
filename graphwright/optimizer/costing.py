"""The report's costs. They are worked out from the files, and only when someone looks."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright.analysis.cost import CostModel, Estimate, Usage, Work
from graphwright.formats import graph_def
from graphwright.formats.model import Part
from graphwright.ir import TensorType
from graphwright.ops import OpTable
from graphwright.ops.traits.costs import MOST
from graphwright.optimizer.interface import Interface
from graphwright.optimizer.outcome import Cost, listing
from graphwright.options import Options
from graphwright.protos.hardware_pb2 import Hardware


def usage_of(interface: Interface, options: Options) -> Usage:
    fed: dict[str, list[TensorType]] = {_node_name(name): [] for name in options.feeds}
    results = list(map(_node_name, interface.fetches))
    return Usage(results, fed | interface.trusted | interface.untrusted)


def _node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def cost_of(parts: Sequence[Part], usages: Sequence[Usage], device: Hardware) -> Cost:
    """The parts of a SavedModel are summed, as their nodes are, but they do not run together."""
    each = [_estimate(part, usage, device) for part, usage in zip(parts, usages, strict=True)]
    work = Work.total(estimate.total for estimate in each)
    return Cost(
        device=device.name,
        flops=work.flops,
        bytes_moved=work.bytes_moved,
        peak_bytes=min(MOST, max(estimate.peak_bytes for estimate in each)),
        parameters=min(MOST, sum(estimate.parameters for estimate in each)),
        parameter_bytes=min(MOST, sum(estimate.parameter_bytes for estimate in each)),
        seconds=float(work.seconds),
        assumptions=list(dict.fromkeys(line for found in each for line in assumptions(found))),
    )


def _estimate(part: Part, usage: Usage, device: Hardware) -> Estimate:
    module = graph_def.read(part.graph_bytes, OpTable())
    return CostModel(module, device).estimate_main(usage)


def assumptions(estimate: Estimate) -> list[str]:
    sentences = {
        "Unknown sizes of {} count as 1; --shape states them": estimate.guessed_inputs,
        "Unknown sizes of the results of {} count as 1": estimate.unsized,
        "The unknown number of iterations of {} counts as 1": estimate.uncounted_loops,
    }
    return [
        sentence.format(listing([node.name for node in nodes], 3))
        for sentence, nodes in sentences.items()
        if nodes
    ]
