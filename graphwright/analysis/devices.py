"""Parses and orders device names, such as `/job:ps/task:1/device:GPU:0` and `/cpu:0`."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

_PROCESS = re.compile(r"(job):([\w-]+|\*)|(replica|task):(\d{1,9}|\*)")
_DEVICE = re.compile(r"(?:device:)?(?!(?:job|replica|task)\b)([A-Za-z]\w*)(?::(\d{1,9}|\*))?")


class DeviceSpec(NamedTuple):
    """The fields of a device name. One that is absent or `*` is empty."""

    job: str = ""
    replica: str = ""
    task: str = ""
    kind: str = ""
    number: str = ""

    def __str__(self) -> str:
        """Spell the name in the one form that all versions of TensorFlow read."""
        fields = zip(self._fields, self[:3], strict=False)
        process = "".join(f"/{field}:{value}" for field, value in fields if value)
        return process + (f"/device:{self.kind}:{self.number or '*'}" if self.kind else "")


@functools.lru_cache(maxsize=1024)
def parse_device(name: str) -> DeviceSpec | None:
    """Parse a device name in any of its spellings, or return None if it is malformed."""
    fields = {}
    for part in filter(None, name.split("/")):
        if match := _PROCESS.fullmatch(part):
            fields[match[1] or match[3]] = match[2] or match[4]
        elif match := _DEVICE.fullmatch(part):
            fields |= {"kind": match[1].upper(), "number": match[2] or ""}
        else:
            return None
    return DeviceSpec(**{field: value for field, value in fields.items() if value != "*"})


def device_rank(name: str) -> tuple[Any, ...]:
    """Return the key by which TensorFlow orders the members of a collective group.

    Links among GPUs and `collective_ring_order` can change that order.
    """
    job, replica, task, _, number = parse_device(name) or DeviceSpec()
    return job or "localhost", int(replica or 0), int(task or 0), int(number or 0)
