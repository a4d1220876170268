"""Removes or replaces the devices that nodes ask for."""

from __future__ import annotations

import functools

from graphwright.analysis.devices import DeviceSpec, parse_device
from graphwright.ops.collectives import Collective
from graphwright.ops.sources import FunctionBoundary
from graphwright.passes.surgery.context import EditContext
from graphwright.rewrite import EXACT, declare
from graphwright.support.errors import InputError
from graphwright.support.phrases import listing

REPLACE_DEVICE = declare("replace_device", EXACT, "A node gets the device that was asked for.")
EVERY_NODE = "*"


def replace(edit: EditContext) -> None:
    """Give each node the replacement of the first pattern that its device matches."""
    wanted = dict(edit.options.devices) | ({EVERY_NODE: ""} if edit.options.clear_devices else {})
    for old, new in wanted.items():
        for text in {old, new} - {EVERY_NODE} | {new}:
            if parse_device(text) is None:
                raise InputError(f"{text!r} is not a device such as /cpu:0 or /job:ps/device:GPU:1")
    matching = functools.cache(lambda name: next((k for k in wanted if _matches(k, name)), None))
    graphs = {node: graph for graph in edit.module.graphs() for node in graph.nodes.values()}
    nodes = [node for node in graphs if not isinstance(node.op, FunctionBoundary)]
    present = sorted({node.device for node in nodes} - {""})
    for old in sorted(wanted.keys() - {EVERY_NODE} - set(map(matching, present))):
        raise InputError(f"no node is on {old!r}. Its devices are: {listing(present) or 'none'}")
    after = {n: str(parse_device(wanted[key])) for n in nodes if (key := matching(n.device))}
    moved = [node for node, device in after.items() if device != node.device]
    for node in moved:
        graphs[node].set_device(node, after[node])
    if moved:
        edit.context.record(REPLACE_DEVICE, *moved)
    if any(isinstance(node.op, Collective) for node in moved):
        edit.context.workspace.warn("collective ops were moved, and each needs its own device")


def _matches(pattern: str, device: str) -> bool:
    """Whether the device has all the fields that the pattern states."""
    stated, fields = (parse_device(name) or DeviceSpec() for name in (pattern, device))
    agrees = all(a in ("", b) for a, b in zip(stated, fields, strict=True))
    return pattern == EVERY_NODE or (any(stated) and agrees)
