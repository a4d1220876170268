"""Flags that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import click

from graphwright.errors import InputError
from graphwright.option_forms import ByteSize, NameList, OneOf, OnOff, Pairs, parse_size
from graphwright.options import OPTIONS
from graphwright.settings.arguments import options_of
from graphwright.settings.config import read_config

Command: TypeAlias = Callable[..., None]


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # Not generic in click 8.1.
    """A flag's type, given by a function that parses its text."""

    name = "text"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


PATH = click.Path(path_type=Path, readable=False)
OUTPUT = click.Path(readable=False)
"""An output path, kept as text because a trailing slash means a folder."""
SIZE = _Parsed(parse_size)


class _GroupedOption(click.Option):
    def __init__(self, *names: Any, group: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.group = group


class GroupedCommand(click.Command):
    """A command whose help has a heading for each group of flags."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                groups.setdefault(getattr(parameter, "group", "Options"), []).append(row)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def grouped(group: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    """Declares a flag that the help lists under the heading `group`."""
    return click.option(*names, cls=_GroupedOption, group=group, **settings)


def with_options(command: Command, *options: Callable[[Command], Command]) -> Command:
    """Adds flags to a command, in the order given."""
    for option in reversed(options):
        command = option(command)
    return command


def optimization_options(command: Command) -> Command:
    """Adds every flag of `Options`, and passes them to the command as `options`."""

    @functools.wraps(command)
    def gathering(config: Path | None, overrides: tuple[str, ...], **others: Any) -> None:
        given = {name: others.pop(name) for name in OPTIONS}
        command(options=options_of(read_config(config, overrides), given), **others)

    return with_options(
        gathering,
        file_option("--config", "A RewriterConfig or ConfigProto: text, JSON or binary."),
        click.option(
            "--set",
            "overrides",
            multiple=True,
            metavar="FIELD=VALUE",
            help="Override a config field.",
        ),
        *(_flag(name, option.group) for name, option in OPTIONS.items()),
    )


def option_flags(*names: str) -> Callable[[Command], Command]:
    """Adds some of the flags of `optimize` to another command."""
    return lambda command: with_options(command, *(_flag(name, "Options") for name in names))


def _flag(name: str, group: str) -> Callable[[Command], Command]:
    option = OPTIONS[name]
    settings: dict[str, Any] = {"metavar": option.form.metavar}
    match form := option.form:
        case OnOff():
            settings = {"is_flag": True}
        case OneOf():
            settings = {"type": click.Choice(form.choices)}
        case ByteSize():
            settings |= {"type": SIZE}
        case NameList():
            settings |= {"multiple": True}
        case Pairs():
            settings |= {"multiple": True, "type": _Parsed(form.parse)}
            settings |= {"callback": lambda _context, _parameter, pairs: dict(pairs)}
    return grouped(group, option.flag, name, help=option.help, **settings)


output_option = click.option(
    "-o", "--output", required=True, type=OUTPUT, help="A .pb, .pbtxt or .meta file, or a folder."
)
checkpoint_option = click.option(
    "--checkpoint", type=PATH, metavar="PREFIX", help="The variables of a .meta file or GraphDef."
)


def files_read() -> dict[str, Path]:
    """Finds the input files that the running command's flags name, by role."""
    given = click.get_current_context().params
    return {
        f"the {name.replace('_', ' ')}": path
        for name, path in given.items()
        if isinstance(path, Path) and name not in ("source", "checkpoint", "path")
    }


def file_option(
    name: str, description: str, group: str = "Options"
) -> Callable[[Command], Command]:
    """Declares a flag that names an input file."""
    return grouped(group, name, type=PATH, metavar="FILE", help=description)


def server_options(command: Command) -> Command:
    """Adds the flags of a `Client`, and passes its arguments, or None, as `server`."""
    names, group = ("tls", "tls_ca", "tls_cert", "tls_key", "token_file", "timeout"), "Server"

    @functools.wraps(command)
    def gathering(address: str | None, **others: Any) -> None:
        given = {name: value for name in names if (value := others.pop(name))}
        if given and address is None:
            raise click.UsageError(f"--{next(iter(given)).replace('_', '-')} needs --server")
        command(server=None if address is None else {"address": address, **given}, **others)

    return with_options(
        gathering,
        grouped(group, "--server", "address", metavar="HOST:PORT", help="Optimize on this server."),
        grouped(group, "--tls", is_flag=True, help="Use TLS, and trust the public authorities."),
        file_option("--tls-ca", "Use TLS, and trust this authority.", group),
        file_option("--tls-cert", "This client's certificate, for mutual TLS.", group),
        file_option("--tls-key", "That certificate's private key.", group),
        file_option(
            "--token-file", "Holds the server's token. Default: $GRAPHWRIGHT_TOKEN.", group
        ),
        grouped(
            group,
            "--timeout",
            type=click.FloatRange(0, min_open=True),
            metavar="SECONDS",
            help="Give up on a request to the server after this long.",
        ),
    )
