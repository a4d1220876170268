"""Measures how much each layer alone, in a lower precision, changes the outputs.

One session serves all: each layer's result gets a fed addend, which is zero but for the layer in
question. What its rounding would add is computed in NumPy.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from graphwright.analysis.calibration import Choice
from graphwright.ir import Array, DType, Module, Node, ShapeAttr, Taint, dtypes
from graphwright.ops import OpTable
from graphwright.ops.strict import relaxed
from graphwright.passes.quantization import weights
from graphwright.passes.quantization.layers import Layer, table_of
from graphwright.passes.quantization.planning import Plan
from graphwright.passes.quantization.weights import Rounded
from graphwright.rewrite import constant
from graphwright.tools.calibration.error import ErrorSum
from graphwright.tools.calibration.subject import Subject

_MOST_SAMPLES, _FEWEST_SAMPLES = 16, 2
_MOST_FLOPS = 1e12
"""Of all these runs together, as far as the fewest samples allow."""


class _Imitation(NamedTuple):
    node: Node
    change: Callable[..., Array]
    """From the node's operands to what the lower precision adds to its result."""


def squared_errors(subject: Subject, choices: Collection[Choice]) -> dict[Choice, float]:
    """Give each choice's, in the output that suffers most. One in a loop or a function has none."""
    imitations: dict[Choice, list[_Imitation]] = defaultdict(list)
    for choice, imitation in _imitations(subject, choices):
        imitations[choice].append(imitation)
    nodes = list(dict.fromkeys(each.node for own in imitations.values() for each in own))
    operands = list({x: None for node in nodes for x in node.inputs if not constant(x)})
    addends: dict[str, str] = {}
    program = subject.program.edited(functools.partial(_add_addends, nodes, addends))
    zeros = {addends[n.name]: np.zeros((1,) * (n.outputs[0].type.rank or 0), "f") for n in nodes}
    count = int(_MOST_FLOPS / max(subject.estimate.total.flops * len(imitations), 1))
    count, outputs = min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES), len(subject.fetches)
    sums = {choice: [ErrorSum() for _ in subject.fetches] for choice in imitations}
    with subject.opened([*subject.fetches, *map(repr, operands)], program, more=zeros) as run:
        for feeds in subject.samples.for_fitting("finding the layers that hurt most", count):
            results = run(feeds | zeros)
            known = dict(zip(operands, results[outputs:], strict=True))
            for choice, own in imitations.items():
                changes = {}
                for node, change in own:
                    given = [t.array if (t := constant(x)) else known[x] for x in node.inputs]
                    with relaxed(), np.errstate(all="ignore"):
                        changes[addends[node.name]] = np.asarray(change(*given), np.float32)
                changed = run(feeds | zeros | changes)
                for total, want, got in zip(sums[choice], results, changed, strict=False):
                    total.add(want, got)
    return {choice: max(total.error for total in own) ** 2 for choice, own in sums.items()}


def _add_addends(nodes: list[Node], addends: dict[str, str], module: Module, ops: OpTable) -> None:
    graph, dtype = module.main, dtypes.FLOAT32
    for original in nodes:
        node, dims = graph.nodes[original.name], (None,) * (original.outputs[0].type.rank or 0)
        source = ops.get("Placeholder", {"dtype": dtype, "shape": ShapeAttr(dims)})
        fed, inner = graph.add("addend", source), graph.add_clone(node, "layer", node.inputs)
        graph.set_op(node, ops.get("AddV2", {"T": dtype}))
        graph.set_inputs(node, [inner.outputs[0], fed.outputs[0]])
        addends[node.name] = repr(fed.outputs[0])


def _imitations(
    subject: Subject, choices: Collection[Choice]
) -> Iterator[tuple[Choice, _Imitation]]:
    sites, reached = subject.sites, subject.estimate.work
    layers = [x for x in sites.layers if x.choice in choices and x.node in reached]
    plan = Plan(sites, list(filter(sites.is_calibrated, layers)), rounds_convolutions=False)
    tied = {}
    for layer in plan.layers:
        bare = Layer([layer.node], layer.weights, common=layer.common)
        rounded = plan.rounded(bare, None)
        yield layer.choice, _Imitation(layer.node, _in_int8(layer, plan, bare, rounded))
        if layer.is_transposed:
            tied[layer.weights] = functools.partial(_of_tied, layer, plan, rounded)
    halves = {choice.dtype for choice in choices} - {dtypes.INT8}
    for node in reached:
        if node.taints & Taint.FLOW or len(node.outputs) != 1 or node.outputs[0].type.rank is None:
            continue
        if (table := table_of(node)) and (choice := Choice(table, dtypes.INT8)) in choices:
            yield choice, _Imitation(node, tied.get(table, functools.partial(_of_table, node)))
        for choice in (Choice.of(node, dtype) for dtype in halves):
            if choice in choices and node.op.can_run:
                yield choice, _Imitation(node, functools.partial(_in_half, node, choice.dtype))


def _in_half(node: Node, dtype: DType, *operands: Array) -> Array:
    def rounded(x: object) -> Array:
        return np.asarray(x).astype(dtype.numpy).astype(np.float32)

    return rounded(node.op.run(*map(rounded, operands))) - node.op.run(*operands)


def _of_table(node: Node, *operands: Array) -> Array:
    rows = np.asarray(node.op.run(*operands))
    levels, scales = weights.round_table(rows.reshape(-1, rows.shape[-1]))
    return np.asarray((levels * scales[:, None]).reshape(rows.shape) - rows)


def _of_tied(layer: Layer, plan: Plan, rounded: Rounded, table: Array, *operands: Array) -> Array:
    ids, offset = operands[0], 0 if layer.common is None else layer.common.ravel()
    rows = rounded.levels[0].T[ids] * rounded.scales[ids, None] / plan.grids[layer.x].profile
    return np.asarray(rows + offset - table[ids])


def _in_int8(layer: Layer, plan: Plan, bare: Layer, rounded: Rounded) -> Callable[..., Array]:
    """A result's own rounding counts with the layers that read it, unless a shortcut carries it."""
    grid, op = plan.grids[layer.x], layer.node.op
    is_carried = layer.residual or any(layer.result is other.residual for other in plan.layers)

    def shaped(filters: Array) -> Array:
        return filters[0].T if layer.is_transposed else filters.reshape(layer.weights.shape)

    def change(x: Array, _: Array) -> Array:
        stored = rounded.levels * rounded.scales.astype("f").reshape(-1, rounded.levels.shape[2])
        y = op.run(grid.rounded(x), shaped(stored)) + rounded.bias
        if is_carried:
            step = plan.grids[layer.result].steps / np.maximum(abs(layer.gain), 1e-9)
            y = np.rint(y / step) * step
        return np.asarray(y - op.run(x, shaped(bare.filters)))

    return change
