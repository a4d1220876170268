"""What a user should hear about a finished run."""

from __future__ import annotations

import statistics

from graphwright.analysis import collectives
from graphwright.analysis.cost import CostModel
from graphwright.ir import shapes
from graphwright.optimizer.attempt import Attempt
from graphwright.rewrite.rules import LOSSY, REGISTERED
from graphwright.support.phrases import listing, scaled

_MOST_REASONS = 5


def notes(attempt: Attempt) -> list[str]:
    """List what was inferred or left alone, and what would help."""
    found = []
    plan, module = attempt.job.plan, attempt.workspace.module
    if plan.steps and attempt.nodes_before < plan.min_nodes:
        found.append(f"The graph has fewer than min_graph_nodes ({plan.min_nodes}), so no pass ran")
    if opaque := sorted({op.written_name for op in module.ops() if op.signature is None}):
        found.append(f"Kept as they are, being unknown or unlike TensorFlow's: {listing(opaque)}")
    if plan.steps and not attempt.timed_out and (count := _helped_by_trust(attempt)):
        names = listing(list(attempt.interface.untrusted))
        found.append(
            f"If the declared shapes of {names} always hold, --trust-shapes would simplify "
            f"{count} more node{'s' * (count > 1)}"
        )
    fired = {name for entry in attempt.passes.values() for name in entry.rules}
    if lossy := sorted(r.name for r in REGISTERED if r.numerics is LOSSY and r.name in fired):
        found.append(f"LOSSY rules change the results on purpose: {listing(lossy)}")
    if errors := attempt.workspace.weight_errors:
        worst, middle = max(errors, key=errors.__getitem__), statistics.median(errors.values())
        found.append(
            f"Stored as {attempt.job.options.store_weights}, the weights change by {middle:.1e} of "
            f"their norm (the median), and {worst} most, by {errors[worst]:.1e}. --verify shows "
            "what that does to the results"
        )
    for entry in attempt.passes.values():
        by_reason: dict[str, list[str]] = {}
        for name, reason in entry.skipped.items():
            by_reason.setdefault(reason, []).append(name)
        reasons = list(by_reason.items())[:_MOST_REASONS]
        found += [f"{entry.name} skipped {listing(names, 3)}: {why}" for why, names in reasons]
    return found


def warnings(attempt: Attempt) -> list[str]:
    """List the ways in which the result could deadlock or miss its memory limit."""
    workspace = attempt.workspace
    found, limit = [], workspace.options.memory_limit
    if fault := next(collectives.faults(workspace.module.main.ordered()), None):
        found.append(f"the graph could deadlock: {fault}")
    if limit is not None and "memory" in attempt.passes:
        model = CostModel(workspace.module, workspace.options.device)
        estimate = model.estimate_main(workspace.usage)
        if (peak := estimate.peak_bytes) > limit:
            found.append(
                f"the memory limit of {scaled(limit, 'B')} was not met: the estimated peak is "
                f"{scaled(peak, 'B')}"
            )
        if unknown := [node.name for node in estimate.guessed_inputs]:
            found.append(
                f"the memory limit holds only if the unknown sizes of {listing(unknown)} are 1; "
                "state them with --shape"
            )
    return found


def _helped_by_trust(attempt: Attempt) -> int:
    """How many nodes ask for a shape, or change one, that the declared shapes would reveal."""
    graph, inference = attempt.main.graph, attempt.workspace.inference
    nodes = graph.nodes.values()
    candidates = [node for node in nodes if node.op.reads_only_shape or node.op.name == "Reshape"]
    if not attempt.interface.untrusted or not candidates:
        return 0
    supposed = {graph.nodes[name]: types for name, types in attempt.interface.untrusted.items()}
    types = inference.suppose(graph, {**inference.declared, **supposed})
    count = 0
    for node in candidates:
        operand = node.inputs[0]
        if node.op.name == "Reshape":
            count += shapes.same(types[operand].shape, types[node.outputs[0]].shape)
        else:
            count += _static_sizes(types[operand].shape) > _static_sizes(operand.type.shape)
    return count


def _static_sizes(shape: shapes.Shape | None) -> int:
    return -1 if shape is None else sum(isinstance(dim, int) for dim in shape)
