"""Takes layers back to a higher precision until the error is within its budget."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from graphwright.analysis.calibration import OVER_BUDGET, Choice
from graphwright.ir import DType, Node, Tensor, dtypes
from graphwright.ops.families import Contraction
from graphwright.optimizer.outcome import Accuracy, Report
from graphwright.support.errors import OptimizationError
from graphwright.support.phrases import listing
from graphwright.tools.calibration import harm
from graphwright.tools.calibration.subject import Subject
from graphwright.tools.result import Result

NAMES = {dtypes.INT8: "int8", dtypes.BFLOAT16: "bfloat16", dtypes.FLOAT16: "float16"}
_AIM, _NEAR = 0.98, 0.9
"""The share of the budget to aim for, and the share from which it counts as spent."""
_BISECTIONS = 3
_FLOPS_PER_WEIGHT = 16
"""Fetching a weight from memory takes as long."""


class Candidate(NamedTuple):
    """One form of the model, measured."""

    result: Result
    accuracy: Accuracy
    bound: float
    """What its error is unlikely to exceed on other samples of the same kind."""
    withdrawn: set[Choice]


Build: TypeAlias = Callable[[set[Choice]], Candidate]
"""Makes the form without these choices, and measures it."""


def search(subject: Subject, build: Build) -> Candidate:
    """Withdraw choices until a form is likely to hold the budget.

    If none is, the last that holds it on the held-back samples will do.
    """
    made, budget = subject.calibration.made, subject.options.error_budget or math.inf
    squares: dict[Choice, float] = {}
    form, at_least, fallback, last = build(set()), 1.0, None, list[Choice]()
    _require_some(subject, form.result.report)
    while form.bound > budget:
        fallback = form if form.accuracy.error <= budget else fallback
        if unknown := made - squares.keys():
            found = harm.squared_errors(subject, unknown)
            usual = sum(found.values()) / len(found) if found else 1
            squares |= {choice: min(found.get(choice, usual), 1e6) for choice in unknown}
        last = list(_most_harmful(subject, squares, (_AIM * budget / form.bound) ** 2, at_least))
        worst = max(form.accuracy.outputs, key=lambda output: output.error)
        form, at_least = build(form.withdrawn.union(last)), at_least * 1.3
        if not made and fallback:
            return fallback
        if not made:
            raise OptimizationError(
                f"no layer can leave float32 within a --max-error of {budget:g}: "
                f"with the last one, the error of {worst.name} is still {worst.error:.3g}"
            )
    return _bisected(build, form, last, budget)


def _bisected(build: Build, form: Candidate, last: list[Choice], budget: float) -> Candidate:
    """The last step may have gone too far, so take back as many of its choices as will do."""
    for _ in range(_BISECTIONS):
        if len(last) < 2 or form.bound > budget * _NEAR:
            break
        first, second = last[: len(last) // 2], last[len(last) // 2 :]
        other = build(form.withdrawn.difference(second))
        form, last = (other, first) if other.bound <= budget else (form, second)
    return form


def _most_harmful(
    subject: Subject, squares: Mapping[Choice, float], share: float, at_least: float
) -> Iterator[Choice]:
    """Yield choices, the worst for what they save first, until a share of the squared error stays.

    Independent errors add in squares. The best choice goes only when it is the last.
    """
    savings = _savings(subject)
    ranked = sorted(_in_order(subject), key=lambda x: -squares[x] / (savings[x.layers] or 1))
    left = sum(map(squares.__getitem__, ranked))
    allowed = left * share if share else math.inf  # An overflow says nothing of the others.
    for count, choice in enumerate(ranked[:-1] or ranked, 1):
        yield choice
        left -= squares[choice]
        if count >= int(at_least) and left <= allowed:
            return


def _require_some(subject: Subject, report: Report) -> None:
    if not subject.calibration.made:
        reasons = [f"{name}: {why}" for name, why in _skipped(report).items()]
        cause = listing(reasons, 3) or "it has no product or convolution that the passes may change"
        raise OptimizationError(f"no layer of the model can leave float32: {cause}")


def _skipped(report: Report) -> dict[str, str]:
    passes = (entry for entry in report.passes if entry.name not in ("layout", "memory"))
    return {name: why for entry in reversed([*passes]) for name, why in entry.skipped.items()}


def _in_order(subject: Subject) -> list[Choice]:
    """List the choices that were made, in an order that every process agrees on."""
    nodes = (node for graph in subject.workspace.module.graphs() for node in graph.ordered())
    possible = (Choice.of(node, dtype) for node in nodes for dtype in NAMES)
    made = subject.calibration.made
    return list(dict.fromkeys([*filter(made.__contains__, possible), *sorted(made, key=repr)]))


def _contractions(subject: Subject) -> Iterator[tuple[Node, float]]:
    """Yield each with its arithmetic in one run. Those of a loop or a call share its evenly."""
    calls = subject.program.calls
    for node, work in subject.estimate.work.items():
        inner = calls.inner_nodes(node.op, companions=False) if node.op.functions else [node]
        found = [each for each in inner if isinstance(each.op, Contraction)]
        yield from ((each, work.flops / len(found)) for each in found)


def _savings(subject: Subject) -> Counter[object]:
    """Estimate the time of each choice's layers, in floating-point operations."""
    found = Counter[object]()
    for node, flops in _contractions(subject):
        found[Choice.of(node, dtypes.INT8).layers] += int(flops)
    for weights in (choice.layers for choice in subject.calibration.made):
        found[weights] += _FLOPS_PER_WEIGHT * weights.size if isinstance(weights, Tensor) else 0
    return found


def describe(subject: Subject, report: Report, accuracy: Accuracy) -> None:
    """Fill in the share of each precision, and the layers that stayed."""
    made, withdrawn = subject.calibration.made, subject.calibration.withdrawn
    used = [dtype for dtype in NAMES if any(choice.dtype is dtype for choice in made)]
    first_of = functools.partial(_first_of, used)
    work, skipped = Counter[str](), {k.partition("@")[0]: v for k, v in _skipped(report).items()}
    for node, flops in _contractions(subject):
        dtype = first_of(node, made)
        work[NAMES[dtype] if dtype else "float32"] += int(flops)
        if used and dtype is not used[0]:
            reason = OVER_BUDGET if first_of(node, withdrawn) else skipped.get(node.name)
            reason = reason or (subject.sites.obstacles.get(node) if used[0] is dtypes.INT8 else "")
            accuracy.stayed[node.name] = reason or f"it has no form in {NAMES[used[0]]}"
    accuracy.shares = {name: flops / (work.total() or 1) for name, flops in work.most_common()}


def _first_of(precisions: list[DType], node: Node, choices: Collection[Choice]) -> DType | None:
    return next((dtype for dtype in precisions if Choice.of(node, dtype) in choices), None)
