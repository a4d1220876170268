"""Says why a node of the result was not rewritten, or not any further.

Each rule whose pattern fits is tried out, so an option is advised only if the rule would then fire.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Effect, Node, Op, Role
from graphwright.ops.bias import BiasAddition
from graphwright.ops.families import Contraction, Layer, Summation
from graphwright.ops.fused import Fused
from graphwright.ops.joining import Splitting
from graphwright.ops.shaping import Rearrangement
from graphwright.ops.sources import Const, FunctionBoundary, Identity, Placeholder
from graphwright.ops.state import Variable, VariableRead
from graphwright.optimizer.catalog import OFF
from graphwright.passes import remap
from graphwright.passes.arithmetic import layers
from graphwright.rewrite import Context, Feature, RuleSet, Workspace, constant
from graphwright.rewrite.patterns import Pattern
from graphwright.rewrite.rules import PatternRule
from graphwright.tools.inspection.trial import Trials


class Reason(NamedTuple):
    """A sentence, which follows the name of a rule if it is about one. A rule may give none."""

    text: str
    rule: str = ""
    more: str = ""
    less: str = ""
    """The flags to add and to leave out, after which the rule fires."""


_UNVISITED = Reason(
    "No pass ran on its graph: the passes are off, the graph has fewer nodes than min_graph_nodes, "
    "the time ran out, or TensorFlow compiles or differentiates the function as it stands."
)
_EFFECTS = {
    Effect.READS: "It reads state, so its value can change from run to run.",
    Effect.WRITES: "It has an effect: it changes state, draws random numbers or can be observed.",
    Effect.FLOW: "It steers a branch or a loop whose condition is not known.",
}
_SHARED = "a node that it would replace has another reader, or is an output"
_FARTHEST_BIAS = 4
_BEFORE_A_BIAS = Rearrangement, Splitting, Identity


class Explainer:
    """Explains the nodes of a result, given the rule sets that were applied and their passes."""

    def __init__(self, workspace: Workspace, applied: Mapping[RuleSet, str]) -> None:
        options = self._options = workspace.options
        config = options.config
        self._may_fuse = options.target in ("portable", "cpu", "gpu") and not (
            config.remapping in OFF or config.optimizers or config.disable_meta_optimizer
        )
        self._applied = dict(applied) | ({remap.FUSION_RULES: "remap"} if self._may_fuse else {})
        self._trials = Trials(workspace)
        self._rules_for = functools.cache(self._candidates)
        self._bans = functools.cache(self._trials.bans)
        self._verdict = functools.cache(self._try)

    def of(self, context: Context | None, node: Node) -> list[Reason]:
        """List the reasons why a node is as it is. No pass has run on a graph without a context."""
        if barrier := _barrier(node):
            return [Reason(barrier)]
        if context is None:
            return [_UNVISITED]
        found = [*self._why_not_fused(context, node), *self._verdicts(context, node)]
        if node.role & Role.KEPT:
            found.append(Reason("It is an output, so its name and its values stay."))
        if any(isinstance(value.node.op, VariableRead) for value in node.inputs):
            found.append(Reason("An operand is a variable, so nothing can be folded into it."))
        elif not node.op.has_kernel and node.inputs and all(map(constant, node.inputs)):
            name = node.op.name
            found.append(Reason(f"Its operands are constants, but there is no kernel for {name}."))
        return found or [Reason(f"No rule has a pattern that fits this {node.op.name}.")]

    def _candidates(self, op: Op, producers: tuple[str, ...]) -> list[tuple[str, PatternRule]]:
        return [
            (step, rule)
            for rules, step in self._applied.items()
            for rule in rules.admitting(op.name, op.commutative, producers)
            if rule.where(op)
        ]

    def _verdicts(self, context: Context, node: Node, only: str = "") -> list[Reason]:
        """Try the rules of all passes, or of one. A rule with several patterns answers once."""
        producers = tuple(value.node.op.name for value in node.inputs[:4])
        rules = self._rules_for(node.op, producers) if node.inputs and node.outputs else ()
        verdicts = (self._verdict(context, *each, node) for each in rules if only in ("", each[0]))
        found: dict[str, Reason] = {}
        for verdict in sorted(filter(None, verdicts), key=_vagueness):
            found.setdefault(verdict.rule, verdict)
        return list(found.values())

    def _try(self, context: Context, step: str, rule: PatternRule, node: Node) -> Reason | None:
        matches = exact = rule.pattern.matches(node)
        if not matches and "once(" in rule.text:
            matches = _with_shared_nodes(rule).matches(node)
        if not matches or (bans := self._bans(context, step, rule, node.op)) is None:
            return None
        reason = self._trials.run(context, rule, bans, node, matches)
        more_kernels = reason and step == "remap" and not context.target.has(Feature.ONEDNN)
        if more_kernels and (wider := self._bans(context, step, rule, node.op, Feature.ONEDNN)):
            fits = self._trials.run(context, rule, wider, node, matches) is None
            bans, reason = (wider, None) if fits else (bans, reason)
        if not exact:
            reason = _SHARED if reason is None else ""
        if reason:
            return Reason(f"does not apply: {reason}.", rule.name)
        if reason is not None:
            is_near = exact and not bans and rule.pattern.roots
            return Reason("", rule.name) if is_near else None
        if not bans:
            return Reason("fits it only now, after the last run of its pass.", rule.name)
        why, more, less = (filter(None, part) for part in list(zip(*bans, strict=True))[:3])
        return Reason(f"fits, but {', and '.join(why)}.", rule.name, " ".join(more), " ".join(less))

    def _why_not_fused(self, context: Context, layer: Node) -> Iterator[Reason]:
        """Fusion starts at the last node of a layer, so a product has to look downstream."""
        op = layer.op
        if not (self._may_fuse and isinstance(op, Contraction)) or isinstance(op, Fused):
            return
        product, path = layer.outputs[0], _path_to_bias(layer)
        if not isinstance(op, Layer):
            why = f"TensorFlow has no fused kernel for {_one(op)}"
        elif len(path) > 1:
            why = f"{_one(path[0].op)} lies between it and its {path[-1].op.name}"
        elif (reader := product.sole_user) is None:
            why = "its result has several readers, or is an output"
        elif not path:
            why = f"its result goes to {_one(reader.op)}, and not to a BiasAdd"
        elif isinstance(reader.op, BiasAddition):
            yield from self._verdicts(context, reader, only="remap")
            return
        elif context.target.has(Feature.CPU_KERNELS) and layers.is_faster_alone(context, layer):
            why = layers.FASTER_ALONE
        else:
            why = f"its bias is applied by {_one(reader.op)}, and only a BiasAdd is fused"
        yield Reason(f"does not apply: {why}.", remap.fusion.fuse_layer.name)


def _path_to_bias(layer: Node) -> list[Node]:
    """Find the nodes after a layer, up to the nearest one that adds or subtracts a vector."""
    for path in (paths := [[reader] for reader in layer.readers()]):
        node = path[-1]
        is_sum = isinstance(node.op, Summation) or node.op.name == "Sub"
        if is_sum and (isinstance(node.op, BiasAddition) or node.inputs[-1].type.rank == 1):
            return path
        if len(path) < _FARTHEST_BIAS and (is_sum or isinstance(node.op, _BEFORE_A_BIAS)):
            paths += ([*path, reader] for reader in node.readers()[:_FARTHEST_BIAS])
    return []


def _one(op: Op) -> str:
    return f"{'an' if op.name[0] in 'AEIOU' else 'a'} {op.name}"


def _vagueness(reason: Reason) -> tuple[bool, bool]:
    return not (reason.more or reason.less), not reason.text


def _barrier(node: Node) -> str | None:
    op = node.op
    if op.signature is None:
        return "Its op, or one of its attributes, is unknown, so it is kept as it is."
    if isinstance(op, Variable):
        return "It is a variable, so its value is not known."
    if isinstance(op, Placeholder):
        return "It is an input."
    if isinstance(op, FunctionBoundary):
        return "It is an argument or a result of its function."
    if node.role & Role.FED:
        return "It may be fed or overwritten, so nothing can be assumed of its value."
    if node.role & Role.PINNED:
        return "A saver, a collection, Python, a gradient or a compiler refers to it as it is."
    if isinstance(op, Const):
        return "It is a constant that is still needed."
    if op.functions:
        return "It is a call, a branch or a loop that stays; see the functions that it runs."
    if reads_mutable(node):
        return "It reads a buffer that may be overwritten, so the time of reading matters."
    return _EFFECTS.get(op.effect)


@functools.cache
def _with_shared_nodes(rule: PatternRule) -> Pattern:
    return Pattern(rule.text.replace("once(", "("))
