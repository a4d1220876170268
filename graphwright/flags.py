"""Flags that several commands share, and the notation of their values."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path, readable=False)
_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmg]i?|)b?", str(text).strip().lower())
    if match is None:
        raise click.BadParameter(f"{text!r} is not a size such as 4096, 100KiB or 2MB")
    return int(float(match[1]) * _UNITS[match[2]])


def shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    name, _, sizes = text.rpartition("=")
    dims = [size.strip() for size in sizes.strip("[]() ").split(",") if sizes.strip("[]() ")]
    if not name or not all(re.fullmatch(r"\?|-1|None|[0-9]{1,18}", dim) for dim in dims):
        raise click.BadParameter(f"{text!r} is not of the form NAME=1,?,?,3")
    return name, tuple(int(dim) if dim.isdigit() else None for dim in dims)


def file_option(name: str, description: str) -> Callable[[Callable[..., None]], Any]:
    return click.option(name, type=PATH, metavar="FILE", help=description)


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command one argument, `server`: the keyword arguments of a `Client`, or None."""
    names = "tls", "tls_ca", "tls_cert", "tls_key", "token_file", "timeout"

    def gathering(address: str | None, **arguments: Any) -> None:
        given = {name: value for name in names if (value := arguments.pop(name))}
        if given and address is None:
            raise click.UsageError(f"--{next(iter(given)).replace('_', '-')} needs --server")
        command(server=None if address is None else {"address": address, **given}, **arguments)

    gathering.__name__, gathering.__doc__ = command.__name__, command.__doc__
    options = [
        click.option("--server", "address", metavar="HOST:PORT", help="Optimize on this server."),
        click.option("--tls", is_flag=True, help="Use TLS, and trust the public authorities."),
        file_option("--tls-ca", "Use TLS, and trust this authority."),
        file_option("--tls-cert", "This client's certificate, for mutual TLS."),
        file_option("--tls-key", "That certificate's private key."),
        file_option("--token-file", "Holds the server's token. Default: $GRAPHWRIGHT_TOKEN."),
        click.option(
            "--timeout",
            type=click.FloatRange(0, min_open=True),
            metavar="SECONDS",
            help="Give up on a request to the server after this long.",
        ),
    ]
    vars(gathering).update(vars(command))  # Click keeps the options declared so far there.
    decorated: Callable[..., None] = gathering
    for option in reversed(options):
        decorated = option(decorated)
    return decorated
