"""Patterns, rules, and the driver that applies them safely."""

from graphwright.rewrite.builder import Builder
from graphwright.rewrite.context import Context, Workspace
from graphwright.rewrite.driver import apply_rules
from graphwright.rewrite.patterns import constant, is_open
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
