"""Writes docs/rules.md from the registered rules."""

from __future__ import annotations

import itertools
from pathlib import Path

from graphwright.optimizer import rule_index

PAGE = Path(__file__).parents[1] / "docs" / "rules.md"
_HEAD = """\
# Rules

Every rewrite, by its name in reports and for `--disable-rule`. `graphwright passes --rules` prints
the same list, and `make docs` writes it. [Numerics](numerics.md) defines the classes; a rule that
has one "for floats" is `EXACT` otherwise. [Passes](passes.md) gives the limits.
"""


def page() -> str:
    """The page's text."""
    lines = [_HEAD]
    for owner, entries in itertools.groupby(rule_index.entries(), lambda entry: entry.owner):
        lines += [f"## {owner}", "", "| Rule | Class | Rewrite |", "| --- | --- | --- |"]
        for entry in entries:
            rule = entry.rule
            summary = rule.summary.replace("*", r"\*").replace("->", "→")
            needs = f" Needs {rule.needs.value}." if rule.needs else ""
            lines.append(f"| `{rule.name}` | {entry.numerics} | {summary}{needs} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
