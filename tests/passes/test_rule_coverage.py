"""A new rule needs cases, in the test module that is named after its own."""

import importlib

import pytest

from graphwright.passes import arithmetic, constant_folding, shapes

RULE_SETS = constant_folding.RULES, arithmetic.RULES, arithmetic.ACTIVATION_RULES, shapes.RULES
RULES = [rule for each in RULE_SETS for rule in each.rules]


def table_of(rule):
    package, _, name = rule.function.__module__.removeprefix("graphwright.").rpartition(".")
    module = importlib.import_module(f"tests.{package}.test_{name}")
    return getattr(module, "Test" + name.title().replace("_", ""))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_every_rule_has_a_firing_case_and_a_near_miss(rule):
    table = table_of(rule)
    assert rule.name in {case.rule for case in table.fires}
    assert rule.name in {case.rule for case in table.declines}


def test_every_near_miss_names_a_rule():
    """A misspelt one could never fail."""
    named = {case.rule for rule in RULES for case in table_of(rule).declines}
    assert named <= {rule.name for rule in RULES}
