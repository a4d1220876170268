"""The `graphwright` command: a thin shell over the Python API."""

from __future__ import annotations

import gc
import importlib
import os
import pkgutil
import sys
import warnings

import click

from graphwright import commands as command_modules
from graphwright.support import streams
from graphwright.support.errors import GraphwrightError, InputError, PeerError
from graphwright.support.version import VERSION
from graphwright.tools.report import terminal


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(command_modules.__path__)
        return [module.name for module in modules if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{command_modules.__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="graphwright")
def commands() -> None:
    """Optimize TensorFlow graphs, without TensorFlow."""


def main() -> None:
    """Runs the command, and turns errors into messages and exit statuses."""
    gc.disable()  # The process ends with the run, and collecting a large graph takes seconds.
    streams.guard()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Its start-up notices would bury ours.
    warnings.formatwarning = lambda message, *_: f"warning: {terminal.printable(str(message))}\n"
    try:
        commands(prog_name="graphwright")
    except SystemExit as stop:
        if (lost := streams.output_error()) is None:
            raise
        if not isinstance(lost, BrokenPipeError):  # A reader such as `head` has had enough.
            click.echo(f"error: cannot write to standard output: {lost.strerror}", err=True)
        sys.exit(stop.code or 1)
    except GraphwrightError as error:
        click.echo(f"error: {terminal.printable(str(error))}", err=True)
        if isinstance(error, PeerError):  # At exit, JAX would wait for it at a barrier.
            os._exit(1)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        sys.exit("error: there is not enough memory for this model")
    finally:
        gc.freeze()
