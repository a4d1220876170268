"""The `graphwright` command: a thin shell over the Python API."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from graphwright import api
from graphwright.errors import GraphwrightError, InputError
from graphwright.formats import loading, saving
from graphwright.formats.config import read_config
from graphwright.formats.model import Model
from graphwright.optimizer.plan import make_plan
from graphwright.options import DEFAULT_FOLD_LIMIT, TARGETS, Options
from graphwright.report import terminal
from graphwright.version import VERSION

_PATH = click.Path(path_type=Path, readable=False)
_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmg]i?|)b?", str(text).strip().lower())
    if match is None:
        raise click.BadParameter(f"{text!r} is not a size such as 4096, 100KiB or 2MB")
    return int(float(match[1]) * _UNITS[match[2]])


def _shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    name, _, sizes = text.rpartition("=")
    dims = [size.strip() for size in sizes.strip("[]() ").split(",") if sizes.strip("[]() ")]
    if not name or not all(re.fullmatch(r"\?|-1|None|[0-9]{1,18}", dim) for dim in dims):
        raise click.BadParameter(f"{text!r} is not of the form NAME=1,?,?,3")
    return name, tuple(int(dim) if dim.isdigit() else None for dim in dims)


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


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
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
    "--shape", "shapes", multiple=True, type=_shape, metavar="NAME=1,?,3", help="A feed's shape."
)
@click.option("--trust-shapes", is_flag=True, help="Declared placeholder shapes always hold.")
@click.option("--target", type=click.Choice(TARGETS), default="portable", show_default=True)
@click.option("--exact", is_flag=True, help="Apply only rules that keep every bit.")
@click.option(
    "--fold-limit",
    type=_size,
    default=str(DEFAULT_FOLD_LIMIT),
    metavar="SIZE",
    help="Fold no constant this large, unless as much is freed. Default: 100KiB.",
)
@click.option("--report", type=_PATH, metavar="FILE.json", help="Also write the report here.")
def optimize(
    source: Path,
    output: Path,
    config: Path | None,
    overrides: tuple[str, ...],
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...],
    report: Path | None,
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
        result = api.optimize_model(model, options, progress)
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
