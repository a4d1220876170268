"""Patterns, rules, and the driver that applies them safely."""

from graphwright.ops.sources import constant
from graphwright.rewrite.builder import Builder
from graphwright.rewrite.context import Context, Workspace
from graphwright.rewrite.driver import apply_rules
from graphwright.rewrite.patterns import is_open
from graphwright.rewrite.rules import EXACT, ROUNDING, UNSAFE, Replacement, RuleSet, algebra, rule
from graphwright.rewrite.worklist import worklist

__all__ = [
    "EXACT",
    "ROUNDING",
    "UNSAFE",
    "Builder",
    "Context",
    "Replacement",
    "RuleSet",
    "Workspace",
    "algebra",
    "apply_rules",
    "constant",
    "is_open",
    "rule",
    "worklist",
]
