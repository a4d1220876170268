"""Says why a node of the result was not rewritten, or not any further."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Effect, Node, Op, Role
from graphwright.ops.sources import Const, Placeholder
from graphwright.ops.state import Variable
from graphwright.options import Options
from graphwright.rewrite import UNSAFE, RuleSet, constant
from graphwright.rewrite.patterns import Pattern
from graphwright.rewrite.rules import Numerics, Rule

UNVISITED = (
    "No pass ran on its graph: the passes are off, the graph has fewer nodes than min_graph_nodes, "
    "the time ran out, or TensorFlow compiles or differentiates the function as it stands."
)
_EFFECTS = {
    Effect.READS: "It reads state, so its value can change from run to run.",
    Effect.WRITES: "It has an effect: it changes state, draws random numbers or can be observed.",
    Effect.FLOW: "It steers a branch or a loop whose condition is not known.",
}


class Reasons:
    def __init__(self, options: Options, applied: Mapping[RuleSet, Numerics]) -> None:
        self._options, self._applied = options, applied
        self._rules_for = functools.cache(self._serving)

    def of(self, node: Node) -> list[str]:
        if barrier := self._barrier(node):
            return [barrier]
        found = (
            ["It is an output, so its name and its values stay."] if node.role & Role.KEPT else []
        )
        if all(constant(value) is not None for value in node.inputs) and node.inputs:
            found.append(self._why_not_folded(node.op))
        rules = self._rules_for(node.op)
        near = [text for rule, kind in rules if (text := self._near_miss(node, rule, kind))]
        if rules and not near:
            names = ", ".join(dict.fromkeys(rule.name for rule, _ in rules))
            near = [f"Its operands fit none of the rules for {node.op.name}: {names}."]
        return found + (near or [f"No pass that ran has a rule that starts from {node.op.name}."])

    def _barrier(self, node: Node) -> str | None:
        op = node.op
        if op.signature is None:
            return "Its op, or one of its attributes, is unknown, so it is kept as it is."
        if isinstance(op, Variable):
            advice = "" if self._options.freeze else " --freeze would make it a constant."
            return f"It is a variable, so its value is not known.{advice}"
        if isinstance(op, Placeholder):
            return "It is an input. --bind would fix its value."
        if op.name in ("_Arg", "_Retval"):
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

    def _serving(self, op: Op) -> list[tuple[Rule, str]]:
        """Each rule that is written for this op, and what keeps it from applying if it fits."""
        found = {}
        for rules, allowed in self._applied.items():
            for rule in (rule for rule in rules.serving(op, UNSAFE) if rule.pattern.roots):
                if rule.name in self._options.disabled_rules:
                    found[rule] = "it is disabled"
                elif rule in rules.serving(op, allowed):
                    found[rule] = ""
                elif self._options.exact:
                    found[rule] = "it could change a bit, which --exact forbids"
                else:
                    found[rule] = "it holds for real numbers only, so it needs AGGRESSIVE"
        return list(found.items())

    def _near_miss(self, node: Node, rule: Rule, hindrance: str) -> str | None:
        if not _fits(rule.pattern, node):
            if "once(" not in rule.text or not _fits(_with_shared_nodes(rule), node):
                return None
            hindrance = "a node that it would replace has another reader, or is an output"
        elif not hindrance:
            doc = " ".join((inspect.getdoc(rule.function) or "").split())
            hindrance = (
                f"the shapes, values or target are not as it needs{doc and f' ({doc[:-1]})'}"
            )
        return f"The rule {rule.name} looks for {rule.text}, but {hindrance}."


def _fits(pattern: Pattern, node: Node) -> bool:
    orders = (node.inputs, node.inputs[::-1]) if node.op.commutative else (node.inputs,)
    return any(pattern.match(node, operands) is not None for operands in orders)


@functools.cache
def _with_shared_nodes(rule: Rule) -> Pattern:
    return Pattern.parse(rule.text.replace("once(", "("))
