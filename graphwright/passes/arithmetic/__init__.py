"""Algebraic simplification."""

from graphwright.passes.arithmetic import (
    activations,
    affine,
    broadcasts,
    casts,
    composites,
    contractions,
    convolutions,
    cpu_forms,
    elementwise,
    forward,
    horizontal,
    layout,
    matrices,
    normalization,
    parts,
    positions,
    real_numbers,
    rows,
    siblings,
    slice_gradients,
    stacks,
    sums,
)
from graphwright.rewrite import Context, Feature, RuleSet, apply_rules

RULES = RuleSet(
    *(affine, elementwise, casts, layout, stacks, parts, contractions, sums, real_numbers),
    *(matrices, forward, convolutions, normalization, cpu_forms, broadcasts, horizontal),
    slice_gradients,
)
ACTIVATION_RULES = RuleSet(activations)
"""These look at the next layer's bias, so they come after it has one."""


def run(context: Context) -> None:
    """Simplify the graph."""
    apply_rules(context, RULES)
    positions.narrow(context)
    rows.flatten(context)
    apply_rules(context, RULES)
    composites.respell(context)
    if context.target.has(Feature.CPU_KERNELS):
        apply_rules(context, ACTIVATION_RULES)
    apply_rules(context, RULES)
    # Each layer takes its own scales first, and then the wider one takes those of their input.
    siblings.merge(context)
    parts.apply_functions_before_splits(context)
    apply_rules(context, RULES)
