"""`graphwright diff`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from graphwright import api
from graphwright.commands import _flags as flags
from graphwright.tools.report import summaries

_MOST_OF_A_KIND = 20


@click.command(cls=flags.GroupedCommand)
@click.argument("first", metavar="A", type=flags.PATH)
@click.argument("second", metavar="B", type=flags.PATH)
@click.option("--all", "everything", is_flag=True, help="List every change, not just the first.")
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
@flags.option_flags("tags")
def diff(first: Path, second: Path, everything: bool, as_json: bool, tags: tuple[str, ...]) -> None:
    """List how two models differ. The status is 0 if they do not, and 1 if they do."""
    found = api.diff(first, second, tags=tags)
    most = None if everything else _MOST_OF_A_KIND
    click.echo(found.to_json().rstrip() if as_json else summaries.of_difference(found, most))
    sys.exit(bool(found))
