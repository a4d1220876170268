"""`graphwright devices`."""

from __future__ import annotations

import click

from graphwright import executors
from graphwright.commands import _running_flags as running_flags
from graphwright.executors.running import Runtime
from graphwright.support.phrases import scaled
from graphwright.tools.report import terminal


@click.command()
@click.option("--executor", type=running_flags.EXECUTORS, help="Default: all.")
@running_flags.cpu_devices_option
def devices(executor: str | None, cpu_devices: int) -> None:
    """List the devices that each executor can use."""
    rows = [("executor", "device", "memory", "")]
    for name in [executor] if executor else executors.NAMES:
        if not executor and not executors.is_installed(name):
            rows.append((name, "", "", "not installed"))
            continue
        for device in Runtime(name, cpu_devices=cpu_devices).devices():
            memory = scaled(device.memory_bytes, "B") if device.memory_bytes else ""
            rows.append((name, device.name, memory, device.description))
    click.echo(terminal.table(rows, "<<><"))
