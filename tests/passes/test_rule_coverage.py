"""Each rule needs a firing case and a near miss.

They are rows of the `RuleTests` class in the test module that is named after the rule's own, or
tests with the marks `fires` and `declines`.
"""

import importlib
import re
from collections import Counter
from pathlib import Path

import pytest

from graphwright.optimizer import rule_index
from scripts import generate_rule_list
from tests.support import shell

TESTS = Path(__file__).parents[1]
ENTRIES = rule_index.entries()


def named_by_cases(kind):
    names = set()
    for path in TESTS.rglob("test_*.py"):
        text = path.read_text()
        for arguments in re.findall(rf"pytest\.mark\.{kind}\(([^)]*)\)", text):
            names.update(re.findall(r'"(\w+)"', arguments))
        for table in re.findall(r"^class (\w+)\(RuleTests\)", text, re.MULTILINE):
            module = ".".join(path.relative_to(TESTS.parent).with_suffix("").parts)
            cases = getattr(getattr(importlib.import_module(module), table), kind)
            names.update(case.rule for case in cases)
    return names


@pytest.mark.parametrize("kind", ["fires", "declines"])
def test_every_rule_has_its_cases_and_every_case_names_a_rule(kind):
    """What the user asks for by name has no near miss. A misspelt near miss could never fail."""
    needed = {entry.rule.name for entry in ENTRIES if entry.is_optional or kind == "fires"}
    assert named_by_cases(kind) == needed


def test_each_rule_has_a_name_of_its_own_and_a_summary():
    assert max(Counter(entry.rule.name for entry in ENTRIES).values()) == 1
    assert [entry.rule.name for entry in ENTRIES if not entry.rule.summary] == []


def test_the_docs_list_is_current():
    assert generate_rule_list.PAGE.read_text(encoding="utf-8") == generate_rule_list.page()


def test_the_command_lists_every_rule_with_its_class():
    rows = [line.split()[:3] for line in shell.graphwright("passes", "--rules").out.splitlines()]
    assert len(rows) == 1 + len(ENTRIES)
    assert ["store_weights", "store_weight", "LOSSY"] in rows
