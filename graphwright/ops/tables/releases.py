"""Since which release TensorFlow has each op, attribute and kernel.

A release is known by its GraphDef version. releases.txt lists those as `RELEASE:VERSION`, and then
has a line `OP :VERSION ATTRIBUTE:VERSION T=TYPE:VERSION` for each op of which something came after
the first of them. The types are those of the CPU's kernels.
"""

from __future__ import annotations

import functools
from pathlib import Path

from graphwright.ir import Op

_FUSED_STEPS = {
    **dict.fromkeys(("Tanh", "Sigmoid"), "2.16"),
    **dict.fromkeys(("Add", "GeluApproximate", "GeluExact", "_MklSwish"), "2.13"),
}
"""No registry tells these. Each is the oldest release on which it was seen to run."""
_FUSED_MATMUL_ON_GPU = "2.10"
_IGNORES_UNKNOWN_ATTRIBUTES = "2.5"


def requirements(op: Op, target: str) -> dict[str, int]:
    """List in words what the op asks of TensorFlow, each with the first version to have it."""
    since, name = _since(op.written_name), op.written_name
    found = {name: since[""]} if "" in since else {}
    for key in sorted(since.keys() & op.attrs.keys()):
        # It repeats the operands' types, so a release may as well ignore it.
        version = _versions()[_IGNORES_UNKNOWN_ATTRIBUTES] if key == "TArgs" else since[key]
        found[f"{name} with {key}"] = version
    if since and target in ("portable", "cpu") and (word := f"T={op.attr('T')}") in since:
        found[f"{name} in {op.attr('T')}"] = since[word]
    steps = op.attrs.get("fused_ops") if op.signature else None
    for step in steps or ():
        if step in _FUSED_STEPS:
            found[f"{name} with {step}"] = _versions()[_FUSED_STEPS[step]]
    if (name, target) == ("_FusedMatMul", "gpu"):
        found[f"{name} on a GPU"] = _versions()[_FUSED_MATMUL_ON_GPU]
    return found


def first_version(op: Op, target: str) -> int:
    """Find the first GraphDef version that runs the op, or 0 if all known ones do."""
    return max(requirements(op, target).values(), default=0)


def name_of(version: int) -> str | None:
    """Name the latest release up to this GraphDef version, such as 2.15, if there is one."""
    return next((name for name, own in reversed(_versions().items()) if own <= version), None)


@functools.cache
def _lines() -> list[str]:
    return Path(__file__).with_name("releases.txt").read_text(encoding="utf-8").splitlines()[1:]


@functools.cache
def _versions() -> dict[str, int]:
    return _parsed(_lines()[0])


@functools.cache
def _by_op() -> dict[str, str]:
    return dict(line.split(" ", 1) for line in _lines()[1:])


@functools.lru_cache(maxsize=4096)
def _since(name: str) -> dict[str, int]:
    return _parsed(_by_op().get(name, ""))


def _parsed(line: str) -> dict[str, int]:
    return {word: int(version) for word, version in (entry.split(":") for entry in line.split())}
