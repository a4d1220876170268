"""Takes layers back to a higher precision until the error is within its budget."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Protocol, TypeVar

from graphwright.analysis.calibration import OVER_BUDGET, Choice
from graphwright.ir import DType, Node, Tensor, dtypes
from graphwright.ops.families import Contraction
from graphwright.optimizer.outcome import Accuracy, Report
from graphwright.support.errors import OptimizationError
from graphwright.support.phrases import listing
from graphwright.tools.calibration import harm
from graphwright.tools.calibration.subject import Subject

NAMES = {dtypes.INT8: "int8", dtypes.BFLOAT16: "bfloat16", dtypes.FLOAT16: "float16"}
_AIM = 0.95
"""The share of the budget to aim for, as the prediction is rough."""
_FLOPS_PER_WEIGHT = 16
"""Fetching a weight from memory takes as long."""


class Measured(Protocol):
    """One form of the model."""

    @property
    def report(self) -> Report:
        """With its accuracy."""


_Form = TypeVar("_Form", bound=Measured)


def search(subject: Subject, build: Callable[[], _Form]) -> _Form:
    """Build and measure forms, withdrawing choices, until one holds the budget."""
    calibration, budget = subject.calibration, subject.options.error_budget or math.inf
    squares: dict[Choice, float] = {}
    form, at_least = build(), 1
    _require_some(subject, form.report)
    while not (error := _accuracy(form).error) <= budget:
        if unknown := calibration.made - squares.keys():
            found = harm.squared_errors(subject, unknown)
            usual = sum(found.values()) / len(found) if found else 1
            squares |= {choice: min(found.get(choice, usual), 1e6) for choice in unknown}
        savings = _savings(subject)
        ranked = sorted(_in_order(subject), key=lambda x: -squares[x] / (savings[x.layers] or 1))
        # Independent errors add in squares, so this much of their sum may stay.
        left = sum(map(squares.__getitem__, ranked))
        allowed = left * (_AIM * budget / error) ** 2 if math.isfinite(error) else math.inf
        for count, choice in enumerate(ranked[:-1] or ranked):
            if count >= at_least and left <= allowed:
                break
            calibration.withdrawn.add(choice)
            left -= squares[choice]
        worst = max(_accuracy(form).outputs, key=lambda output: output.error).name
        form, at_least = build(), math.ceil(at_least * 1.5)
        if not calibration.made:
            raise OptimizationError(
                f"no layer can leave float32 within a --max-error of {budget:g}: "
                f"with the last one, the error of {worst} is still {error:.3g}"
            )
    return form


def _accuracy(form: Measured) -> Accuracy:
    assert form.report.accuracy is not None
    return form.report.accuracy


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
            accuracy.stayed[node.name] = reason or f"it has no form in {NAMES[used[0]]}"
    accuracy.shares = {name: flops / (work.total() or 1) for name, flops in work.most_common()}


def _first_of(precisions: list[DType], node: Node, choices: Collection[Choice]) -> DType | None:
    return next((dtype for dtype in precisions if Choice.of(node, dtype) in choices), None)
