"""Algebraic simplification."""

from graphwright.passes.arithmetic import (
    affine,
    casts,
    contractions,
    elementwise,
    layout,
    parts,
    real_numbers,
    stacks,
    sums,
)
from graphwright.rewrite import Context, RuleSet, apply_rules

RULES = RuleSet(affine, elementwise, casts, layout, stacks, parts, contractions, sums, real_numbers)


def run(context: Context) -> None:
    apply_rules(context, RULES)
    parts.apply_functions_before_splits(context)
