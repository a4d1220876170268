"""Flags that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

from graphwright.config.arguments import options_of
from graphwright.config.option_forms import (
    ByteSize,
    Fraction,
    NameList,
    Number,
    OneOf,
    OnOff,
    Pairs,
    parse_size,
)
from graphwright.config.options import OPTIONS
from graphwright.config.rewriter_config import read_config
from graphwright.support.errors import InputError

Command: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Command], Command]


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
COUNT = click.IntRange(1)
_POSITIVE = click.FloatRange(0, min_open=True)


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


def grouped(group: str, *names: str, **settings: Any) -> Decorator:
    """Declares a flag that the help lists under the heading `group`."""
    return click.option(*names, cls=_GroupedOption, group=group, **settings)


def option(usage: str, kind: Any, text: str, group: str = "Options", **settings: Any) -> Decorator:
    """Declares a flag that takes a value. `usage` is as the help shows it: `--seed N`."""
    *names, metavar = usage.split()
    return grouped(group, *names, type=kind, metavar=metavar, help=text, **settings)


def choice(name: str, choices: Sequence[str], default: str, text: str = "") -> Decorator:
    """Declares a flag that takes one of some words."""
    text = f"{text} Default: {default}.".lstrip()
    return click.option(name, type=click.Choice(choices), default=default, help=text)


def combined(*flags: Decorator) -> Decorator:
    """Combines flags into one decorator, which adds them in the order given."""
    return lambda command: functools.reduce(lambda c, flag: flag(c), reversed(flags), command)


def gathered(argument: str, build: Callable[..., object], *flags: Decorator) -> Decorator:
    """Combines flags whose values go to `build`, whose result the command gets as `argument`."""
    names = [str(each.name) for each in click.command()(combined(*flags)(lambda: None)).params]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering(**values: Any) -> None:
            built = build(**{name: values.pop(name) for name in names})
            command(**values, **{argument: built})

        return combined(*flags)(gathering)

    return decorate


def option_flags(*names: str) -> Decorator:
    """Adds some of the flags of `optimize` to another command."""
    return combined(*(_flag(name, "Options") for name in names))


def _flag(name: str, group: str) -> Decorator:
    field = OPTIONS[name]
    settings: dict[str, Any] = {"metavar": field.form.metavar}
    match form := field.form:
        case OnOff():
            settings = {"is_flag": True}
        case OneOf():
            settings = {"type": click.Choice(form.choices)}
        case Number():
            settings |= {"type": int}
        case Fraction():
            settings |= {"type": float}
        case ByteSize():
            settings |= {"type": SIZE}
        case NameList():
            settings |= {"multiple": True}
        case Pairs():
            settings |= {"multiple": True, "type": _Parsed(form.parse)}
            settings |= {"callback": lambda _context, _parameter, pairs: dict(pairs)}
    return grouped(group, field.flag, name, help=field.help, **settings)


output_option = click.option(
    "-o",
    "--output",
    required=True,
    type=OUTPUT,
    help="A .pb, .pbtxt, .meta or .onnx file, or a folder.",
)
checkpoint_option = option(
    "--checkpoint PREFIX", PATH, "The variables of a .meta file or GraphDef."
)


def files_read() -> dict[str, Path]:
    """Finds the input files that the running command's flags name, by role."""
    given = click.get_current_context().params
    return {
        f"the {name.replace('_', ' ')}": path
        for name, path in given.items()
        if isinstance(path, Path) and name not in ("source", "checkpoint", "path")
    }


def _server(address: str | None, **flags: Any) -> dict[str, Any] | None:
    """Collects the keyword arguments of a `Client`, if there is a server."""
    given = {name: value for name, value in flags.items() if value}
    if given and address is None:
        raise click.UsageError(f"--{next(iter(given)).replace('_', '-')} needs --server")
    return None if address is None else {"address": address, **given}


optimization_options = gathered(
    "options",
    lambda config, overrides, **given: options_of(read_config(config, overrides), given),
    option("--config FILE", PATH, "A RewriterConfig or ConfigProto: text, JSON or binary."),
    click.option(
        "--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Override a config field."
    ),
    *(_flag(name, field.group) for name, field in OPTIONS.items()),
)
server_options = gathered(
    "server",
    _server,
    grouped("Server", "--server", "address", metavar="HOST:PORT", help="Optimize on this server."),
    grouped("Server", "--tls", is_flag=True, help="Use TLS, and trust the public authorities."),
    option("--tls-ca FILE", PATH, "Use TLS, and trust this authority.", "Server"),
    option("--tls-cert FILE", PATH, "This client's certificate, for mutual TLS.", "Server"),
    option("--tls-key FILE", PATH, "That certificate's private key.", "Server"),
    option(
        "--token-file FILE",
        PATH,
        "Holds the server's token. Default: $GRAPHWRIGHT_TOKEN.",
        "Server",
    ),
    option(
        "--timeout SECONDS",
        _POSITIVE,
        "Give up on a request to the server after this long.",
        "Server",
    ),
)
