"""`graphwright optimize`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from graphwright import api, onnx
from graphwright.commands import _flags as flags
from graphwright.commands import _running_flags as running_flags
from graphwright.config.options import Options
from graphwright.formats import loading, saving
from graphwright.formats.model import Kind
from graphwright.tools.report import closing, terminal
from graphwright.tools.report.files import SideFiles
from graphwright.tools.result import optimize_model
from graphwright.tools.verification import Check


@click.command(cls=flags.GroupedCommand)
@click.argument("source", metavar="INPUT", type=flags.PATH)
@flags.output_option
@flags.checkpoint_option
@flags.option(
    "--report FILE",
    flags.OUTPUT,
    "Also write a report: .json, or an .html page that draws the graph.",
)
@flags.option("--dump DIR", flags.OUTPUT, "Write the graph after each pass.")
@click.option("--verbose", is_flag=True, help="Also print each pass's changes and time.")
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
    output: str,
    checkpoint: Path | None,
    options: Options,
    report: str | None,
    dump: str | None,
    verbose: bool,
    verify: bool,
    check: Check,
    server: dict[str, Any] | None,
) -> None:
    """Optimize a GraphDef, MetaGraphDef, SavedModel or .keras file."""
    runs = options.calibration is not None and check.allow_side_effects
    if not verify and check != Check(allow_side_effects=runs):
        raise click.UsageError("the flags for verification need --verify")
    if is_onnx := saving.is_onnx(output):
        onnx.require()
        options = options.for_onnx()
    elif options.is_for_onnx and options.quantize != "off":
        raise click.UsageError("only an .onnx output can hold what --quantize makes for ONNX")
    if checkpoint and not (verify or options.freeze):
        raise click.UsageError("--checkpoint needs --freeze or --verify")
    if dump and server:
        raise click.UsageError("--dump cannot follow a run on a --server")
    with terminal.progress() as progress:
        model = loading.load(source).with_checkpoint(checkpoint)
        claims = saving.claims_of(model, {**options.files, **flags.files_read()})
        kind = saving.claim_output(claims, model, output, not (options.freeze or options.tags))
        is_for_one_file = kind not in (None, Kind.SAVED_MODEL)
        files = SideFiles.of(model, options, report, dump, claims)
        if server is None:
            with files.observers() as observers:
                result = optimize_model(model, options, progress, observers, is_for_one_file, runs)
        else:
            from graphwright.service import client

            with client.Client(**server) as connection:
                result = client.optimize_model(
                    connection, model, options, progress, allow_side_effects=runs
                )
        if verify:
            progress("verifying")
            api.verified(model, result, options, check, may_lower=is_onnx)
            progress("writing")
        with files.reported(result._optimized):
            result.save(output)
    click.echo(closing.summary(result.report, verbose))
    terminal.warn(result.report.warnings)
