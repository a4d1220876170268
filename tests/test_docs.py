"""The manual covers the product, and its examples run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.settings.table import SETTINGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def first_cells(page):
    return re.findall(r"^\| `([\w-]+)[^|]*\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)


def test_each_field_of_rewriter_config_has_one_row():
    fields = RewriterConfig.DESCRIPTOR.fields_by_name
    assert len(fields) == 37
    assert sorted(first_cells("config.md")) == sorted(fields)


def test_each_option_has_a_row():
    assert {setting.flag for setting in SETTINGS.values()} <= set(first_cells("usage.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", ["running.md", "jax.md", "tpu.md"])
def test_the_python_example_runs(page, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    for arguments in ([ROOT / "examples/demo.py", "build/demo"], ["-c", code]):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
