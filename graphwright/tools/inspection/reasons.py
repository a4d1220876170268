"""Says why a node of the result was not rewritten, or not any further."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Effect, Graph, Node, Op, Role
from graphwright.ops.families import Contraction
from graphwright.ops.sources import Const, FunctionBoundary, Placeholder
from graphwright.ops.state import Variable, VariableRead
from graphwright.rewrite import ROUNDING, RuleSet, Workspace, constant
from graphwright.rewrite.patterns import Pattern
from graphwright.rewrite.rules import Numerics, PatternRule

UNVISITED = (
    "No pass ran on its graph: the passes are off, the graph has fewer nodes than min_graph_nodes, "
    "the time ran out, or TensorFlow compiles or differentiates the function as it stands."
)
_SENSITIVE = (
    "No rule may round its result differently: a later step, threshold or edge of a domain could "
    "turn the last bit into another answer."
)
_DISABLED = "it is disabled"
_EFFECTS = {
    Effect.READS: "It reads state, so its value can change from run to run.",
    Effect.WRITES: "It has an effect: it changes state, draws random numbers or can be observed.",
    Effect.FLOW: "It steers a branch or a loop whose condition is not known.",
}


class Explainer:
    """Explains the nodes of a result, given the rule sets that were applied."""

    def __init__(self, workspace: Workspace, applied: Mapping[RuleSet, Numerics]) -> None:
        self._options, self._target, self._applied = workspace.options, workspace.target, applied
        self._sensitivity = workspace.sensitivity
        self._rules_for = functools.cache(self._applicable_rules)

    def of(self, graph: Graph, node: Node) -> list[str]:
        """Lists the reasons why a node is as it is."""
        if barrier := self._barrier(node):
            return [barrier]
        found = ["It is an output, so its name and its values stay."] * bool(node.role & Role.KEPT)
        if all(constant(value) is not None for value in node.inputs) and node.inputs:
            found.append(self._why_not_folded(node.op))
        found += _operand_remarks(node)
        if self._may_round(node) and self._sensitivity.is_sensitive(graph, node):
            found.append(_SENSITIVE)
        verdicts = {rule: _near_miss(node, rule, ban) for rule, ban in self._rules_for(node.op)}
        found += (
            f"The rule {rule.name} looks for {rule.text}, but {why}."
            for rule, why in verdicts.items()
            if why
        )
        if others := list(dict.fromkeys(rule.name for rule, why in verdicts.items() if not why)):
            found.append(f"These rules for {node.op.name} do not fit it: {', '.join(others)}.")
        return found if verdicts else [*found, f"No rule that ran starts from {node.op.name}."]

    def _may_round(self, node: Node) -> bool:
        """Whether a rule that rounds, or folding, could have applied to it."""
        rules = self._rules_for(node.op)
        has_rule = any(rule.numerics_for(node.op) is ROUNDING for rule, _ in rules)
        return not self._options.exact and (has_rule or not node.op.exact)

    def _barrier(self, node: Node) -> str | None:
        op = node.op
        if op.signature is None:
            return "Its op, or one of its attributes, is unknown, so it is kept as it is."
        if isinstance(op, Variable):
            advice = "" if self._options.freeze else " --freeze would make it a constant."
            return f"It is a variable, so its value is not known.{advice}"
        if isinstance(op, Placeholder):
            return "It is an input. --bind would fix its value."
        if isinstance(op, FunctionBoundary):
            return "It is an argument or a result of its function."
        if node.role & Role.FED:
            return "It may be fed or overwritten, so nothing can be assumed of its value."
        if node.role & Role.PINNED:
            return "A saver, a collection, a custom gradient or a compiler refers to it as it is."
        if isinstance(op, Const):
            return "It is a constant that is still needed."
        if op.functions:
            return "It is a call, a branch or a loop that stays; see the functions that it runs."
        if reads_mutable(node):
            return "It reads a buffer that may be overwritten, so the time of reading matters."
        return _EFFECTS.get(op.effect)

    def _why_not_folded(self, op: Op) -> str:
        if not op.has_kernel:
            return f"Its operands are constants, but graphwright has no kernel for {op.name}."
        if self._options.exact and not op.exact:
            return "Its operands are constants, but folding it could change a bit: see --exact."
        return (
            "Its operands are constants, but it restores a stored weight, its result passes "
            "--fold-limit or depends on the platform, or folding is off."
        )

    def _applicable_rules(self, op: Op) -> list[tuple[PatternRule, str]]:
        """Lists the rules for this op, each with what would forbid it if it matched."""
        found = {}
        for rules, allowed in self._applied.items():
            admitted = rules.admitting(op.name, False)
            for rule in (each for each in admitted if each.pattern.roots and each.where(op)):
                if rule.name in self._options.disabled_rules:
                    found[rule] = _DISABLED
                elif rule.needs and not self._target.has(rule.needs):
                    found[rule] = f"it needs {rule.needs.value}"
                elif rule.numerics_for(op) <= allowed:
                    found[rule] = ""
                elif self._options.exact:
                    found[rule] = "it could change a bit, which --exact forbids"
                else:
                    found[rule] = "it holds for real numbers only, so it needs AGGRESSIVE"
        return list(found.items())


def _operand_remarks(node: Node) -> list[str]:
    found = []
    if any(isinstance(value.node.op, VariableRead) for value in node.inputs):
        found.append("An operand is a variable's value, and nothing can be folded into that.")
    if any(isinstance(x.node.op, Contraction) and not x.has_one_use for x in node.inputs):
        found.append(
            "The layer before it has another reader or is an output, so it cannot join it."
        )
    if any(value.type.shape is None for value in node.inputs):
        found.append("An operand's shape is not known. --shape or --trust-shapes may reveal it.")
    return found


def _near_miss(node: Node, rule: PatternRule, ban: str) -> str | None:
    """Says why a rule that nearly applies does not. A pattern without producers fits any node."""
    if not (rule.pattern.names_producers and node.outputs):
        return ban if ban == _DISABLED else None
    if rule.pattern.matches(node):
        return ban or "the shapes, the values or the target are not as it needs them"
    if "once(" in rule.text and _with_shared_nodes(rule).matches(node):
        return "a node that it would replace has another reader, or is an output"
    return None


@functools.cache
def _with_shared_nodes(rule: PatternRule) -> Pattern:
    return Pattern(rule.text.replace("once(", "("))
