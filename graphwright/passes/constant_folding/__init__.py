"""Computes what can be known before the graph runs, and simplifies around constants."""

from graphwright.passes.constant_folding import evaluation, gathering, neutral, no_ops
from graphwright.passes.loops import functional
from graphwright.rewrite import Context, RuleSet, apply_rules

RULES = RuleSet(evaluation, no_ops, neutral, gathering)


def run(context: Context) -> None:
    apply_rules(context, RULES)
    gathering.move_constants_into_loops(context)
    if context.workspace.module.functions:
        functional.call_chosen_branches(context)
