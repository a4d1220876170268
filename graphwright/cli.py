"""The `graphwright` command: a thin shell over the Python API."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from graphwright import api, flags
from graphwright.errors import GraphwrightError, InputError
from graphwright.formats import loading, saving
from graphwright.formats.config import read_config
from graphwright.formats.model import Model
from graphwright.optimizer.plan import make_plan
from graphwright.options import DEFAULT_FOLD_LIMIT, TARGETS, Options
from graphwright.report import terminal
from graphwright.version import VERSION

_PATH = click.Path(path_type=Path, readable=False)
_SUBCOMMANDS = {"batch": "graphwright.batch.command", "serve": "graphwright.service.command"}


class _Commands(click.Group):
    """Imports a command that lives in another package only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *_SUBCOMMANDS])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUBCOMMANDS:
            return super().get_command(ctx, cmd_name)
        command: click.Command = getattr(importlib.import_module(_SUBCOMMANDS[cmd_name]), cmd_name)
        return command


def _config_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Override a config field."
    )(command)
    return click.option(
        "--config",
        type=_PATH,
        metavar="FILE",
        help="A RewriterConfig or ConfigProto: text, JSON or binary.",
    )(command)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="graphwright")
def commands() -> None:
    """Optimize TensorFlow graphs, without TensorFlow."""


@commands.command()
@click.argument("source", metavar="INPUT", type=_PATH)
@click.option(
    "-o", "--output", required=True, type=_PATH, help="A .pb, .pbtxt or .meta file, or a folder."
)
@_config_options
@click.option(
    "--fetch",
    "fetches",
    multiple=True,
    metavar="NAME",
    help="An output to keep. Default: the signatures, else every node that nothing uses.",
)
@click.option(
    "--feed", "feeds", multiple=True, metavar="NAME", help="An input; the graph is cut there."
)
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    type=flags.shape,
    metavar="NAME=1,?,3",
    help="A feed's shape.",
)
@click.option("--trust-shapes", is_flag=True, help="Declared placeholder shapes always hold.")
@click.option("--target", type=click.Choice(TARGETS), default="portable", show_default=True)
@click.option("--exact", is_flag=True, help="Apply only rules that keep every bit.")
@click.option(
    "--fold-limit",
    type=flags.size,
    default=str(DEFAULT_FOLD_LIMIT),
    metavar="SIZE",
    help="Fold no constant this large, unless as much is freed. Default: 100KiB.",
)
@click.option("--report", type=_PATH, metavar="FILE.json", help="Also write the report here.")
@flags.server_options
def optimize(
    source: Path,
    output: Path,
    config: Path | None,
    overrides: tuple[str, ...],
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...],
    report: Path | None,
    server: dict[str, Any] | None,
    **settings: Any,
) -> None:
    """Optimize a GraphDef, MetaGraphDef or SavedModel."""
    options = Options(config=read_config(config, overrides), shapes=dict(shapes), **settings)
    with terminal.progress() as progress, contextlib.ExitStack() as outputs:
        model = loading.load(source)
        saving.output_kind(model, output)
        if config is not None and saving.overlap(output, config):
            raise InputError(f"{output}: writing there would change the config, {config}")
        if report is not None:
            _check_report_path(report, model, output, config)
        if server is None:
            result = api.optimize_model(model, options, progress)
        else:
            from graphwright.service import client

            with client.Client(**server) as connection:
                result = client.optimize_model(connection, model, options, progress)
        if report is not None:
            draft = outputs.enter_context(saving.staged(report))
            draft.write_text(result.report.to_json(), encoding="utf-8")
        result.save(output)
    click.echo(terminal.summary(result.report))
    _warn(result.report.warnings)


def _check_report_path(report: Path, model: Model, output: Path, config: Path | None) -> None:
    saving.check_not_input(model, report)
    if report.suffix.lower() != ".json" or os.path.isdir(report):  # noqa: PTH112 (never raises)
        raise InputError(f"{report}: the report must be a .json file")
    if any(saving.overlap(report, path) for path in (output, config) if path):
        raise InputError(f"{report}: the report must lie apart from the output and the config")


@commands.command()
@_config_options
@click.option("--all", "everything", is_flag=True, help="Also list the passes that would not run.")
def passes(config: Path | None, overrides: tuple[str, ...], everything: bool) -> None:
    """Print the passes that a config would run, in order."""
    plan = make_plan(read_config(config, overrides))
    click.echo(terminal.plan_table(plan, everything))
    _warn(plan.warnings)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {terminal.printable(warning)}", err=True)


def main() -> None:
    gc.disable()  # The process ends with the run, and collecting a large graph takes seconds.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the encoding.
    try:
        commands(prog_name="graphwright")
    except GraphwrightError as error:
        click.echo(f"error: {terminal.printable(str(error))}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        sys.exit("error: there is not enough memory for this model")
    finally:
        gc.freeze()
