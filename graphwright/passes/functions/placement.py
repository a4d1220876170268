"""Places the nodes that are copied out of a function's body."""

from __future__ import annotations

from collections.abc import Callable

from graphwright.ir import Op
from graphwright.rewrite import Workspace

_TASK_PARTS = ("job:", "replica:", "task:")
_GROUP_PREFIX = "loc:@"


def device(own: str, callers: str) -> str:
    """Merge two devices: a node takes its caller's job, replica and task unless it has its own."""
    if not own or "job:" in own:
        return own or callers
    parts = (part for part in callers.split("/") if part.startswith(_TASK_PARTS))
    task = [part for part in parts if part.partition(":")[0] + ":" not in own]
    return "/".join(["", *task, own.lstrip("/")]) if task else own


def recolocated(workspace: Workspace, op: Op, renamed: Callable[[str], str]) -> Op:
    """Rename the op's colocation groups, each of which is named after a node."""
    if not (groups := op.colocation_groups):
        return op
    moved = tuple(
        _GROUP_PREFIX + renamed(group.removeprefix(_GROUP_PREFIX))
        if group.startswith(_GROUP_PREFIX)
        else group
        for group in groups
    )
    return workspace.op_like(op, _class=moved)
