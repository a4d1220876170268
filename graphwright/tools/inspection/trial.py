"""Tries a rule on a node of the result, with whatever forbids it lifted, and takes it back."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphwright.analysis.sensitivity import Sensitivity
from graphwright.config.target import Feature, Target
from graphwright.ir import Node, Op
from graphwright.optimizer.catalog import BY_NAME
from graphwright.optimizer.plan import make_plan
from graphwright.rewrite import ROUNDING, UNSAFE, Builder, Context, Workspace
from graphwright.rewrite.builder import IndexOverflowError
from graphwright.rewrite.matchers import Captures
from graphwright.rewrite.rules import PatternRule

_CPU = Feature.FUSED_KERNELS, Feature.CPU_KERNELS, Feature.TENSORFLOW_SEMANTICS, Feature.ONEDNN
_SENSITIVE = (
    "it would round differently, and a later step, threshold or edge of a domain could turn the "
    "last bit into another answer"
)


class Ban(NamedTuple):
    """Something in the options that forbids a rule."""

    why: str
    more: str = ""
    less: str = ""
    """The flags to add and to leave out."""
    changes: tuple[tuple[str, Any], ...] = ()
    """The same as fields of `Options`, if the rule could tell the difference."""


class Trials:
    """Runs rules on the graphs of one workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._options = workspace, workspace.options
        self._sensitivity = Sensitivity(workspace.module)  # The run's has read logs that are gone.
        self._aggressive = {step.name for step in make_plan(self._options).steps if step.aggressive}
        self._contexts: dict[tuple[Context, tuple[Ban, ...], bool], Context] = {}

    def bans(
        self, context: Context, step: str, rule: PatternRule, op: Op, needs: Feature | None = None
    ) -> list[Ban] | None:
        """List what forbids a rule. Returns None if no flag would lift that."""
        options, numerics, found = self._options, rule.numerics_for(op), []
        if not context.target.has(needs := needs or rule.needs):
            is_open = options.target in ("portable", "cpu") and options.device.kind == "cpu"
            if not is_open or needs not in _CPU:
                return None
            has_onednn = needs is Feature.ONEDNN
            flags = ["--target cpu"] * (options.target != "cpu") + ["--onednn"] * has_onednn
            changes = ("target", "cpu"), ("onednn", has_onednn)
            why = "it needs oneDNN's kernels" if has_onednn else "it is not for the target portable"
            found.append(Ban(why, " ".join(flags), "", changes))
        if step == "remap" and self._supposing(context, found, False).may_be_differentiated:
            why = "a fused kernel has no gradient"
            found.append(Ban(why, "--inference-only", "", (("inference_only", True),)))
        if rule.name in options.disabled_rules:
            found.append(Ban("it is disabled", less=f"--disable-rule {rule.name}"))
        if numerics >= ROUNDING and options.exact:
            found.append(Ban("it could change a bit", "", "--exact", (("exact", False),)))
        if numerics is UNSAFE and step not in self._aggressive:
            if options.config.optimizers and step == "constfold":  # Listed, it is never aggressive.
                return None
            flags = ["--set", f"{BY_NAME[step].toggle}=AGGRESSIVE"]
            found.append(Ban("it holds for real numbers only", " ".join(flags)))
        return found

    def run(
        self,
        context: Context,
        rule: PatternRule,
        bans: Sequence[Ban],
        node: Node,
        matches: list[Captures],
    ) -> str | None:
        """Return None if the rule would fire; otherwise its reason, which may be empty."""
        numerics, reason = rule.numerics_for(node.op), ""
        context = self._supposing(context, bans, numerics is UNSAFE)
        graph = context.graph
        for captures in matches:
            builder, count = Builder(context, node), len(graph.nodes)
            try:
                has_fired = rule.function(builder, **captures) is not None
            except IndexOverflowError:
                has_fired = bool(builder.decline("a size does not fit 32 bits"))
            finally:
                added = itertools.islice(reversed(graph.nodes.values()), len(graph.nodes) - count)
                graph.retract(list(added)[::-1], builder.log_start)
            if has_fired:
                return _SENSITIVE if numerics is ROUNDING and not context.may_round(node) else None
            reason = reason or builder.reason
        return reason

    def _supposing(self, context: Context, bans: Sequence[Ban], is_aggressive: bool) -> Context:
        key = context, tuple(ban for ban in bans if ban.changes), is_aggressive
        if key not in self._contexts:
            changes = dict(change for ban in bans for change in ban.changes)
            workspace = copy.copy(self._workspace)
            workspace.options = options = dataclasses.replace(self._options, **changes)
            workspace.target = target = Target.of(options)
            workspace.keep_gradients &= not options.inference_only
            fuses = target.has(Feature.FUSED_KERNELS) and not target.compiles_layers
            workspace.uses_device_kernels = fuses
            workspace.sensitivity, workspace.cache = self._sensitivity, dict(workspace.cache)
            self._contexts[key] = Context(workspace, context.graph, context.function, is_aggressive)
        return self._contexts[key]
