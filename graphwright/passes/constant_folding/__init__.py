"""Computes what can be known before the graph runs, and simplifies around constants."""

from graphwright.passes.constant_folding import effectful, evaluation, gathering, neutral, no_ops
from graphwright.passes.loops import functional
from graphwright.rewrite import Context, RuleSet, apply_rules

RULES = RuleSet(evaluation, no_ops, neutral, gathering)


def run(context: Context) -> None:
    """Fold the graph's constants."""
    apply_rules(context, RULES)
    if effectful.simplify(context):
        apply_rules(context, RULES)
    if context.workspace.module.functions:
        functional.resolve(context)
