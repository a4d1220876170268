"""Flags of the commands that run a model."""

from __future__ import annotations

import functools
import json
from typing import Any

import click

from graphwright.commands import _flags as flags
from graphwright.commands._flags import Command
from graphwright.errors import InputError
from graphwright.executors.hosts import Hosts
from graphwright.report import terminal
from graphwright.verification import Check

EXECUTORS = click.Choice(("numpy", "tensorflow", "xla"))
_HOSTS = ("coordinator", "num_processes", "process_id", "cluster", "timeout")
_CHECK = ("inputs", "executor", "tolerance", "seed", "allow_side_effects")
_GROUP = "Verification"


def check_options(command: Command) -> Command:
    """Adds the flags of verification, and passes them to the command as `check`."""

    @functools.wraps(command)
    def gathering(**others: Any) -> None:
        check = Check(**{name: others.pop(name) for name in _CHECK})
        command(check=check, **others)

    return flags.with_options(
        gathering,
        flags.file_option(
            "--inputs", "An .npz file of feeds. Any that it lacks are seeded.", _GROUP
        ),
        flags.grouped(
            _GROUP, "--executor", type=EXECUTORS, help="Default: tensorflow if it can, else numpy."
        ),
        flags.grouped(
            _GROUP,
            "--tolerance",
            type=float,
            metavar="NUMBER",
            help="Relative to a result's largest value. Default: by class and precision.",
        ),
        flags.grouped(
            _GROUP, "--seed", type=int, default=0, metavar="N", help="Of the seeded inputs."
        ),
        flags.grouped(
            _GROUP,
            "--allow-side-effects",
            is_flag=True,
            help="Run ops that may act outside the session, as on files.",
        ),
    )


def request_options(command: Command) -> Command:
    """Adds the flags that select what to run of a model."""
    return flags.with_options(
        command,
        click.option(
            "--fetch",
            "fetches",
            multiple=True,
            metavar="NAME",
            help="An output. Default: the signature's, else the nodes that nothing uses.",
        ),
        click.option(
            "--signature", metavar="KEY", help="Default: the only one, or serving_default."
        ),
        click.option("--tags", default="", metavar="TAG,...", help="Which graph of a SavedModel."),
        click.option(
            "--init",
            "initializers",
            multiple=True,
            metavar="NAME",
            help="A node to run first, such as the variables' initializer.",
        ),
        flags.checkpoint_option,
    )


def runtime_options(command: Command) -> Command:
    """Adds the flags of a `Runtime`, and passes its arguments to the command as `runtime`."""

    @functools.wraps(command)
    def gathering(log_placement: bool, **others: Any) -> None:
        runtime = {
            name: others.pop(name)
            for name in ("executor", "device", "cpu_devices", "absent_device")
        }
        runtime["hosts"] = _hosts({name: others.pop(name) for name in _HOSTS})
        command(runtime=runtime | {"log_placement": _log if log_placement else None}, **others)

    return flags.with_options(
        gathering,
        click.option("--executor", type=EXECUTORS, default="numpy", help="Default: numpy."),
        click.option(
            "--device",
            type=click.Choice(("cpu", "gpu", "tpu")),
            default="cpu",
            help="For nodes that are not placed. Default: cpu.",
        ),
        click.option(
            "--cpu-devices", type=int, default=1, metavar="N", help="Split the CPU into this many."
        ),
        click.option(
            "--absent-device",
            type=click.Choice(("error", "warn", "silent")),
            default="warn",
            help="If a node's device is not there. Default: warn.",
        ),
        click.option("--log-placement", is_flag=True, help="Print the device of each node."),
        click.option(
            "--coordinator",
            metavar="HOST:PORT",
            help="For xla in many processes: where process 0 listens.",
        ),
        click.option("--num-processes", type=int, metavar="N", help="How many there are."),
        click.option("--process-id", type=int, metavar="I", help="Which one this is, from 0."),
        flags.file_option("--cluster", "For tensorflow: a JSON cluster spec of running servers."),
        click.option(
            "--timeout", type=float, metavar="SECONDS", help="To wait for a peer. Default: 60."
        ),
    )


def _hosts(given: dict[str, Any]) -> Hosts | None:
    given = {name: value for name, value in given.items() if value is not None}
    if path := given.get("cluster"):
        try:
            given["cluster"] = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None
    return Hosts(**given) if given else None


def _log(node: str, device: str) -> None:
    click.echo(f"{terminal.printable(node)}: {device}", err=True)
