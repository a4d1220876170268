"""`graphwright inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from graphwright.commands import _flags as flags
from graphwright.config.arguments import options_of
from graphwright.formats import ir_text, loading, startup
from graphwright.tools.inspection import reading, summary
from graphwright.tools.report import summaries, terminal


@click.command(cls=flags.GroupedCommand)
@click.argument("source", metavar="MODEL", type=flags.PATH)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@click.option("--ir", is_flag=True, help="Print every node instead, with its inferred type.")
@flags.option_flags("fetches", "feeds", "shapes", "signatures", "tags", "hardware")
def inspect(source: Path, as_json: bool, ir: bool, **others: Any) -> None:
    """Show a model's signatures, inputs, outputs, ops and costs."""
    if ir and (as_json or any(value for key, value in others.items() if key != "tags")):
        raise click.UsageError("--ir prints the whole graph, and takes no other flag but --tags")
    options, model = options_of(None, others), loading.load(source)
    if ir:
        module = reading.module_of(model, startup.tagged(model, options.tags))
        reading.infer_types(module)
        click.echo(terminal.joined(ir_text.lines(module)))
    elif as_json:
        click.echo(summary.summarize(model, options).to_json(), nl=False)
    else:
        click.echo(summaries.of_model(summary.summarize(model, options)))
