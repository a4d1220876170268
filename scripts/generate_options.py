"""Writes what follows from the fields of `Options`: proto fields, keyword types and docs."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from graphwright.config import keywords
from graphwright.config.option_forms import OneOf, Pairs
from graphwright.config.options import OPTIONS

ROOT = Path(__file__).parents[1]
_GENERATED_PART = re.compile(r"(by `make protos`[^\n]*\n).*?(^[^\n]*End of the gen)", re.S | re.M)

_KEYWORDS = '''\
"""Generated from the fields of `Options` by `make protos`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict


class Arguments(TypedDict, total=False):
    """The options as keyword arguments, for editors and type checkers."""

'''
_CONFIG_FIELDS = """\
  graphwright.tf.RewriterConfig config = 1;
  // What a ConfigProto holds beside the RewriterConfig. It has no flag of its own.
  graphwright.tf.OptimizerOptions optimizer_options = 19;
"""


def proto_fields() -> str:
    lines = []
    for option in OPTIONS.values():
        form = option.form
        notation = f"{form.metavar}: " if isinstance(form, OneOf | Pairs) else ""
        comment = textwrap.wrap(notation + option.help, 95, break_on_hyphens=False)
        lines += [f"  // {line}\n" for line in comment]
        lines.append(f"  {form.field_type} {option.field} = {option.number};\n")
    return _CONFIG_FIELDS + "".join(lines)


def table() -> str:
    rows = ["\n| Flag | Python argument | Meaning |\n| --- | --- | --- |\n"]
    for name, option in OPTIONS.items():
        flag = f"{option.flag} {option.form.metavar}".strip().replace("|", "\\|")
        repeatable = " Repeatable." * option.form.field_type.startswith("repeated")
        rows.append(f"| `{flag}` | `{name}` | {option.documentation}{repeatable} |\n")
    return "".join(rows) + "\n"


def generated_files() -> dict[Path, str]:
    """Returns the content that each generated file should have."""
    types = "".join(f"    {name}: {option.form.keyword_type}\n" for name, option in OPTIONS.items())
    files = {Path(keywords.__file__): _KEYWORDS + types}
    for name, part in (
        ("protos/options.proto", proto_fields()),
        ("protos/jobs.proto", proto_fields()),
        ("docs/usage.md", table()),
    ):
        content = (ROOT / name).read_text(encoding="utf-8")
        place = _GENERATED_PART.search(content)
        assert place, f"{name} has lost the marks around its generated part"
        files[ROOT / name] = content[: place.end(1)] + part + content[place.start(2) :]
    return files


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.write_text(content, encoding="utf-8")
