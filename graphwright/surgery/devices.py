"""Removes or replaces the devices that nodes ask for."""

from __future__ import annotations

import functools
import re

from graphwright.errors import InputError
from graphwright.ops.collectives import Collective
from graphwright.phrases import listing
from graphwright.rewrite import EXACT, declare
from graphwright.surgery.draft import Draft

REPLACE_DEVICE = declare("replace_device", EXACT, "A node gets the device that was asked for.")
EVERY_NODE = "*"
_PLACE = re.compile(r"(job):([\w-]+|\*)|(replica|task):(\d+|\*)")
_DEVICE = re.compile(r"(?:device:)?([A-Za-z]\w*)(?::(\d+|\*))?")


def replace(draft: Draft) -> None:
    wanted = dict(draft.options.devices) | ({EVERY_NODE: ""} if draft.options.clear_devices else {})
    for old, new in wanted.items():
        for text in {old, new} - {EVERY_NODE} | {new}:
            if _parts(text) is None:
                raise InputError(f"{text!r} is not a device such as /cpu:0 or /job:ps/device:GPU:1")
    matching = functools.cache(
        lambda device: next((k for k in wanted if _matches(k, device)), None)
    )
    homes = {node: graph for graph in draft.module.graphs() for node in graph.nodes.values()}
    nodes = [node for node in homes if node.op.name not in ("_Arg", "_Retval")]
    present = sorted({node.device for node in nodes} - {""})
    for old in sorted(wanted.keys() - {EVERY_NODE} - set(map(matching, present))):
        raise InputError(f"no node is on {old!r}. Its devices are: {listing(present) or 'none'}")
    after = {node: _spelled(wanted[key]) for node in nodes if (key := matching(node.device))}
    moved = [node for node, device in after.items() if device != node.device]
    for node in moved:
        homes[node].set_device(node, after[node])
    if moved:
        draft.context.record(REPLACE_DEVICE, *moved)
    if any(isinstance(node.op, Collective) for node in moved):
        draft.context.workspace.warn("collective ops were moved, and each needs its own device")


def _parts(device: str) -> dict[str, str] | None:
    """What a name states, however it is spelled. None if it names no device."""
    found = {}
    for part in filter(None, device.split("/")):
        if place := _PLACE.fullmatch(part):
            found[place[1] or place[3]] = place[2] or place[4]
        elif (unit := _DEVICE.fullmatch(part)) and unit[1] not in ("job", "replica", "task"):
            found |= {"kind": unit[1].upper(), "number": unit[2] or "*"}
        else:
            return None
    return {key: value for key, value in found.items() if value != "*"}


def _matches(pattern: str, device: str) -> bool:
    stated = _parts(pattern)
    return pattern == EVERY_NODE or bool(
        stated and stated.items() <= (_parts(device) or {}).items()
    )


@functools.lru_cache(maxsize=256)
def _spelled(device: str) -> str:
    """In the one form that all versions of TensorFlow read."""
    parts = _parts(device) or {}
    place = "".join(f"/{key}:{parts[key]}" for key in ("job", "replica", "task") if key in parts)
    return place + (
        f"/device:{parts['kind']}:{parts.get('number', '*')}" if "kind" in parts else ""
    )
