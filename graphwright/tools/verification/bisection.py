"""Finds the rewrite that first changed a result, by cutting the optimization short."""

from __future__ import annotations

import bisect
import copy
import dataclasses
import math
from collections.abc import Sequence

from graphwright.config.options import Options
from graphwright.formats.model import Model
from graphwright.ir import Node
from graphwright.optimizer import meta
from graphwright.passes import surgery
from graphwright.rewrite.context import Context
from graphwright.rewrite.observing import HaltError, Observer
from graphwright.support.errors import GraphwrightError, OptimizationError
from graphwright.support.phrases import listing
from graphwright.tools.verification import Check, Verdict
from graphwright.tools.verification.comparator import Comparator


class _Counter(Observer):
    """Describes each rewrite, and ends the run after so many."""

    def __init__(self, options: Options, most: float) -> None:
        self._most, self._pass = most, ""
        self._edits = {edit.name for edit in surgery.edits(options)}
        self.rewrites: list[str] = []

    def pass_starts(self, context: Context, name: str) -> None:
        self._pass = name
        self._halt_if_due()

    def rewritten(self, context: Context, rule: str, nodes: Sequence[Node]) -> None:
        if self._pass in self._edits:
            return
        at = f", at node {listing([node.name for node in nodes], 3)}" if nodes else ""
        within = f" in function {context.function.name}" if context.function else ""
        self.rewrites.append(f"the {self._pass} pass, rule {rule}{at}{within}")
        self._halt_if_due()

    def _halt_if_due(self) -> None:
        # Surgery is never cut short.
        if len(self.rewrites) >= self._most and self._pass not in self._edits:
            raise HaltError


def verify_optimization(
    original: Model, optimized: Model, options: Options, check: Check
) -> Verdict:
    """Verify a result. If it differs, raise an error that names the first bad rewrite."""
    comparator = Comparator(original, optimized, options, check)
    verdict = comparator.verdict(optimized)
    if verdict.mismatches:
        cause = _first_bad_rewrite(original, options, comparator)
        raise OptimizationError(". ".join([*verdict.lines(), cause]))
    return verdict


def _first_bad_rewrite(original: Model, options: Options, comparator: Comparator) -> str:
    config = copy.deepcopy(options.config)
    config.meta_optimizer_timeout_ms, config.fail_on_optimizer_errors = 0, False
    options = dataclasses.replace(options, config=config)

    def differs_after(count: int) -> bool:
        partly = meta.optimize(original, options, observers=[_Counter(options, count)]).model
        return bool(comparator.verdict(partly).mismatches)

    try:
        meta.optimize(original, options, observers=[whole := _Counter(options, math.inf)])
        count = bisect.bisect_left(range(len(whole.rewrites) + 1), True, key=differs_after)
    except GraphwrightError as error:  # A server may have passes that are not installed here.
        return f"The cause could not be looked for: {error}"
    if count > len(whole.rewrites):
        return "Optimizing again here gave the same results, so no rewrite can be named"
    if not count:
        return "The results differ before any pass runs"
    return f"The results first change in {whole.rewrites[count - 1]}"
