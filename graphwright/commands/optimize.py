"""`graphwright optimize`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import click

from graphwright import api
from graphwright.errors import InputError
from graphwright.formats import loading, saving
from graphwright.formats.model import Kind, Model
from graphwright.options import Options
from graphwright.report import terminal
from graphwright.settings import flags, running_flags
from graphwright.verification import Check


@click.command(cls=flags.GroupedCommand)
@click.argument("source", metavar="INPUT", type=flags.PATH)
@flags.output_option
@flags.checkpoint_option
@click.option("--report", type=flags.PATH, metavar="FILE.json", help="Also write the report here.")
@flags.optimization_options
@flags.grouped(
    "Verification",
    "--verify",
    is_flag=True,
    help="Run both graphs, and write nothing if they differ.",
)
@running_flags.check_options
@flags.server_options
def optimize(
    source: Path,
    output: Path,
    checkpoint: Path | None,
    config: Path | None,
    options: Options,
    report: Path | None,
    verify: bool,
    check: Check,
    server: dict[str, Any] | None,
) -> None:
    """Optimize a GraphDef, MetaGraphDef or SavedModel."""
    if not verify and check != Check():
        raise click.UsageError("the flags for verification need --verify")
    if checkpoint and not (verify or options.freeze):
        raise click.UsageError("--checkpoint needs --freeze or --verify")
    with terminal.progress() as progress, contextlib.ExitStack() as outputs:
        model = loading.load(source).with_checkpoint(checkpoint)
        kind = saving.output_kind(model, output, is_final=not (options.freeze or options.tags))
        if config is not None and saving.overlap(output, config):
            raise InputError(f"{output}: writing there would change the config, {config}")
        if report is not None:
            _check_report_path(report, model, output, config)
        if server is None:
            result = api.optimize_model(
                model, options, progress, None, kind is not Kind.SAVED_MODEL
            )
        else:
            from graphwright.service import client

            with client.Client(**server) as connection:
                result = client.optimize_model(connection, model, options, progress)
        if verify:
            progress("verifying")
            api.verified(model, result, options, check)
            progress("writing")
        if report is not None:
            draft = outputs.enter_context(saving.staged(report))
            draft.write_text(result.report.to_json(), encoding="utf-8")
        result.save(output)
    click.echo(terminal.summary(result.report))
    terminal.warn(result.report.warnings)


def _check_report_path(report: Path, model: Model, output: Path, config: Path | None) -> None:
    saving.check_not_input(model, report)
    if report.suffix.lower() != ".json" or os.path.isdir(report):  # noqa: PTH112 (never raises)
        raise InputError(f"{report}: the report must be a .json file")
    if any(saving.overlap(report, path) for path in (output, config) if path):
        raise InputError(f"{report}: the report must lie apart from the output and the config")
