"""Patterns, rules, the editing API, and the driver that applies rules safely."""

from graphwright.config.target import Feature
from graphwright.ops.sources import constant
from graphwright.rewrite.builder import Builder
from graphwright.rewrite.context import Context, Workspace
from graphwright.rewrite.driver import apply_rules, commit
from graphwright.rewrite.matchers import may_look_through
from graphwright.rewrite.patterns import one_of
from graphwright.rewrite.rules import (
    EXACT,
    LOSSY,
    ROUNDING,
    UNSAFE,
    Replacement,
    Rule,
    RuleSet,
    algebra,
    declare,
    rule,
)
from graphwright.rewrite.worklist import worklist

__all__ = [
    "EXACT",
    "LOSSY",
    "ROUNDING",
    "UNSAFE",
    "Builder",
    "Context",
    "Feature",
    "Replacement",
    "Rule",
    "RuleSet",
    "Workspace",
    "algebra",
    "apply_rules",
    "commit",
    "constant",
    "declare",
    "may_look_through",
    "one_of",
    "rule",
    "worklist",
]
