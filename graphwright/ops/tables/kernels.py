"""Which kernels TensorFlow registers for each op. An op's line is parsed when first needed.

A line of kernels.txt is `OP KERNEL | KERNEL ...`, and a kernel is its device, the arguments that it
keeps in host memory, and the values that it admits for some attributes: `gpu:shape T=f16,f32`.
A registered kernel may still refuse an attribute when it runs, as a CPU's Conv2D does NCHW.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from graphwright.ir import Op, dtypes

TENSOR_CORES_SINCE = {dtypes.FLOAT16: (7, 0), dtypes.BFLOAT16: (8, 0), dtypes.FLOAT32: (8, 0)}
"""The compute capability from which a GPU has tensor cores for each type."""
_FALLBACK = "any"
_TABLE_OF = {"portable": "cpu", "tpu": "xla"}
HOST = "/device:CPU:0"
_TASK = re.compile(r"(?:job|replica|task):[^/]*")
_KIND_IN_NAME = re.compile(r"(?:^|/)(?:device:)?(?:XLA_)?(CPU|GPU|TPU)", re.IGNORECASE)


class Kernel(NamedTuple):
    """One registration of a kernel for an op."""

    device: str
    host_arguments: frozenset[str]
    """The inputs and outputs that stay in host memory although the kernel is a device's."""
    admitted: dict[str, frozenset[str]]

    def admits(self, op: Op) -> bool:
        """Whether the op's attributes meet its type constraints."""
        for name, values in self.admitted.items():
            stated = op.attr(name)
            if not values.issuperset(map(str, stated if type(stated) is tuple else (stated,))):
                return False
        return True


def has_kernel(op: Op, device_kind: str) -> bool:
    """Whether a cpu, a gpu or xla can run the op. A tpu runs what XLA compiles for a CPU."""
    return kernel(op, device_kind) is not None


def kernel(op: Op, device_kind: str) -> Kernel | None:
    """Find the kernel that TensorFlow would pick."""
    device, registered = _TABLE_OF.get(device_kind, device_kind), _registered(op.name)
    for wanted in (device,) if device == "xla" else (device, _FALLBACK):
        for candidate in registered:
            if candidate.device == wanted and candidate.admits(op):
                return candidate
    return None


@functools.lru_cache(maxsize=1024)
def kind_of(device: str) -> str | None:
    """Find cpu, gpu or tpu in a device's name."""
    found = _KIND_IN_NAME.search(device)
    return found[1].lower() if found else None


def host_of(device: str) -> str:
    """Name the CPU of a device's job, replica and task."""
    return "".join(f"/{part}" for part in _TASK.findall(device)) + HOST


@functools.cache
def _lines() -> dict[str, str]:
    text = Path(__file__).with_name("kernels.txt").read_text(encoding="utf-8")
    return dict(line.split(" ", 1) for line in text.splitlines()[1:])


@functools.lru_cache(maxsize=4096)
def _registered(name: str) -> tuple[Kernel, ...]:
    line = _lines().get(name)
    return tuple(map(_parsed, line.split(" | "))) if line else ()


def _parsed(entry: str) -> Kernel:
    head, *constraints = entry.split()
    device, _, on_host = head.partition(":")
    pairs = (constraint.split("=") for constraint in constraints)
    admitted = {name: frozenset(values.split(",")) for name, values in pairs}
    return Kernel(device, frozenset(filter(None, on_host.split(","))), admitted)
